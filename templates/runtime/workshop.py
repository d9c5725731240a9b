"""Runs ninja in a build's work folder, with the objects that the cache has."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from . import processes, store, toolchain
from .manifest import Binary, Unit, ninja_file
from .stamp import Stamp, checksum, is_whole_elf
from .toolchain import BuildError


@dataclass(frozen=True)
class Workshop:
    library: str
    folder: Path
    lock: int
    """The descriptor that keeps other builds out."""
    function: str = ""
    """For a build on demand, what it is for. One line then reports all of it."""

    def make(
        self,
        sources: Mapping[str, bytes],
        binaries: Sequence[Binary],
        for_later: Sequence[Unit] = (),
    ) -> None:
        """Leaves each binary in the folder, and the other units in the cache."""
        # ninja goes by times, which a checkout or a copy can set to anything. So it
        # compiles copies, whose times change exactly when their contents do.
        for name, content in sources.items():
            self.publish(self.folder / "src" / name, content)
        units = [*(unit for binary in binaries for unit in binary.units), *for_later]
        self._return_borrowed()
        with self._checking_outputs():
            try:
                missing = self._missing(units)
                self._run_ninja("\n".join([*ninja_file(binaries, missing), ""]))
                self._share([unit for unit in missing if unit.key])
            finally:
                self._return_borrowed()
        store.trim()

    def publish(self, path: Path, content: bytes) -> None:
        """Leaves an identical file alone, and replaces any other: it may be mapped."""
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.folder / "publishing"
            draft.write_bytes(content)
            draft.replace(path)

    def _missing(self, units: Sequence[Unit]) -> list[Unit]:
        """Borrows what it can, and returns the rest, with the headers that it needs."""
        missing = [unit for unit in dict.fromkeys(units) if not self._borrow(unit)]
        headers = dict.fromkeys(unit.header for unit in missing if unit.header)
        # Much waits for the headers, so only the slowest unit starts before them.
        missing[1:1] = [h for h in headers if h not in missing and not self._borrow(h)]
        return missing

    def _borrow(self, unit: Unit) -> bool:
        """Links to the cache's copy of a unit's output, if there is one."""
        if found := unit.key and store.find(unit.key):
            output = self.folder / unit.output
            output.parent.mkdir(parents=True, exist_ok=True)
            output.unlink(missing_ok=True)
            output.symlink_to(found)
        return bool(found)

    def _return_borrowed(self) -> None:
        for path in [*self.folder.glob("shared/*/*")]:
            if path.is_symlink():
                shutil.rmtree(path.parent)

    def _share(self, units: Sequence[Unit]) -> None:
        """What the cache cannot take stays here, for as long as builds need it."""
        for unit in units:
            store.keep(unit.key, self.folder / unit.output)
        kept = {unit.key for unit in units if (self.folder / unit.output).exists()}
        for folder in [*self.folder.glob("shared/*")]:
            if folder.name not in kept:
                shutil.rmtree(folder)

    def _run_ninja(self, rules: str) -> None:
        self.publish(self.folder / "build.ninja", os.fsencode(rules))
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        prefix = f"{self.library}: compiled "
        env = toolchain.environment() | {"NINJA_STATUS": f"{prefix}[%f/%t] "}

        def is_progress(line: str) -> bool:
            return line.startswith(prefix) and (bool(self.function) or say(line))

        what = self.function or f"in {self.folder.parent}"
        say(f"{self.library}: compiling {what}\n")
        command = [toolchain.ninja(), "-j", jobs]
        status, output = processes.run(
            command, self.folder, env, is_progress, self.lock
        )
        if status:
            raise BuildError(f"compiling {self.library} failed:\n{output}")

    @contextmanager
    def _checking_outputs(self) -> Iterator[None]:
        """Removes what has been damaged since ninja made it, which it would trust."""

        def outputs() -> dict[str, Path]:
            return {
                str(path.relative_to(self.folder)): path
                for path in self.folder.rglob("*")
                if path.suffix in (".o", ".gch", ".so")
            }

        record = self.folder / "stamp.json"
        known = Stamp.read(record).checksums
        for name, path in outputs().items():
            # A build that was killed has left no record of what it had finished.
            is_whole = (
                checksum(path) == known[name] if name in known else is_whole_elf(path)
            )
            if not is_whole:
                path.unlink()
        try:
            yield
        finally:
            made = {name: checksum(path) for name, path in outputs().items()}
            self.publish(record, Stamp(checksums=made).encoded())


def say(text: str) -> bool:
    print(text, end="", file=sys.stderr, flush=True)
    return True
