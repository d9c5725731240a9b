"""Runs the pinned formatters, so that generated code reads like written code."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import clang_format

_CPP_STYLE = (
    "{BasedOnStyle: Google, ColumnLimit: 100, BreakStringLiterals: false, "
    # Each of these is another pass, which finds nothing in generated code.
    "FixNamespaceComments: false, SortUsingDeclarations: Never}"
)


def format_python(source: str) -> str:
    # The import is slow, and by now clang-format has work to do in the meantime.
    import black
    from black.mode import TargetVersion

    return black.format_str(source, mode=black.Mode({TargetVersion.PY311}))


class CppFormatter:
    """Formats files on the spare cores, in batches, while the caller writes more.

    It takes no threads, since those would wait for the interpreter's lock.
    """

    def __init__(self) -> None:
        self._folder = TemporaryDirectory(prefix="opforge-")
        self._scratch = Path(self._folder.name)
        # This voids any such list in the folders above.
        (self._scratch / ".clang-format-ignore").touch()
        self._cores = os.cpu_count() or 1
        self._copies: dict[str, Path] = {}
        self._waiting: list[str] = []
        self._running: list[subprocess.Popen[bytes]] = []

    def add(self, path: str, source: str) -> None:
        copy = self._copies[path] = self._scratch / f"{len(self._copies)}.cpp"
        copy.write_bytes(source.encode())
        self._waiting.append(copy.name)
        self._running = [batch for batch in self._running if batch.poll() != 0]
        if (spare := self._cores - 1 - len(self._running)) > 0:
            self._start(spare)

    def flush(self) -> None:
        """Starts on all that has been added, whether or not a core is spare."""
        self._start(self._cores)

    def results(self) -> dict[str, str]:
        self.flush()
        for batch in self._running:
            if batch.wait():
                raise subprocess.CalledProcessError(batch.returncode, batch.args)
        return {path: copy.read_bytes().decode() for path, copy in self._copies.items()}

    def close(self) -> None:
        for batch in self._running:
            batch.kill()
            batch.wait()
        self._folder.cleanup()

    def _start(self, batches: int) -> None:
        program = clang_format.get_executable("clang-format")
        for first in range(min(batches, len(self._waiting))):
            files = self._waiting[first::batches]
            command = [program, f"--style={_CPP_STYLE}", "-i", *files]
            self._running.append(subprocess.Popen(command, cwd=self._scratch))
        self._waiting.clear()
