"""Chooses the binaries that an import loads, and has them built if there are none.

Those beside the sources come from `opforge build` or a wheel. The cache has a folder
for each place, compiler and set of flags, so that none replaces another's binaries.
There, an import compiles only the glue, and each kernel waits for its first call.
"""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Iterator, Sequence

from . import store, toolchain
from .builder import Binaries
from .package import Package
from .toolchain import BuildError, MissingTool

_ON_DEMAND = "-on-demand"


def build(package: Package, capabilities: Sequence[str], is_wheel: bool) -> Binaries:
    """Compiles into the package itself. A wheel never lacks CUDA through a fault."""
    own, can_build_cuda = _beside_sources(package), toolchain.can_build_cuda()
    with own.locked() as lock:
        keeps_glue = own.stamp.cuda and not can_build_cuda
        own.build(capabilities, lock, is_wheel and can_build_cuda, keeps_glue)
    return own


def find(package: Package, capability: str) -> Binaries:
    own = _beside_sources(package)
    if own.serve(capability):
        return own
    cache, prefix, tag = store.root(), _prefix(package), toolchain.torch_tag()
    host = toolchain.host_identity()
    target = Binaries(package, cache / f"{prefix}{host}" / tag)
    if target.serve(capability):
        return target
    # Where `opforge build` has left its objects, only what changed is compiled.
    if not own.is_finished and own.stamp.host in ("", host):
        target = own
    elif os.environ.get("OPFORGE_ON_DEMAND") != "0":
        target = _on_demand(package)
        if target.serve(capability):
            return target

    # Other compilers' binaries give the same results, and will do if we cannot build.
    places = [own] + [
        Binaries(package, folder, folder.parent.name.endswith(_ON_DEMAND))
        for folder in sorted(cache.glob(f"{prefix}*/{glob.escape(tag)}"))
    ]
    spares = [place for place in places if place.can_load(capability)]
    spares.sort(key=lambda spare: (spare.is_on_demand, not spare.stamp.cuda))
    needs_cuda = any(spare.stamp.cuda for spare in spares)
    try:
        with target.locked() as lock:
            if not target.serve(capability):
                target.build([capability], lock, needs_cuda, keeps_glue=True)
    except (MissingTool, OSError) as error:
        if spares:
            return spares[0]
        reasons = [*_why_compiling(own, places, capability), str(error)]
        if isinstance(error, OSError):
            reasons[-1] = (
                f"{package.name} cannot be compiled in {target.folder}: {error}; "
                "OPFORGE_CACHE names the cache's folder"
            )
        raise BuildError(" ".join(reasons)) from None
    return target


def _beside_sources(package: Package) -> Binaries:
    return Binaries(package, package.folder / "_build" / toolchain.torch_tag())


def _on_demand(package: Package) -> Binaries:
    """A process may compile here long after its import, so an edit gets another."""
    device = toolchain.can_build_cuda() and toolchain.device_identity()
    version = toolchain.digest(package.fingerprint, device, toolchain.architectures())
    name = f"{_prefix(package)}{toolchain.host_identity()}-{version}{_ON_DEMAND}"
    folder = store.root() / name / toolchain.torch_tag()
    return Binaries(package, folder, is_on_demand=True)


def _prefix(package: Package) -> str:
    place = hashlib.sha256(os.fsencode(package.folder)).hexdigest()[:12]
    return f"{package.name}-{place}-"


def _why_compiling(
    own: Binaries, places: list[Binaries], capability: str
) -> Iterator[str]:
    """Tells someone who has a wheel or an image why it wants a compiler after all."""
    others = sorted(path.name for path in own.folder.parent.glob("*"))
    if others and not own.folder.exists():
        yield (
            f"{own.package.name} has binaries for {', '.join(others)}, but this is "
            f"{own.folder.name}. Install that torch, or let it compile again:"
        )
    elif broken := [place for place in places if place.kernels(capability).exists()]:
        yield (
            f"The binaries in {broken[0].folder} are damaged, or were built from "
            f"other sources. Install {own.package.name} again, or let it compile:"
        )
