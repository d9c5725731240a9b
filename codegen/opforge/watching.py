"""Waits for a project's files to be saved.

It polls, as they are few. That also works on network and container mounts, which send
no events, and whether an editor writes a file in place or renames another over it.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from opforge.properties.determinism import DEVICES
from opforge.spec import document
from opforge.spec.diagnostics import Diagnostic, Report

_PAUSE = 0.1

_Stamp: TypeAlias = tuple[int, ...] | None


def saves(folder: Path) -> Iterator[None]:
    """Yields at once, and then after each save, also one made while the caller ran."""
    while True:
        stamps = {folder / "derivatives.yaml": _stamp(folder / "derivatives.yaml")}
        _add_yaml(folder / "ops.yaml", folder, stamps)
        time.sleep(_PAUSE)  # A save may take several steps.
        if _are_current(stamps):
            yield
        while _are_current(stamps):
            time.sleep(_PAUSE)


def _add_yaml(path: Path, folder: Path, stamps: dict[Path, _Stamp]) -> None:
    """Adds it and all that it names, even what is missing. A build reports errors."""
    stamp = _stamp(path)
    is_read = stamp in stamps.values()  # Files may include each other.
    stamps[path] = stamp
    if not stamp or is_read:
        return
    with suppress(Diagnostic):
        root = document.read(path, path.name, Report())
        for name in _texts(root, "include"):
            _add_yaml(path.parent / name, folder, stamps)
        for device in DEVICES:
            for name in _texts(root, "ops", "handwritten", device, "sources"):
                stamps[folder / name] = _stamp(folder / name)


def _texts(node: document.Node, *keys: str) -> Iterator[str]:
    """Those under a path of keys, through any lists on the way."""
    for item in node.one_or_more():
        with suppress(Diagnostic):
            if not keys:
                yield item.text().value
            elif field := item.fields().get(keys[0]):
                yield from _texts(field, *keys[1:])


def _are_current(stamps: dict[Path, _Stamp]) -> bool:
    return all(_stamp(path) == stamp for path, stamp in stamps.items())


def _stamp(path: Path) -> _Stamp:
    with suppress(OSError, ValueError):
        found = path.stat()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return None
