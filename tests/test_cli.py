"""`opforge generate`: what it writes, what it leaves alone, and how it fails."""

import re
import shutil
import subprocess
import sys

import pytest
from opforge.templates.runtime.package import Package

from opforge.cli import main
from support.projects import write_project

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


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def folder(tmp_path):
    folder = write_project(tmp_path / "a project", OPS, DERIVATIVES)
    assert main(["generate", str(folder)]) == 0
    return folder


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


def test_stale_files_go_and_are_named(folder, capsys):
    before = snapshot(folder)
    write_project(folder, OPS.replace("double", "twice"), "")
    assert main(["generate", str(folder), "--check"]) == 1
    foreseen = re.findall(r"(generated/.*): no longer", capsys.readouterr().err)
    assert main(["generate", str(folder)]) == 0
    named = re.findall(r"(generated/.*): removed", capsys.readouterr().out)
    assert "generated/lib/csrc/cpu/double.cpp" in named
    assert set(foreseen) == set(named) == before.keys() - snapshot(folder).keys()


def test_copies_and_the_users_files_are_neither_removed_nor_compiled(folder):
    package = folder / "generated/lib"
    sources = Package(package).sources
    shutil.copytree(package, folder / "generated/lib_v1")
    shutil.copytree(package / "csrc", package / "csrc.old")
    shutil.copytree(package / "csrc/cpu", package / "csrc/cpu/before")
    for copy in ("double.cpp.bak", "double tuned.cpp", "../../../double.cpp"):
        shutil.copy(package / "csrc/cpu/double.cpp", package / "csrc/cpu" / copy)
    shutil.copy(package / "_runtime/loader.py", package / "_runtime/mine.py")
    (package / "csrc/cpu/link.cpp").symlink_to("double.cpp")
    (package / "csrc/cpu/notes.txt").write_text("mine")
    before = snapshot(folder)
    assert main(["generate", str(folder), "--check"]) == 0
    assert main(["generate", str(folder)]) == 0
    assert snapshot(folder) == before
    assert "cpu/double.cpp" in sources and Package(package).sources == sources


def test_another_library_is_left_alone_and_named_once(folder, capsys):
    before = snapshot(folder)
    write_project(folder, OPS.replace("library: lib", "library: renamed"))
    for is_first in (True, False):
        assert main(["generate", str(folder)]) == 0
        assert ("generated/lib: left alone" in capsys.readouterr().out) == is_first
    assert before.items() < snapshot(folder).items()


def test_a_copy_of_a_hand_written_source_goes_and_the_source_stays(folder):
    source = folder / "generated/mine.cpp"
    shutil.copy(folder / "generated/lib/csrc/cpu/double.cpp", source)
    key = "  handwritten: {cpu: {function: f, sources: [generated/mine.cpp]}}\n"
    for ops in (OPS + key, OPS):
        assert main(["generate", str(write_project(folder, ops))]) == 0
        assert (folder / "generated/lib/csrc/handwritten").exists() == (key in ops)
        assert source.exists()


def a_file(path, elsewhere):
    path.write_text("mine")


def a_folder(path, elsewhere):
    path.mkdir()


def a_link(path, elsewhere):
    path.symlink_to(elsewhere)


def a_broken_link(path, elsewhere):
    path.symlink_to("nowhere")


def a_copy(path, elsewhere):
    shutil.copy(path.with_name("double-backward.cpp"), path)


@pytest.mark.parametrize(
    ("name", "put"),
    [
        ("generated/lib/__init__.py", a_file),
        ("generated/lib/.gitignore", a_file),
        ("generated/ops.schema.json", a_file),
        ("generated/lib/csrc", a_file),
        ("generated/lib", a_file),
        ("generated/lib/REFERENCE.md", a_folder),
        ("generated/lib/csrc/cpu/double.cpp", a_link),
        ("generated/lib/csrc/cpu", a_link),
        ("generated/lib/py.typed", a_broken_link),
        ("generated", a_broken_link),
        ("generated/lib/csrc/cpu/double.cpp", a_copy),
    ],
)
def test_what_is_in_the_way_is_named_and_nothing_is_written(folder, capsys, name, put):
    put(folder / name, (folder / name).rename(folder / "elsewhere"))
    write_project(folder, OPS.replace("* 2", "* 3"))
    before = snapshot(folder)
    for options in ([], ["--check"]):
        assert main(["generate", str(folder), *options]) == 1
        [error, advice] = capsys.readouterr().err.splitlines()
        assert error.startswith(f"{folder / name}: error: ")
        assert "nothing was written" in advice and snapshot(folder) == before


def test_a_merge_conflict_is_resolved_by_generating(folder):
    wanted, module = snapshot(folder), folder / "generated/lib/__init__.py"
    module.write_bytes(b"<<<<<<< HEAD\n" + module.read_bytes())
    assert main(["generate", str(folder)]) == 0
    assert snapshot(folder) == wanted


def test_files_whose_banner_names_no_place_are_brought_up_to_date(folder):
    wanted = snapshot(folder)
    for name, content in wanted.items():
        (folder / name).write_bytes(re.sub(rb"opforge as \S+", b"opforge", content))
    kernels = folder / "generated/lib/csrc/cpu"
    shutil.copy(kernels / "double.cpp", kernels / "removed_op.cpp")
    assert main(["generate", str(folder)]) == 0
    assert snapshot(folder) == wanted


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
