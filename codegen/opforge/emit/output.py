"""Compares generated text with the `generated/` folder, and brings that up to date.

Only opforge's own files are replaced or removed. Each says in its banner where in the
package it belongs, so `add.cpp` copied to `add_tuned.cpp` is the user's.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from opforge.emit import schemas
from opforge.emit.rendering import BANNER
from opforge.spec.diagnostics import UserError

_OPENING = re.compile(
    r"(?:<{7} .*\n)?"  # A merge may have left a conflict in the first line.
    rf'(?:# |// |<!-- |{{\s*"\$comment":\s*"){BANNER}(?: as (?P<name>\S+))? from '
)
# Which files these folders hold depends on the ops. The others are in every package.
_VARYING = ("csrc", "_runtime")


@dataclass(frozen=True)
class Changes:
    package: Path
    writes: dict[Path, bytes]
    removals: list[Path]

    def describe(self) -> Iterator[tuple[Path, str]]:
        for path in self.writes:
            yield path, "out of date" if path.exists() else "missing"
        for path in self.removals:
            yield path, "no longer generated"

    def apply(self) -> None:
        """Nothing is replaced until everything has been written."""
        drafts = {p: p.with_name(f".{p.name}.{os.getpid()}") for p in self.writes}
        try:
            for path, draft in drafts.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(self.writes[path])
            for path, draft in drafts.items():
                draft.replace(path)
        finally:
            for draft in filter(Path.is_file, drafts.values()):
                draft.unlink()
        for path in self.removals:
            path.unlink(missing_ok=True)
            for folder in path.relative_to(self.package).parents[:-1]:
                if not any((self.package / folder).iterdir()):
                    (self.package / folder).rmdir()


def compare(package: Path, files: dict[str, str]) -> Changes:
    """What must change for the package to hold `files`, with the schemas beside it."""
    wanted = {
        package / name: text.replace(BANNER, f"{BANNER} as {name}", 1).encode()
        for name, text in files.items()
    }
    for name, text in schemas.files():
        wanted[package.parent / name] = text.encode()
    writes = {
        path: content
        for path, content in wanted.items()
        if not path.is_file() or path.read_bytes() != content
    }
    if obstacles := dict(_obstacles(package, writes)):
        lines = [f"{path}: error: {what}" for path, what in obstacles.items()]
        advice = "nothing was written; move these away, or rename the library"
        raise UserError("\n".join([*lines, advice]))
    suffixes = {path.suffix for path in wanted if path.parent != package}
    stale = [
        path
        for path in _varying_files(package)
        if path not in wanted and path.suffix in suffixes and _is_own(package, path)
    ]
    return Changes(package, writes, stale)


def other_packages(package: Path) -> list[Path]:
    """The generated packages beside this one."""
    return [
        module.parent
        for module in sorted(package.parent.glob("*/__init__.py"))
        if module.parent != package and _is_own(module.parent, module)
    ]


def _obstacles(package: Path, paths: Iterable[Path]) -> Iterator[tuple[Path, str]]:
    """What of the user's stands in the way of writing these files."""
    for path in paths:
        for folder in path.parents:
            if folder.is_symlink() and package in folder.parents:
                yield folder, "opforge does not write through this symbolic link"
                break
            if os.path.lexists(folder) and not folder.is_dir():
                yield folder, "opforge needs a folder here"
                break
        else:
            if path.is_symlink():
                yield path, "opforge would replace this symbolic link"
            elif path.is_dir():
                yield path, "opforge needs a file in place of this folder"
            elif path.exists() and not _is_own(package, path):
                yield path, "opforge would replace this file, which it did not write"


def _varying_files(package: Path) -> Iterator[Path]:
    for top in _VARYING:
        if not (package / top).is_symlink():
            for folder, _, names in sorted(os.walk(package / top)):
                yield from (Path(folder, name) for name in sorted(names))


def _is_own(package: Path, path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        banner = _OPENING.match(file.read(4096))
    return bool(banner and (not banner["name"] or package / banner["name"] == path))
