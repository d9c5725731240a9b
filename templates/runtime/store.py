"""The user's cache: objects that any library can reuse, and a bound on its size.

An object's file is named for all that it was compiled from, and for its checksum. It
appears whole or not at all and never changes, so no lock is needed. Nothing here may
fail a build: without the cache, a library compiles all that it needs by itself.
"""

from __future__ import annotations

import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

from .stamp import checksum

LIMIT = 4 << 30
"""The bytes beyond which what has gone unused for longest is removed."""

# What has been used within so many seconds stays, since a build may be reading it.
_GRACE = 3600

# OPFORGE_CACHE may name a folder that holds other things too.
_DIGEST = "[0-9a-f]" * 12
_ENTRIES = (f"objects/{_DIGEST}*-*", f"*-{_DIGEST}-{_DIGEST}*/torch-*")


def root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("OPFORGE_CACHE") or Path(home, "opforge")).absolute()


def find(key: str) -> Path | None:
    """The object with this key, if it is there and undamaged."""
    with suppress(OSError):
        for path in sorted((root() / "objects").glob(f"{key}-*")):
            if path.name != _name(key, path):
                path.unlink()
                continue
            with suppress(OSError):
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
            return path
    return None


def keep(key: str, path: Path) -> None:
    """Moves an object into the cache, or leaves it where it is if that cannot be."""
    folder = root() / "objects"
    draft = folder / f"{uuid.uuid4().hex}-draft"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        name = _name(key, path)
        shutil.move(path, draft)
        draft.replace(folder / name)
    with suppress(OSError):
        draft.unlink()


def trim() -> None:
    """Removes objects and libraries' folders, until the cache is within its limit."""
    entries = []
    for pattern in _ENTRIES:
        with suppress(OSError):
            entries += [(*_usage(path), path) for path in root().glob(pattern)]
    excess = sum(size for _, size, _ in entries) - LIMIT
    for last_use, size, path in sorted(entries):
        if excess <= 0 or last_use > time.time() - _GRACE:
            break
        excess -= size
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
                path.parent.rmdir()
            else:
                path.unlink()


def _name(key: str, path: Path) -> str:
    return f"{key}-{checksum(path).replace(':', '-')}"


def _usage(entry: Path) -> tuple[float, int]:
    """When it was last used, and its size. Each import reads a library's stamp."""
    files = [Path(top, name) for top, _, names in os.walk(entry) for name in names]
    last_use, size = entry.lstat().st_mtime, 0
    for path in files if entry.is_dir() else [entry]:
        with suppress(FileNotFoundError):
            status = path.lstat()
            last_use = max(last_use, status.st_atime, status.st_mtime)
            size += status.st_size
    return last_use, size
