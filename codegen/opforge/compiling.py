"""Compiles a generated package with its own builder, in a process of its own."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from opforge.spec.diagnostics import UserError

# Importing the package itself would load its ops, so only its builder is imported.
_PROGRAM = """
import os, sys, torch
sys.path.insert(0, os.fsdecode(sys.stdin.buffer.read()))
from _runtime import loader, toolchain
try:
    loader.build()
except (toolchain.BuildError, OSError) as error:
    sys.exit(str(error))
os._exit(0)  # Unloading torch takes half a second.
"""


@contextmanager
def compiler() -> Iterator[Callable[[Path], None]]:
    """A function that compiles one package.

    Importing torch takes as long as generating does, so it starts now, on another core.
    """
    command = [sys.executable, "-P", "-c", _PROGRAM]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:

        def compile_package(package: Path) -> None:
            process.communicate(os.fsencode(package))
            if process.returncode:
                raise UserError(f"opforge: error: {package} was not built")

        try:
            yield compile_package
        finally:
            process.kill()
