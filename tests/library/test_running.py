"""`python -m opforge_ops SCRIPT` runs a program that knows nothing of the library."""

import subprocess
import sys

import opforge_ops  # noqa: F401  (built once, ahead of the programs)

SCRIPT = """
import sys, torch, beside
if __name__ == "__main__":
    node = torch.ones(2, requires_grad=True).digamma().grad_fn
    print(sys.argv[1:], torch.are_deterministic_algorithms_enabled(), node.name())
    torch.ones(2, dtype=torch.complex64).cumsum(0)
    sys.exit(beside.STATUS)
"""


def run(folder, *words):
    (folder / "my scripts").mkdir()
    (folder / "my scripts/train.py").write_text(SCRIPT)
    (folder / "my scripts/beside.py").write_text("STATUS = 3")
    command = [sys.executable, "-m", "opforge_ops", *words]
    place = folder / "my scripts" if "-m" in words[:2] else folder
    return subprocess.run(command, cwd=place, capture_output=True, text=True)


def test_a_script_gets_its_arguments_its_neighbours_and_our_ops(tmp_path):
    done = run(tmp_path, "my scripts/train.py", "--strict", "-h", "--", "a b")
    assert done.stdout == "['--strict', '-h', '--', 'a b'] True DigammaBackward\n"
    assert "torch ran aten::cumsum, since a tensor is complex" in done.stderr
    assert done.returncode == 3


def test_a_module_may_be_run_strictly(tmp_path):
    done = run(tmp_path, "--strict", "-m", "train", "1")
    assert done.stdout == "['1'] True DigammaBackward\n"
    assert "does not leave aten::cumsum to torch" in done.stderr
    assert done.returncode == 1


def test_a_missing_script_is_named(tmp_path):
    done = run(tmp_path, "tarin.py")
    assert "there is no file 'tarin.py'" in done.stderr
    assert done.returncode == 2
