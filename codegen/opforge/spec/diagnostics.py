"""Users' errors: where they are, how they read, and how a run collects them."""

from __future__ import annotations

import difflib
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from opforge.spec.torch_files import torch_names

# A message shows at most this much of its line on either side of the column.
_CONTEXT = 200
# Among more known words than this, a suggestion comes from the likeliest.
_COMPARED = 200
_CONTROL = re.compile(r"[\0-\x08\n-\x1f\x7f-\x9f\u2028\u2029]")


@dataclass(frozen=True, eq=False)
class Source:
    """A decoded file, under the name that messages give it."""

    name: str
    text: str

    @cached_property
    def line_starts(self) -> list[int]:
        first = int(self.text.startswith("\ufeff"))
        return [first, *(end.end() for end in re.finditer(r"\r\n?|\n", self.text))]


@dataclass(frozen=True)
class Span:
    """The characters `start` to `end` of a file."""

    source: Source
    start: int
    end: int

    def locate(self) -> tuple[int, int, str]:
        """The line and column, counted from 1, and the text of that line."""
        starts = self.source.line_starts
        at = max(self.start, starts[0])
        line = bisect_right(starts, at)
        end = starts[line] if line < len(starts) else None
        text = self.source.text[starts[line - 1] : end].rstrip("\r\n")
        return line, at - starts[line - 1] + 1, text


class Diagnostic(Exception):
    """Something wrong in a user's file. Any other exception is a bug in opforge."""

    def __init__(self, span: Span, message: str) -> None:
        super().__init__(message)
        self.span = span
        self.message = message

    def __str__(self) -> str:
        line, column, text = self.span.locate()
        before = text[: column - 1][-_CONTEXT:]
        rest = text[column - 1 : column - 1 + _CONTEXT]
        margin = "".join(c if c == "\t" else " " * _display_width(c) for c in before)
        width = sum(map(_display_width, rest[: self.span.end - self.span.start]))
        shown = _CONTROL.sub("\ufffd", before + rest)
        said = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in self.message)
        heading = f"{self.span.source.name}:{line}:{column}: error: {said}"
        return f"{heading}\n{shown}\n{margin}{'^' * max(1, width)}"


def _display_width(character: str) -> int:
    """How wide a terminal draws it."""
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


class AlreadyReported(Exception):
    """Abandons work that rests on an earlier error, so as not to report it twice."""


class UserError(Exception):
    """Ends a run, with a text that is ready to print."""


class Report:
    """The errors found so far. A place is reported once, whatever the dtype."""

    def __init__(self) -> None:
        self._mistakes: dict[tuple[Span, str], Diagnostic] = {}

    def __iter__(self) -> Iterator[Diagnostic]:
        return iter(self._mistakes.values())

    def add(self, span: Span, message: str, topic: str = "") -> None:
        """Records an error. `topic` keeps apart different errors at one place."""
        self._mistakes.setdefault((span, topic), Diagnostic(span, message))

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Records an error that the block raises, and carries on after the block."""
        try:
            yield
        except Diagnostic as diagnostic:
            self.add(diagnostic.span, diagnostic.message)
        except AlreadyReported:
            pass

    def raise_if_any(self) -> None:
        files = list(dict.fromkeys(diagnostic.span.source for diagnostic in self))
        ordered = sorted(self, key=lambda m: (files.index(m.span.source), m.span.start))
        if ordered:
            raise UserError("\n".join(map(str, ordered)))


def suggestion(word: str, known: Iterable[str]) -> str:
    """The tail of a message about an unknown word: the nearest known one, if any.

    A name that torch has is no typo: whoever writes `sinh` does not mean `sin`.
    """
    if _is_torchs(word):
        return "; torch has this name, but it is not supported here"
    return nearest(word, known)


def choices(word: str, known: Iterable[str]) -> str:
    """Like `suggestion`, for a set that is small enough to list otherwise."""
    words = list(known)
    listed = f"; expected one of {', '.join(words)}"
    return listed if _is_torchs(word) else nearest(word, words) or listed


def nearest(word: str, known: Iterable[str]) -> str:
    """Like `suggestion`, for a call's keyword, which cannot mean a torch function."""
    return "".join(f"; did you mean '{meant}'?" for meant in closest(word, known))


def closest(word: str, known: Iterable[str]) -> list[str]:
    """The known word that it is most like, unless it is like none."""
    words = sorted(known)
    if len(words) > _COMPARED:
        # Comparing is slow, and a slip leaves the start or the end of a word whole.
        ends = _around(word[::-1], sorted(each[::-1] for each in words))
        words = [*_around(word, words), *(each[::-1] for each in ends)]
    return difflib.get_close_matches(word, words, n=1)


def _around(word: str, ordered: list[str]) -> list[str]:
    at = bisect_right(ordered, word)
    return ordered[max(at - _COMPARED // 8, 0) : at + _COMPARED // 8]


def _is_torchs(word: str) -> bool:
    # A single letter is more likely a variable than the method `t`.
    return len(word) > 1 and word in torch_names()


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
