"""Wheels work away from the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from support.projects import ROOT, run_python

pytestmark = pytest.mark.compiled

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
    """The contents of a wheel that was built beside torch."""
    folder = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(".*", "_build", "build", "tests", "*.egg-info")
    shutil.copytree(ROOT, folder / "source", ignore=ignored)
    options = [
        "--no-build-isolation",
        "--no-deps",
        "--no-index",
        "--quiet",
        "-w",
        folder,
    ]
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", *options, folder / "source"], check=True
    )
    shutil.rmtree(folder / "source")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.mark.xdist_group("wheel")
@pytest.mark.parametrize(
    "capability", [{}, {"ATEN_CPU_CAPABILITY": "default"}], ids=["host", "baseline"]
)
def test_the_library_runs_without_a_compiler(installed, capability):
    env = {"CXX": "no-such-compiler", **capability}
    assert (
        run_python(CHECK, path=[installed], env=env, cwd=installed.parent).stdout
        == "[2, 1]\n"
    )


@pytest.mark.xdist_group("wheel")
def test_the_generator_has_all_its_templates(installed):
    code = f"""
        import sys, opforge.cli, opforge.templates
        assert opforge.templates.__file__.startswith({str(installed)!r})
        sys.exit(opforge.cli.main(["generate", {str(ROOT)!r}, "--check"]))
    """
    assert (
        "up to date" in run_python(code, path=[installed], cwd=installed.parent).stdout
    )
