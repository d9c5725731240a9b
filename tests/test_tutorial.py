"""The tutorial works as it is written, and its wheel stands alone."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from opforge_ops._runtime import toolchain
from support.projects import ROOT, run_python

pytestmark = [pytest.mark.compiled, pytest.mark.xdist_group("tutorial")]

BLOCKS = re.findall(
    r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S
)
[PROGRAM] = [text for language, text in BLOCKS if language == "python"]
ALONE = "import sys; sys.modules['opforge'] = None\n"

KNOWN = list(toolchain.CAPABILITIES)
RUNNABLE = KNOWN[: KNOWN.index(toolchain.capability()) + 1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel's contents, once the project that made it is gone."""
    folder = tmp_path_factory.mktemp("a tutorial")
    steps = [
        text if language == "sh" else f"printf %s {shlex.quote(text)} >> ops.yaml"
        for language, text in BLOCKS
        if language != "python"
    ]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "PIP_NO_INDEX": "1"}
    subprocess.run(["bash", "-ec", "\n".join(steps)], cwd=folder, env=env, check=True)
    [wheel] = folder.glob("my-ops/dist/my_ops-*-py3-none-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    shutil.rmtree(folder / "my-ops")
    return folder / "site"


def run(site, code, check=True, **env):
    env |= {"CXX": "no-such-compiler", "OPFORGE_CACHE": str(site.parent / "cache")}
    return run_python(ALONE + code, path=[site], env=env, cwd=site.parent, check=check)


@pytest.mark.parametrize("capability", RUNNABLE)
def test_it_needs_neither_opforge_nor_a_compiler(site, capability):
    code = PROGRAM + "print(open('/proc/self/maps').read())"
    maps = run(site, code, ATEN_CPU_CAPABILITY=capability.lower()).stdout
    assert set(re.findall(r"libmy_ops_(\w+)\.so", maps)) == {capability.lower()}


def test_it_holds_a_build_for_every_instruction_set(site):
    found = {path.stem for path in site.glob("my_ops/_build/*/libmy_ops_*.so")}
    assert found == {f"libmy_ops_{name.lower()}" for name in KNOWN}


def test_with_another_torch_it_says_what_to_do(site):
    code = "import torch; torch.__version__ = '2.99.0'; import my_ops"
    message = run(site, code, check=False).stderr.splitlines()[-1]
    assert f"has binaries for torch-{torch.__version__}" in message
    assert "this is torch-2.99.0" in message and "install g++" in message
