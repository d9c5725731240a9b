"""Compiles the package with ninja, for `opforge build`, setup.py and import alike."""

from __future__ import annotations

import fcntl
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from . import probes, processes, toolchain
from .manifest import Manifest
from .package import Package
from .stamp import Stamp, checksum, is_whole_elf
from .toolchain import BuildError, MissingTool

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

    @property
    def stamp(self) -> Stamp:
        return Stamp.read(self.folder / _STAMP)

    @property
    def work(self) -> Path:
        return self.folder / "work"

    @property
    def is_finished(self) -> bool:
        """Whether no build goes on here, as in a wheel or a read-only image."""
        return not os.access(self.work, os.W_OK)

    def can_load(self, capability: str) -> bool:
        """Whether they are whole and the sources' own, whatever compiled them."""
        stamp = self.stamp
        return stamp.sources == self.package.fingerprint and all(
            map(stamp.vouches_for, (self.glue, self.kernels(capability)))
        )

    def serve(self, capability: str) -> bool:
        """Whether they can be loaded, and have all that a build here would."""
        return self._suit_the_toolchain() and self.can_load(capability)

    def _suit_the_toolchain(self) -> bool:
        stamp, is_finished = self.stamp, self.is_finished
        if not is_finished and stamp.host != toolchain.host_identity():
            return False
        if not toolchain.can_build_cuda():
            return True
        if not stamp.cuda:
            return stamp.device == toolchain.fault_identity()
        return toolchain.architectures() in ("", stamp.architectures) and (
            is_finished or stamp.device == toolchain.device_identity()
        )

    def why_no_cuda(self) -> str:
        """For the error of a CUDA call, if they have no CUDA kernels."""
        if fault := self.stamp.fault:
            return (
                f"{fault}. A change of nvcc, its settings or the driver makes the next "
                f"import try again, as does deleting {self.folder}"
            )
        if toolchain.can_build_cuda():
            return "compiling it here needs g++ 12 or newer, ninja and a writable cache"
        return f"{toolchain.why_no_cuda()}, and import the library again"

    @contextmanager
    def locked(self) -> Iterator[int]:
        """The system releases the lock if its holder is killed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield lock.fileno()
            finally:
                # Closing would not do if another thread has forked in the meantime.
                fcntl.flock(lock, fcntl.LOCK_UN)

    def build(
        self,
        capabilities: Sequence[str],
        lock: int,
        needs_cuda: bool = False,
        keeps_glue: bool = False,
    ) -> None:
        """Brings them up to date. CUDA is left out if it is at fault and not needed.

        With `keeps_glue`, a glue that serves stays as it is, CUDA kernels and all.
        """
        if needs_cuda and not toolchain.can_build_cuda():
            raise MissingTool(toolchain.why_no_cuda())
        toolchain.ninja()
        self.work.mkdir(exist_ok=True)
        probes.check_host(self.work)
        old, binaries = self.stamp, [*map(self.kernels, capabilities)]
        new = Stamp(self.package.fingerprint, toolchain.host_identity())
        if is_same := (old.sources, old.host) == (new.sources, new.host):
            new = replace(new, checksums=old.checksums)
        keeps_glue = keeps_glue and is_same and self._suit_the_toolchain()
        if keeps_glue and old.vouches_for(self.glue):
            new = old
        else:
            new = self._with_cuda(new, needs_cuda)
            binaries.append(self.glue)
        cuda = new.cuda and self.glue in binaries
        self._compile(Manifest(self.package, capabilities, cuda), binaries, lock)

        # The stamp never lies: it goes before its binaries do, and comes after them.
        if replace(new, checksums=old.checksums) != old:
            (self.folder / _STAMP).unlink(missing_ok=True)
        checksums = dict(new.checksums)
        for binary in binaries:
            self._publish(binary, (self.work / binary.name).read_bytes())
            checksums[binary.name] = checksum(binary)
        self._publish(self.folder / _STAMP, replace(new, checksums=checksums).encoded())

    def _with_cuda(self, stamp: Stamp, is_needed: bool) -> Stamp:
        if not toolchain.can_build_cuda():
            return stamp
        if fault := probes.cuda_fault(self.work):
            if is_needed:
                raise MissingTool(fault)
            _say(f"{self.package.name}: building without CUDA kernels, as {fault}\n")
            return replace(stamp, device=toolchain.fault_identity(), fault=fault)
        device, architectures = toolchain.device_identity(), toolchain.architectures()
        return replace(stamp, device=device, architectures=architectures, cuda=True)

    def _compile(self, manifest: Manifest, binaries: list[Path], lock: int) -> None:
        # ninja goes by times, which a checkout or a copy can set to anything. So it
        # compiles copies, whose times change exactly when their contents do.
        for name, content in (self.package.sources | manifest.units()).items():
            self._publish(self.work / "src" / name, content)
        self._publish(self.work / "build.ninja", os.fsencode(manifest.text()))
        name = self.package.name
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        command = [toolchain.ninja(), "-j", jobs, *(path.name for path in binaries)]
        prefix = f"{name}: compiled "
        env = toolchain.environment() | {"NINJA_STATUS": f"{prefix}[%f/%t] "}

        def is_progress(line: str) -> bool:
            return line.startswith(prefix) and _say(line)

        _say(f"{name}: compiling in {self.folder}\n")
        with self._checking_outputs():
            status, output = processes.run(command, self.work, env, is_progress, lock)
        if status:
            raise BuildError(f"compiling {name} failed:\n{output}")

    @contextmanager
    def _checking_outputs(self) -> Iterator[None]:
        """Removes what has been damaged since ninja made it, which it would trust."""

        def outputs() -> dict[str, Path]:
            return {
                str(path.relative_to(self.work)): path
                for path in self.work.rglob("*")
                if path.suffix in (".o", ".gch", ".so")
            }

        known = Stamp.read(self.work / _STAMP).checksums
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
            self._publish(self.work / _STAMP, Stamp(checksums=made).encoded())

    def _publish(self, path: Path, content: bytes) -> None:
        """Leaves an identical file alone, and replaces any other: it may be mapped."""
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.work / "publishing"
            draft.write_bytes(content)
            draft.replace(path)


def _say(text: str) -> bool:
    print(text, end="", file=sys.stderr, flush=True)
    return True
