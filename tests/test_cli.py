"""`opforge generate`: what it writes, what it leaves alone, and how it fails."""

import shutil
import subprocess
import sys

import pytest

from opforge.cli import main
from support import ROOT, write_project

OPS = """\
library: lib
ops:
- func: double(Tensor self) -> Tensor
  doc: Zweimal so groß.
  types: {T: floats}
  pointwise: |
    return self * 2
"""
DERIVATIVES = "- name: double\n  self: grad * 2\n"


def snapshot(folder):
    files = [path for path in (folder / "generated").rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def folder(tmp_path):
    folder = write_project(tmp_path / "a project", OPS, DERIVATIVES)
    assert main(["generate", str(folder)]) == 0
    return folder


def test_the_committed_library_is_up_to_date():
    assert main(["generate", str(ROOT), "--check"]) == 0


def test_check_names_stale_files_and_writes_nothing(folder, capsys):
    before = snapshot(folder)
    write_project(folder, OPS.replace("* 2", "* 3"))
    assert main(["generate", str(folder), "--check"]) == 1
    named = [
        line for line in capsys.readouterr().err.splitlines() if "out of date" in line
    ]
    assert [line.split("generated/lib/")[1] for line in named] == [
        "csrc/cpu/double.cpp: out of date",
        "csrc/cuda/double.cu: out of date",
    ]
    assert snapshot(folder) == before


def test_unchanged_files_are_not_rewritten(folder):
    module = folder / "generated/lib/__init__.py"
    before = module.stat()
    write_project(folder, OPS.replace("* 2", "* 3"))
    assert main(["generate", str(folder)]) == 0
    assert (module.stat().st_ino, module.stat().st_mtime_ns) == (
        before.st_ino,
        before.st_mtime_ns,
    )


def test_stale_files_go_and_the_users_files_stay(folder):
    (folder / "generated/lib/csrc/notes.txt").write_text("mine")
    write_project(folder, OPS.replace("library: lib", "library: renamed"))
    assert main(["generate", str(folder)]) == 0
    assert [name for name in snapshot(folder) if "/lib/" in name] == [
        "generated/lib/csrc/notes.txt"
    ]
    assert not (folder / "generated/lib/_runtime").exists()


def test_a_failed_run_leaves_the_old_output_whole(folder):
    before = snapshot(folder)
    write_project(folder, OPS.replace("self * 2", "slef * 3"))
    done = subprocess.run(
        [sys.executable, "-m", "opforge", "build"],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (
        1,
        "ops.yaml:7:12: error: unknown name 'slef'; did you mean 'self'?\n"
        "    return slef * 3\n"
        "           ^^^^\n",
    )
    assert snapshot(folder) == before


def test_a_folder_without_ops_is_named(tmp_path, capsys):
    assert main(["generate", str(tmp_path)]) == 1
    assert f"no ops.yaml in {tmp_path}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "saved",
    [
        OPS.replace("\n", "\r\n").encode(),
        OPS.encode("utf-8-sig"),
        OPS.encode("utf-16"),
        f"# A comment\n---\n\n{OPS}".encode(),
        OPS.replace("types: {T: floats}", "<<: {types: {T: floats}}").encode(),
    ],
    ids=["CRLF", "BOM", "UTF-16", "comments", "merge key"],
)
def test_the_same_declarations_give_the_same_bytes_anywhere(folder, tmp_path, saved):
    other = tmp_path / "elsewhere"
    shutil.copytree(folder, other, ignore=shutil.ignore_patterns("generated"))
    (other / "ops.yaml").write_bytes(saved)
    assert main(["generate", str(other)]) == 0
    assert snapshot(other) == snapshot(folder)


@pytest.mark.parametrize(
    ("name", "library"),
    [
        ("Fast Ops-2", "fast_ops_2"),
        ("3d", "my_3d"),
        ("torch", "my_torch"),
        ("é", "ops"),
    ],
)
def test_init_names_the_library_after_its_folder(tmp_path, name, library):
    assert main(["init", str(tmp_path / "new" / name)]) == 0
    assert main(["generate", str(tmp_path / "new" / name), "--check"]) == 0
    assert (tmp_path / "new" / name / "generated" / library / "__init__.py").exists()


def test_init_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "setup.py").write_text("mine")
    assert main(["init", str(tmp_path)]) == 1
    assert "already has setup.py" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
