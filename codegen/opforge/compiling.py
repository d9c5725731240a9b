"""Compiles a generated package with its own builder, in a process of its own."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from opforge.spec.diagnostics import UserError

# `python -m _runtime`, for the package that stdin names once it has been generated.
_PROGRAM = """
import os, runpy, sys, torch
sys.path.insert(0, os.fsdecode(sys.stdin.buffer.read()))
runpy.run_module("_runtime", run_name="__main__")
"""


@contextmanager
def compiler() -> Iterator[Callable[[Path], None]]:
    """A function that compiles one package.

    Importing torch takes a second or two, so it starts now, on another core.
    """
    command = [sys.executable, "-P", "-c", _PROGRAM]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as process:

        def compile_package(package: Path) -> None:
            process.communicate(os.fsencode(package))
            if process.returncode:
                raise UserError(f"opforge: error: {package} was not built")

        try:
            yield compile_package
        finally:
            process.kill()
