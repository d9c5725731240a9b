"""Keeps a folder of binaries up to date, for `opforge build`, setup.py and import."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from . import probes, toolchain
from .manifest import Binary, Manifest, Unit
from .package import Package
from .stamp import Stamp, checksum
from .toolchain import MissingTool
from .workshop import Workshop, say

_STAMP = "stamp.json"


@dataclass(frozen=True)
class Binaries:
    """A folder of a package's binaries, which may be stale or not there at all."""

    package: Package
    folder: Path
    is_on_demand: bool = False
    """Whether a build makes only the glue, and leaves the rest to `function`."""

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
        return (
            stamp.sources == self.package.fingerprint
            and stamp.vouches_for(self.glue)
            and (self.is_on_demand or stamp.vouches_for(self.kernels(capability)))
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
        workshop = self._workshop(lock)
        old, manifest = self.stamp, Manifest(self.package, self.is_on_demand)
        new = Stamp(self.package.fingerprint, toolchain.host_identity())
        if is_same := (old.sources, old.host) == (new.sources, new.host):
            new = replace(new, checksums=old.checksums)
        keeps_glue = keeps_glue and is_same and self._suit_the_toolchain()
        if keeps_glue and old.vouches_for(self.glue):
            new, binaries = old, []
        else:
            new = self._with_cuda(new, needs_cuda)
            binaries = [manifest.glue(new.cuda)]
        for_later: list[Unit] = []
        for capability in capabilities:
            if self.is_on_demand:
                for_later += manifest.prerequisites(capability)
            else:
                name = self.kernels(capability).name
                sources = self.package.named("cpu/", ".cpp")
                binaries.append(manifest.cpu_kernels(capability, name, sources))
        workshop.make(manifest.sources, binaries, for_later)
        self._publish(workshop, binaries, new)

    def function(self, folder: str, name: str, variant: int, capability: str) -> Path:
        """The binary of a function of a folder of csrc/, compiled if need be."""
        kind = capability.lower() if folder == "cpu" else folder
        path = self.folder / f"{kind}.{name}.{variant}.so"
        if self.stamp.vouches_for(path):
            return path
        if folder == "cuda" and not toolchain.can_build_cuda():
            raise MissingTool(toolchain.why_no_cuda())
        with self.locked() as lock:
            # The cache may have been emptied since the import.
            if not self.can_load(capability):
                self.build([], lock)
            if not self.stamp.vouches_for(path):
                workshop = replace(self._workshop(lock), function=f"{name} ({kind})")
                if folder == "cuda" and (fault := probes.cuda_fault(self.work)):
                    raise MissingTool(fault)
                manifest = Manifest(self.package, is_on_demand=True)
                binary = manifest.function(path.name, folder, name, variant, capability)
                workshop.make(manifest.sources, [binary])
                self._publish(workshop, [binary], self.stamp)
        return path

    def _workshop(self, lock: int) -> Workshop:
        """Raises unless ninja and a fit C++ compiler are there."""
        toolchain.ninja()
        self.work.mkdir(exist_ok=True)
        probes.check_host(self.work)
        return Workshop(self.package.name, self.work, lock)

    def _publish(
        self, workshop: Workshop, binaries: Sequence[Binary], stamp: Stamp
    ) -> None:
        """Adds the binaries to those that `stamp` lists, and removes any others."""
        # The stamp never lies: it goes before its binaries do, and comes after them.
        if replace(self.stamp, checksums=stamp.checksums) != stamp:
            (self.folder / _STAMP).unlink(missing_ok=True)
        checksums = dict(stamp.checksums)
        for name in (binary.name for binary in binaries):
            workshop.publish(self.folder / name, (self.work / name).read_bytes())
            checksums[name] = checksum(self.folder / name)
        # Without Python, the glue reads no stamp, and would load stale kernels.
        for path in self.folder.glob("*.so"):
            if path.name not in checksums:
                path.unlink()
        stamp = replace(stamp, checksums=checksums)
        workshop.publish(self.folder / _STAMP, stamp.encoded())

    def _with_cuda(self, stamp: Stamp, is_needed: bool) -> Stamp:
        if not toolchain.can_build_cuda():
            return stamp
        if fault := probes.cuda_fault(self.work):
            if is_needed:
                raise MissingTool(fault)
            say(f"{self.package.name}: building without CUDA kernels, as {fault}\n")
            return replace(stamp, device=toolchain.fault_identity(), fault=fault)
        device, architectures = toolchain.device_identity(), toolchain.architectures()
        return replace(stamp, device=device, architectures=architectures, cuda=True)
