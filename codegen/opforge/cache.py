"""Keeps what each op has generated, so that only the ops that change are made again.

An entry is named by a digest of its inputs and of the generator itself, and starts with
a checksum of that name and its content. So one that is damaged, half written or
misplaced is merely absent, and nothing needs a lock.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import jinja2

from opforge.emit.rendering import TEMPLATES

# Beside those of the latest run. A kernel's entry takes some 25 kB.
_SPARE_ENTRIES = 2_000

_T = TypeVar("_T")


class Cache:
    """It holds JSON's values, tuples, and opforge's records."""

    def __init__(self) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        root = os.environ.get("OPFORGE_CACHE") or Path(home, "opforge")
        self._folder = Path(root, "generated")
        self._used: set[Path] = set()

    def get(self, inputs: object, make: Callable[[], _T]) -> _T:
        """What `make` gives, which must follow from `inputs` alone."""
        key = _digest(json.dumps([_generator(), inputs]).encode())
        self._used.add(path := self._folder / key.hex())
        with suppress(OSError, ValueError):
            stored = path.read_bytes()
            checksum, content = stored[: len(key)], stored[len(key) :]
            if checksum == _digest(key + content):
                text = zlib.decompress(content)
                return cast(_T, json.loads(text, object_hook=_decode))
        value = make()
        content = zlib.compress(json.dumps(_encode(value)).encode())
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_digest(key + content) + content)
        return value

    def prune(self) -> None:
        """Removes the entries that have gone unused for longest."""
        with suppress(OSError):
            for path in self._used:
                os.utime(path)
        with suppress(OSError):
            spare = set(self._folder.glob("[0-9a-f]" * 64)) - self._used
            for path in sorted(spare, key=os.path.getmtime)[:-_SPARE_ENTRIES]:
                path.unlink()


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


@cache
def _generator() -> list[str]:
    sources = Path(__file__).parent
    paths = [*sources.rglob("*.py"), *sources.rglob("*.txt")]
    paths += TEMPLATES.rglob("*.jinja")
    digests = b"".join(_digest(path.read_bytes()) for path in sorted(paths))
    return [sys.version, jinja2.__version__, _digest(digests).hex()]


def _field_names(kind: type) -> list[str]:
    """Empty unless it is one of opforge's own records or enums."""
    if not kind.__module__.startswith("opforge."):
        return []
    if is_dataclass(kind):
        return [each.name for each in fields(kind)]
    return ["name"] if issubclass(kind, Enum) else list(getattr(kind, "_fields", ()))


def _encode(value: object) -> object:
    if names := _field_names(kind := type(value)):
        own = {name: _encode(getattr(value, name)) for name in names}
        return {"$class": [kind.__module__, kind.__name__], **own}
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return {"$tuple": list(map(_encode, value))}
    return list(map(_encode, value)) if isinstance(value, list) else value


def _decode(record: dict[str, Any]) -> object:
    """It imports nothing, and calls nothing but the constructors of records."""
    if "$tuple" in record:
        return tuple(record["$tuple"])
    if "$class" not in record:
        return record
    module, name = record.pop("$class")
    kind = getattr(sys.modules.get(module), name, None)
    if not isinstance(kind, type) or not _field_names(kind):
        raise ValueError(f"{module}.{name} is none of opforge's records")
    return kind[record["name"]] if issubclass(kind, Enum) else kind(**record)
