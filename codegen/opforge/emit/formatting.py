"""Runs the pinned formatters, so that generated code reads like written code."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import black
import clang_format
from black.mode import TargetVersion

_CPP_STYLE = "{BasedOnStyle: Google, ColumnLimit: 100, BreakStringLiterals: false}"


def format_python(source: str) -> str:
    return black.format_str(source, mode=black.Mode({TargetVersion.PY311}))


def format_cpp(files: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Each file is formatted while the next is being written."""
    command = [clang_format.get_executable("clang-format"), f"--style={_CPP_STYLE}"]

    def format_one(source: str) -> str:
        return subprocess.check_output(command, input=source, encoding="utf-8")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        pending = {path: pool.submit(format_one, source) for path, source in files}
        return {path: text.result() for path, text in pending.items()}
