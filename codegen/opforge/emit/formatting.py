"""Runs the pinned formatters, so that generated code reads like written code."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

import black
import clang_format
from black.mode import TargetVersion

CPP_STYLE = "{BasedOnStyle: Google, ColumnLimit: 100, BreakStringLiterals: false}"


def format_python(source: str) -> str:
    return black.format_str(source, mode=black.Mode({TargetVersion.PY311}))


def format_cpp(files: dict[str, str]) -> dict[str, str]:
    """One run for all the files, since starting the formatter is most of its time."""
    with tempfile.TemporaryDirectory() as folder:
        paths = {
            name: Path(folder, f"{n}{Path(name).suffix}")
            for n, name in enumerate(files)
        }
        for name, path in paths.items():
            path.write_bytes(files[name].encode())
        names = [path.name for path in paths.values()]
        command = [
            clang_format.get_executable("clang-format"),
            "-i",
            f"--style={CPP_STYLE}",
        ]
        subprocess.run([*command, *names], cwd=folder, check=True)
        return {name: path.read_bytes().decode() for name, path in paths.items()}
