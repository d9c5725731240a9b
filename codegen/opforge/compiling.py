"""Compiles a generated package with its own builder, in a process of its own."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opforge.spec.diagnostics import UserError

# `python -m _runtime`, for the package that stdin names once it has been generated.
# It stops when stdin closes, as that does however the process that started it ends.
_PROGRAM = """
import os, runpy, signal, sys, threading

def stop_when_abandoned():
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

signal.signal(signal.SIGINT, lambda *_: None)
import torch
if package := os.read(0, 4096):
    sys.path.insert(0, os.fsdecode(package))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=stop_when_abandoned, daemon=True).start()
    runpy.run_module("_runtime", run_name="__main__")
"""


@contextmanager
def compiler() -> Iterator[Callable[[Path], None]]:
    """A function that compiles one package.

    Importing torch takes a second or two, so it starts now, on another core.
    """
    command = [sys.executable, "-P", "-c", _PROGRAM]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as process:

        def compile_package(package: Path) -> None:
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.write(os.fsencode(package))
            if process.wait():
                raise UserError(f"opforge: error: {package} was not built")

        try:
            yield compile_package
        finally:
            process.terminate()
            process.wait()
