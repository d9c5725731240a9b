"""The ways in which a call or a check ends, other than by passing."""

from __future__ import annotations

from typing import Self

from opforge import ir
from opforge.spec.diagnostics import Diagnostic, Span


class Invalid(Exception):
    """Some arguments are not a valid call."""

    def __init__(self, reason: object, statement: ir.Statement | None = None) -> None:
        super().__init__(str(reason))
        self.statement = statement


REFUSALS = (Invalid, RuntimeError, IndexError, ValueError, TypeError)
"""What an op or an oracle raises for arguments that it does not take."""


class Failure(Exception):
    """An op has failed a check. The text is ready to print."""

    @classmethod
    def at(cls, span: Span, message: str, *details: str) -> Self:
        return cls("\n".join([str(Diagnostic(span, message)), *details]))


class Untested(Failure):
    """A check had nothing to look at, which is no pass."""


class Inapplicable(Exception):
    """An op does not promise what a check is about."""


class Gap(UserWarning):
    """Some calls of an op were not tested. Any further arguments name the dtypes."""
