"""hipcc compiles the kernels for an AMD GPU, which needs no such GPU."""

import subprocess

import pytest
from opforge.templates.runtime import toolchain

from support.joined import join_kernels
from support.projects import ROOT, generate_library

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(not toolchain.find_hipcc(), reason="there is no hipcc"),
]
HOST_ONLY = {"faults", "launch"}


def compile_all(sources, folder, *options):
    flags = ["-c", "-I.", "--offload-arch=gfx90a", "-Werror", *options]
    subprocess.run([*toolchain.hipcc(), *flags, *sources], cwd=folder, check=True)


def with_machine_code(sources, folder):
    compile_all(sources, folder, "-Xarch_host", "-O0")
    return {path.stem for path in folder.glob("*.o") if b"gfx90a" in path.read_bytes()}


# Between them, these have every built-in, reduction and way to accumulate.
@pytest.mark.parametrize("library", ["scalar_code", "scatters"])
def test_kernels_become_machine_code(library, tmp_path):
    package = generate_library(library)
    sources = join_kernels(package, package.glob("csrc/cuda/*.cu"), tmp_path)
    assert with_machine_code(sources, tmp_path) == {path.stem for path in sources}


def test_the_runtime_becomes_machine_code(tmp_path):
    (tmp_path / "runtime").symlink_to(ROOT / "templates/runtime")
    sources = [*tmp_path.glob("runtime/cuda/*.cu")]
    expected = {path.stem for path in sources} - HOST_ONLY
    assert with_machine_code(sources, tmp_path) == expected != set()


def test_the_librarys_kernels_are_valid(tmp_path):
    package = ROOT / "generated" / "opforge_ops"
    kernels = package.glob("csrc/cuda/*.cu")
    sources = join_kernels(package, kernels, tmp_path)
    options = "--cuda-device-only", "-fsyntax-only", "-Wno-unused-command-line-argument"
    compile_all(sources, tmp_path, *options)
