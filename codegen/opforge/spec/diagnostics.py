"""Users' mistakes: where they are, how they read, and how a run collects them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Source:
    """A decoded file, under the name that messages give it."""

    name: str
    text: str


@dataclass(frozen=True)
class Span:
    """The characters `start` to `end` of a file."""

    source: Source
    start: int
    end: int

    def locate(self) -> tuple[int, int, str]:
        """The line and column, counted from 1, and the text of that line."""
        before = re.split(r"\r\n|\r|\n", self.source.text[: self.start])
        head = before[-1].lstrip("\ufeff")
        tail = re.split(r"\r|\n", self.source.text[self.start :], maxsplit=1)[0]
        return len(before), len(head) + 1, head + tail


class Mistake(Exception):
    """Something wrong in a user's file. Any other exception is a bug in opforge."""

    def __init__(self, span: Span, message: str) -> None:
        super().__init__(message)
        self.span = span
        self.message = message

    def __str__(self) -> str:
        line, column, text = self.span.locate()
        width = max(1, min(self.span.end - self.span.start, len(text) - column + 1))
        margin = re.sub(r"[^\t]", " ", text[: column - 1])
        return (
            f"{self.span.source.name}:{line}:{column}: error: {self.message}\n"
            f"{text}\n{margin}{'^' * width}"
        )


class AlreadyReported(Exception):
    """Abandons work that rests on an earlier mistake, so as not to report it twice."""


class UserError(Exception):
    """Ends a run, with a text that is ready to print."""


class Report:
    """The mistakes found so far. A place is reported once, whatever the dtype."""

    def __init__(self) -> None:
        self._mistakes: dict[tuple[Span, str], Mistake] = {}

    def __iter__(self) -> Iterator[Mistake]:
        return iter(self._mistakes.values())

    def add(self, span: Span, message: str, topic: str = "") -> None:
        """Records a mistake. `topic` keeps apart different mistakes at one place."""
        self._mistakes.setdefault((span, topic), Mistake(span, message))

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Records a mistake that the block raises, and carries on after the block."""
        try:
            yield
        except Mistake as mistake:
            self.add(mistake.span, mistake.message)
        except AlreadyReported:
            pass

    def raise_if_any(self) -> None:
        files = list(dict.fromkeys(mistake.span.source for mistake in self))
        ordered = sorted(self, key=lambda m: (files.index(m.span.source), m.span.start))
        if ordered:
            raise UserError("\n".join(map(str, ordered)))


def suggestion(word: str, known: Iterable[str]) -> str:
    """The tail of a message about an unknown word: the nearest known one, if any."""
    close = difflib.get_close_matches(word, sorted(known), n=1)
    return f"; did you mean '{close[0]}'?" if close else ""


def choices(word: str, known: Iterable[str]) -> str:
    """Like `suggestion`, for a set that is small enough to list otherwise."""
    words = list(known)
    return suggestion(word, words) or f"; expected one of {', '.join(words)}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
