"""Compiles the package with ninja, for `opforge build`, setup.py and import alike."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import toolchain
from .manifest import Manifest
from .package import Package
from .toolchain import BuildError

_STAMP = "stamp.json"


@dataclass(frozen=True)
class Binaries:
    """A folder of a package's binaries, which may be stale or not there at all."""

    package: Package
    folder: Path

    @property
    def glue(self) -> Path:
        return self.folder / self.package.glue_name

    def kernels(self, capability: str) -> Path:
        return self.folder / self.package.kernels_name(capability)

    def serve(self, capability: str) -> bool:
        """Whether they are the sources' own, and have all that a build here would."""
        stamp = self._current_stamp()
        listed = os.environ.get("TORCH_CUDA_ARCH_LIST")
        has_cuda = stamp.get("cuda") and listed in (None, stamp["architectures"])
        return (
            capability in stamp.get("capabilities", ())
            and self.glue.exists()
            and self.kernels(capability).exists()
            and (has_cuda or not toolchain.can_build_cuda())
        )

    def _current_stamp(self) -> dict[str, Any]:
        """What was last built, or nothing if the sources have changed since."""
        try:
            stamp: dict[str, Any] = json.loads((self.folder / _STAMP).read_bytes())
        except (OSError, ValueError):
            return {}
        return stamp if stamp["sources"] == self.package.fingerprint else {}

    @contextmanager
    def locked(self) -> Iterator[int]:
        """The system releases the lock if its holder is killed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    def build(self, capabilities: Iterable[str], lock: int) -> None:
        """Brings them up to date. The stamp goes last, so that it never lies."""
        capabilities, cuda = list(capabilities), toolchain.can_build_cuda()
        work = self.folder / "work"
        manifest = Manifest(self.package, capabilities, cuda)
        rules = manifest.text()
        still_good = self._current_stamp().get("capabilities", [])
        (self.folder / _STAMP).unlink(missing_ok=True)
        # ninja goes by times, which a checkout or a copy can set to anything. So it
        # compiles copies, whose times change exactly when their contents do.
        for name, content in (self.package.sources | manifest.units()).items():
            _write_if_changed(work / "src" / name, content)
        _write_if_changed(work / "build.ninja", rules.encode())
        _run_ninja(self.package.name, work, lock)

        for binary in (self.glue, *map(self.kernels, capabilities)):
            # A new file, since other processes may have the old one mapped.
            shutil.copy2(work / binary.name, work / "publishing")
            os.replace(work / "publishing", binary)
        stamp = {
            "sources": self.package.fingerprint,
            "capabilities": sorted({*capabilities, *still_good}),
            "cuda": cuda,
            "architectures": os.environ.get("TORCH_CUDA_ARCH_LIST"),
        }
        (self.folder / _STAMP).write_text(json.dumps(stamp))


def _write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _run_ninja(name: str, work: Path, lock: int) -> None:
    """Shows progress on stderr. ninja inherits the lock, in case it outlives us."""
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    status = f"{name}: compiled "
    output = []
    with subprocess.Popen(
        [toolchain.ninja(), "-j", jobs],
        cwd=work,
        env={**os.environ, "NINJA_STATUS": f"{status}[%f/%t] "},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[lock],
        text=True,
        errors="replace",
    ) as process:
        print(f"{name}: compiling in {work.parent}", file=sys.stderr, flush=True)
        for line in process.stdout or ():
            if line.startswith(status):
                print(line, end="", file=sys.stderr, flush=True)
            else:
                output.append(line)
    if process.returncode:
        raise BuildError(f"compiling {name} failed:\n{''.join(output)}")
