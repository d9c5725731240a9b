"""`python -m <library> SCRIPT` runs a program under `override()`."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from .overriding import Fallback


def main(
    library: str, override: Callable[..., AbstractContextManager[list[Fallback]]]
) -> None:
    parser = argparse.ArgumentParser(
        prog=f"python -m {library}",
        usage="%(prog)s [--strict] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description=f"Runs a program under {library}.override(), deterministically.",
    )
    parser.add_argument(
        "--strict", action="store_true", help="raise where a call would stay with torch"
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="the program is a module"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.command:
        parser.error("name a script, or a module after -m")
    program, sys.argv = options.command[0], options.command
    if not options.is_module and not os.path.exists(program):
        parser.error(f"there is no file {program!r}")

    # Deterministic mode may refuse cuBLAS without this.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    fallbacks: list[Fallback] = []
    try:
        with override(strict=options.strict) as fallbacks:
            _run(program, options.is_module)
    finally:
        for op, reason in fallbacks:
            print(f"{library}: torch ran {op}, since {reason}", file=sys.stderr)


def _run(program: str, is_module: bool) -> None:
    try:
        if is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(program).resolve().parent))
            runpy.run_path(program, run_name="__main__")
    except SystemExit as leaving:
        # Only a block that ends with no exception raises for the GPU's last faults.
        if leaving.code:
            raise
