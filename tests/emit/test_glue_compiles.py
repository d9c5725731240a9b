"""The glue is valid for the oldest torch that is supported. `.ci/run` fetches it."""

import subprocess
import sys
from pathlib import Path

import pytest
from opforge.templates.runtime import toolchain
from opforge.templates.runtime.manifest import Manifest
from opforge.templates.runtime.package import Package

from support.projects import ROOT

HEADERS = Path(sys.prefix, "oldest/torch/include")
LIBRARY = ROOT / "generated/opforge_ops"


@pytest.mark.compiled
@pytest.mark.skipif(not HEADERS.exists(), reason=f"there is no {HEADERS}")
def test_the_runtime_and_the_librarys_composites_are_valid(tmp_path):
    joined = tmp_path / "runtime.cpp"
    joined.write_bytes(Manifest(Package(LIBRARY), False).sources[joined.name])
    (tmp_path / "src").mkdir()
    (tmp_path / "src/runtime").symlink_to(LIBRARY / "_runtime")
    flags = [
        str(HEADERS) if flag.endswith("torch/include") else flag
        for flag in toolchain.host_flags()
    ]
    assert str(HEADERS) in flags
    files = joined, LIBRARY / "csrc/torch/tensor_code.cpp"
    command = [*toolchain.compiler(), *flags, "-fsyntax-only", *files]
    subprocess.run(command, cwd=tmp_path, check=True)
