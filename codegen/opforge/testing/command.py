"""Starts the tests in a process of their own, which a kernel may crash."""

from __future__ import annotations

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from opforge.spec.diagnostics import UserError


def run(folder: Path, selection: str) -> int:
    """The exit status for a project that has been built."""
    with tempfile.NamedTemporaryFile("r") as progress:
        command = [sys.executable, "-P", "-m", "opforge.testing", str(folder)]
        status = subprocess.call([*command, progress.name, "-k", selection])
        if status < 0:
            case, cause = progress.read() or "the import", signal.strsignal(-status)
            raise UserError(f"opforge: error: {case} ended the tests: {cause}")
    return status
