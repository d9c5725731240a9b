"""YAML scalars that know where each of their characters stands in the file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from opforge.spec.diagnostics import Source, Span

# Anchors, tags and comments, and then a block's header or an opening quote.
_OPENING = re.compile(r"([&!]\S*(\s+(#[^\r\n]*)?)+)*([|>][^\r\n]*|['\"])?")
# How a character of the value is written between each kind of quotes.
_QUOTED: dict[str | None, str] = {
    '"': r"(?s)\\(?P<escape>u[dD][89abAB]..\\u.{4}|x..|u.{4}|U.{8}|.)|\S",
    "'": r"''|\S",
}


@dataclass(frozen=True)
class Text:
    """A scalar's value, its span with any quotes or block header, and its style."""

    value: str
    span: Span
    style: str | None = None

    @staticmethod
    def standalone(name: str, value: str) -> Text:
        """Code of opforge's own, which stands in no YAML file."""
        return Text(value, Span(Source(name, value), 0, len(value)))

    def piece(self, start: int, end: int) -> Text:
        return Text(self.value[start:end], self.part(start, end))

    def part(self, start: int, end: int) -> Span:
        """Where `value[start:end]` stands in the file."""
        positions = self._positions
        if not positions:
            return self.span
        last = len(positions) - 1
        first, final = min(start, last), min(max(start, end - 1), last)
        return Span(self.span.source, positions[first], positions[final] + 1)

    @cached_property
    def _positions(self) -> list[int]:
        # Every style of scalar changes only white space and escapes, so the visible
        # characters of the value and of the file pair off in order.
        visible = self._visible_in_file()
        positions: list[int] = []
        at = self.span.start - 1
        for character in self.value.rstrip():
            at = at + 1 if character.isspace() else next(visible, at)
            positions.append(min(at, self.span.end))
        return positions

    def _visible_in_file(self) -> Iterator[int]:
        text = self.span.source.text
        opening = _OPENING.match(text, self.span.start)
        assert opening is not None
        character = re.compile(_QUOTED.get(self.style, r"\S"))
        for found in character.finditer(text, opening.end(), self.span.end):
            if not (found.lastgroup and _is_blank(found["escape"])):
                yield found.start()


def _is_blank(escape: str) -> bool:
    if escape[0] in "xuU":
        return chr(int(escape[1:].partition("\\")[0], 16)).isspace()
    return escape in " nrtvf_NLP\t\r\n"
