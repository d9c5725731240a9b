"""How large and how deep code may be. Past these, a compiler would take hours."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Diagnostic

MAX_STEPS = 50_000
"""Of a body or a formula, once inlining and unrolling have multiplied it."""
MAX_ACCESSES = 5_000
"""The loads and stores of a kernel, counted in the same way."""
UNROLLING_BUDGET = 12
"""The most copies of a load or a store that unrolling makes, where it has a choice."""
MAX_NESTING = 500
"""Of statements and expressions, as they are written."""
MAX_CALL_DEPTH = 200
MAX_LITERAL_BITS = 14_000
"""Python prints no integer that is much longer."""
MAX_AXES = 12
"""Of a tensor or a grid. A CUDA kernel's parameters hold each, in a fixed space."""

# The passes recurse through the IR, at up to a dozen frames for each level of it.
_FRAMES = 8_000

_ADVICE = "use a loop over range() whose index subscripts only tensors, or split the op"


class TooLarge(Exception):
    """Code has passed a limit. The message says which."""


def check_steps(steps: int) -> None:
    if steps > MAX_STEPS:
        raise TooLarge(f"the limit is {MAX_STEPS:,} operations; {_ADVICE}")


def check_accesses(accesses: int) -> None:
    if accesses > MAX_ACCESSES:
        raise TooLarge(f"the limit is {MAX_ACCESSES:,} loads and stores; {_ADVICE}")


def check_call_depth(depth: int) -> None:
    if depth > MAX_CALL_DEPTH:
        raise TooLarge(f"the limit is {MAX_CALL_DEPTH} calls inside one another")


@contextmanager
def enforced(op: Op) -> Iterator[None]:
    """Gives the work on an op room to recurse, and blames the op for any excess."""
    frames = sys.getrecursionlimit()
    sys.setrecursionlimit(max(frames, _FRAMES))
    subject = f"'{op.name}' is too large once inlined and unrolled"
    try:
        yield
    except TooLarge as excess:
        raise Diagnostic(op.schema.span, f"{subject}; {excess}") from None
    except RecursionError:
        message = f"{subject}; it nests far more than {MAX_NESTING} levels deep"
        raise Diagnostic(op.schema.span, message) from None
    finally:
        sys.setrecursionlimit(frames)
