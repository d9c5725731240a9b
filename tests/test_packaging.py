"""What an install from a git URL gives works away from the checkout.

test_tutorial.py has the wheel with binaries.
"""

import re
import shutil
import zipfile

import pytest
from opforge.templates.runtime import toolchain

from opforge.cli import main
from support.projects import ROOT, private_cache, run_python

pytestmark = [pytest.mark.compiled, pytest.mark.xdist_group("wheel")]

CHECK = """
import sys, torch, opforge_ops
assert opforge_ops.__file__.startswith(sys.path[1]), opforge_ops.__file__
x = torch.linspace(0.5, 40, 999, requires_grad=True)
ours, torchs = opforge_ops.digamma(x), x.double().digamma().float()
torch.testing.assert_close(ours, torchs)
torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, torchs)))
print(opforge_ops.remainder(torch.tensor([-7, 7]), 3).tolist())
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The contents of a wheel from an isolated build, which cannot import torch."""
    folder = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(".*", "_build", "build", "tests", "*.egg-info")
    shutil.copytree(ROOT, folder / "source", ignore=ignored)
    code = """
        import sys
        sys.modules["torch"] = None
        from setuptools import build_meta
        build_meta.build_wheel("..")
    """
    run_python(code, cwd=folder / "source")
    shutil.rmtree(folder / "source")
    [path] = folder.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_it_takes_any_supported_torch(installed):
    [metadata] = installed.glob("*.dist-info/METADATA")
    assert not re.search(r"(?m)^Requires-Dist: torch==[^;\n]*$", metadata.read_text())


def test_the_library_compiles_only_what_is_called(installed, tmp_path):
    env = {"OPFORGE_CACHE": private_cache(tmp_path / "cache"), "OPFORGE_ON_DEMAND": ""}
    for capability in sorted({toolchain.capability().lower(), "default"}):
        env["ATEN_CPU_CAPABILITY"] = capability
        done = run_python(CHECK, path=[installed], env=env, cwd=installed.parent)
        assert done.stdout == "[2, 1]\n"
        found = tmp_path.glob(f"cache/*/torch-*/{capability}.*.so")
        assert {path.suffixes[0] for path in found} == {
            ".digamma_kernel",
            ".digamma_backward",
            ".remainder_Tensor_kernel",
        }


def test_the_generator_has_all_its_templates(installed):
    def templates(folder):
        files = (path for path in folder.rglob("*.*") if path.suffix != ".pyc")
        return {path.relative_to(folder) for path in files}

    assert templates(installed / "opforge/templates") == templates(ROOT / "templates")
    code = f"""
        import sys, opforge.cli, opforge.templates
        assert opforge.templates.__file__.startswith({str(installed)!r})
        sys.exit(opforge.cli.main(["init", "fresh"]))
    """
    run_python(code, path=[installed], cwd=installed.parent)
    assert main(["generate", str(installed.parent / "fresh"), "--check"]) == 0
