"""The tutorial works as it is written, and its wheel stands alone."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from opforge.templates.runtime import toolchain

from support.projects import ROOT, run_python

pytestmark = [pytest.mark.compiled, pytest.mark.xdist_group("tutorial")]

BLOCKS = re.findall(
    r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S
)
[PROGRAM] = [text for language, text in BLOCKS if language == "python"]
ALONE = "import sys; sys.modules['opforge'] = None\n"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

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
    env = os.environ | {"PATH": PATH, "PIP_NO_INDEX": "1"}
    subprocess.run(["bash", "-ec", "\n".join(steps)], cwd=folder, env=env, check=True)
    [wheel] = folder.glob("my-ops/dist/my_ops-*-py3-none-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    shutil.move(wheel.parent, folder)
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


def test_it_requires_the_torch_that_it_was_built_for(site):
    [installed] = metadata.distributions(path=[str(site)])
    assert f"torch=={metadata.version('torch')}" in installed.requires
    assert "ninja>=1.11" in installed.requires


@pytest.mark.skipif(not shutil.which("auditwheel", path=PATH), reason="no auditwheel")
def test_the_manuals_recipe_makes_it_a_manylinux_wheel(site, tmp_path):
    manual = (ROOT / "docs/building.md").read_text()
    [recipe] = re.findall(r"(?m)^auditwheel repair .*", manual)
    shutil.copytree(site.parent / "dist", tmp_path / "dist")
    env = os.environ | {"PATH": PATH}
    subprocess.run(["bash", "-ec", recipe], cwd=tmp_path, env=env, check=True)
    [wheel] = tmp_path.glob("wheelhouse/my_ops-*-py3-none-manylinux_*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    assert not [*tmp_path.glob("site/*.libs/*")]
    run(tmp_path / "site", PROGRAM)


def glue_of(site):
    [glue] = site.glob("my_ops/_build/*/libmy_ops.so")
    return glue


def test_torch_loads_it_without_the_package_which_may_follow(site):
    code = f"""
import torch
torch.ops.load_library({str(glue_of(site))!r})
print(torch.ops.my_ops.center(torch.tensor([1.0, 3])).tolist(), "my_ops" in sys.modules)
"""
    assert run(site, code + PROGRAM).stdout == "[-1.0, 1.0] False\n"


def test_the_glue_alone_says_what_it_lacks_or_takes_plainer_kernels(site, tmp_path):
    code = f"""
import torch
torch.ops.load_library({shutil.copy(glue_of(site), tmp_path)!r})
print(torch.ops.my_ops.center(torch.tensor([1.0, 3])).tolist())
"""
    assert "the CPU kernels, " in run(site, code, check=False).stderr
    shutil.copy(glue_of(site).with_name("libmy_ops_default.so"), tmp_path)
    assert run(site, code).stdout == "[-1.0, 1.0]\n"


def test_a_program_without_python_links_it_and_gets_the_right_kernels(site, tmp_path):
    torchs = Path(torch.__file__).parent
    command = [*toolchain.compiler(), "-std=c++20", "-DAT_PER_OPERATOR_HEADERS"]
    command += [f"-isystem{torchs / 'include'}", ROOT / "tests/without_python.cpp"]
    for folder in (glue_of(site).parent, torchs / "lib"):
        command += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    command += ["-Wl,--no-as-needed", "-lmy_ops", "-ltorch_cpu", "-lc10"]
    subprocess.run([*command, "-o", tmp_path / "program"], check=True)
    for capability in map(str.lower, RUNNABLE):
        env = os.environ | {"ATEN_CPU_CAPABILITY": capability}
        output = subprocess.check_output(tmp_path / "program", env=env, text=True)
        numbers, error, maps = output.split("\n", 2)
        assert numbers == "2 4" and "out of range" in error
        assert set(re.findall(r"libmy_ops_(\w+)\.so", maps)) == {capability}
        assert "libpython" not in maps and "libtorch_python" not in maps
