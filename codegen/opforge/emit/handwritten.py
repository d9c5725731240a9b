"""What the template needs of each hand-written source that the package takes in."""

from __future__ import annotations

from dataclasses import dataclass, field

from opforge.spec.declarations import Handwritten


@dataclass(frozen=True)
class Source:
    text: str
    bindings: list[tuple[str, str]] = field(default_factory=list)
    """The runtime's symbol for each kernel that it defines, and the author's."""


class Sources:
    """Ops may share a file."""

    def __init__(self) -> None:
        self.by_path: dict[str, Source] = {}

    def add(self, kernel: Handwritten, symbol: str) -> None:
        own = [
            self.by_path.setdefault(
                f"csrc/handwritten/{kernel.device}/{name}", Source(text)
            )
            for name, text in kernel.sources.items()
        ]
        own[0].bindings.append((symbol, kernel.function))
