"""clang-format, run in batches beside the generator."""

import os
import subprocess
import tempfile
from contextlib import closing

import pytest

from opforge.emit import formatting
from opforge.emit.formatting import CppFormatter


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def formatted(files):
    with closing(CppFormatter()) as formatter:
        for file in files.items():
            formatter.add(*file)
        return formatter.results()


@pytest.mark.parametrize("cores", [1, 2, 8])
def test_each_file_gets_its_own_text_on_any_number_of_cores(monkeypatch, cores):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    files = {f"cpu/{n}.cpp": f"int  x={n};  // größe\n" for n in range(20)}
    assert formatted(files) == {
        f"cpu/{n}.cpp": f"int x = {n};  // größe\n" for n in range(20)
    }


def test_settings_above_the_scratch_folder_do_not_count(scratch):
    (scratch / ".clang-format").write_text("DisableFormat: true\n")
    (scratch / ".clang-format-ignore").write_text("*/*\n")
    assert formatted({"a.cpp": "int  x;\n"}) == {"a.cpp": "int x;\n"}


def test_a_failure_is_not_taken_for_formatted_text(monkeypatch, scratch):
    monkeypatch.setattr(formatting, "_CPP_STYLE", "{NoSuchOption: 1}")
    with pytest.raises(subprocess.CalledProcessError):
        formatted({f"{n}.cpp": "int  x;\n" for n in range(5)})
    assert not any(scratch.iterdir())
