"""Compares generated text with the `generated/` folder, and brings that up to date."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opforge.emit import schemas
from opforge.emit.rendering import BANNER

_NEVER_GENERATED = ("_build", "__pycache__")


@dataclass(frozen=True)
class Changes:
    root: Path
    writes: dict[Path, bytes]
    removals: list[Path]

    def describe(self) -> Iterator[tuple[Path, str]]:
        for path in self.writes:
            yield path, "out of date" if path.exists() else "missing"
        for path in self.removals:
            yield path, "no longer generated"

    def apply(self) -> None:
        """Nothing is replaced until everything has been written."""
        drafts = {
            path: path.with_name(f".{path.name}.{os.getpid()}") for path in self.writes
        }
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
            path.unlink()
            for folder in path.relative_to(self.root).parents[:-1]:
                if not any((self.root / folder).iterdir()):
                    (self.root / folder).rmdir()


def compare(root: Path, package: str, files: dict[str, str]) -> Changes:
    """What must change for `root` to hold one generated package, and the schemas."""
    wanted = {root / package / name: text.encode() for name, text in files.items()}
    wanted |= {root / name: text.encode() for name, text in schemas.render().items()}
    writes = {
        path: content
        for path, content in wanted.items()
        if not path.is_file() or path.read_bytes() != content
    }
    return Changes(
        root, writes, [path for path in _generated(root) if path not in wanted]
    )


def _generated(root: Path) -> Iterator[Path]:
    """The files that open with the banner. Any other is the user's."""
    openings = tuple(f"{comment} {BANNER} ".encode() for comment in ("#", "//", "<!--"))
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders).difference(_NEVER_GENERATED))
        for path in filter(
            Path.is_file, (Path(folder, name) for name in sorted(names))
        ):
            with path.open("rb") as file:
                if file.read(64).startswith(openings):
                    yield path
