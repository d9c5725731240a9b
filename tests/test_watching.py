"""`opforge build --watch`."""

import os
import signal
import subprocess
import sys

import pytest

from opforge import watching
from support.projects import run_python, write_project

OPS = """\
library: lib
include: [../shared/more.yaml, missing.yaml]
ops:
- func: broken(
  handwritten: {cuda: {function: f, sources: [f.cu, f.h]}}
"""


class Idle(Exception):
    pass


@pytest.fixture
def saves(tmp_path, monkeypatch):
    """Gives a function that says whether another build would start."""
    folder = write_project(tmp_path / "project", OPS)
    (folder / "f.cu").touch()
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/more.yaml").write_text("include: [../project/ops.yaml, last]")
    (tmp_path / "shared/last").touch()
    found, pauses = watching.saves(folder), []

    def pause(_):
        pauses.append(None)
        if len(pauses) > 5:
            raise Idle

    def builds():
        pauses.clear()
        try:
            next(found)
        except Idle:
            return False
        return True

    monkeypatch.setattr(watching.time, "sleep", pause)
    monkeypatch.chdir(folder)
    assert builds()
    return builds


@pytest.mark.parametrize(
    "name",
    ["ops.yaml", "derivatives.yaml", "missing.yaml", "../shared/last", "f.cu", "f.h"],
)
def test_a_save_during_a_build_starts_one_more(saves, name):
    with open(name, "a") as file:
        file.write("\n")
    assert saves() and not saves()


def test_a_save_by_renaming_counts_and_other_files_do_not(saves, tmp_path):
    draft, before = tmp_path / "project/.draft", os.stat("ops.yaml")
    draft.write_text(OPS.replace("f.h", "g.h"))
    os.utime(draft, ns=(before.st_atime_ns, before.st_mtime_ns))
    draft.replace("ops.yaml")
    assert saves()
    (tmp_path / "project/g.h").touch()
    assert saves()
    (tmp_path / "project/f.h").touch()
    assert not saves()


@pytest.mark.parametrize("text", ["ops: [", "- 1", 'include: ["\\0", {a: b}, .]'])
def test_a_broken_file_is_still_watched(saves, tmp_path, text):
    for each in (text, OPS):
        (tmp_path / "project/ops.yaml").write_text(each)
        assert saves()


@pytest.mark.compiled
def test_it_builds_reports_goes_on_and_stops(tmp_path):
    ops = """
    library: watched
    ops:
    - func: f(Tensor x) -> Tensor
      types: {T: i32}
      pointwise: return BODY
    """

    def next_build(body=None):
        if body:
            write_project(tmp_path, ops.replace("BODY", body))
        lines = []
        for line in process.stdout:
            if line.startswith("waiting for a save"):
                return "".join(lines)
            lines.append(line)
        pytest.fail("".join(lines))

    def value():
        code = "import torch, watched; print(watched.f(torch.tensor(5).int()).item())"
        return int(run_python(code, path=[tmp_path / "generated"]).stdout)

    write_project(tmp_path, ops.replace("BODY", "y"))
    with subprocess.Popen(
        [sys.executable, "-m", "opforge", "build", "--watch", str(tmp_path)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A shell's background job, as a test run may be, ignores this signal.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert "unknown name 'y'" in next_build()
            assert ": built" in next_build("x * 2") and value() == 10
            assert "unknown name 'z'" in next_build("z")
            assert "2 files updated" in next_build("x * 3") and value() == 15
            os.killpg(process.pid, signal.SIGINT)
            assert (process.stdout.read(), process.wait()) == ("", 130)
        finally:
            process.terminate()
