"""A generated package's C++ and CUDA sources."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_SOURCE_SUFFIXES = (".h", ".hpp", ".cuh", ".cpp", ".cu")


@dataclass(frozen=True)
class Package:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def glue_name(self) -> str:
        return f"lib{self.name}.so"

    def kernels_name(self, capability: str) -> str:
        return f"lib{self.name}_{capability.lower()}.so"

    @cached_property
    def sources(self) -> dict[str, bytes]:
        """By the paths that they include each other with."""
        return {
            f"{prefix}{path.relative_to(root)}": path.read_bytes()
            for prefix, root in (
                ("", self.folder / "csrc"),
                ("runtime/", self.folder / "_runtime"),
            )
            for path in sorted(root.rglob("*"))
            if path.suffix in _SOURCE_SUFFIXES
        }

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the sources, and with the flags that compile them."""
        digest = hashlib.sha256(Path(__file__).with_name("toolchain.py").read_bytes())
        for name, content in self.sources.items():
            digest.update(b"%s\0%s\0" % (name.encode(), content))
        return digest.hexdigest()

    def named(self, prefix: str, suffix: str) -> list[str]:
        return [s for s in self.sources if s.startswith(prefix) and s.endswith(suffix)]
