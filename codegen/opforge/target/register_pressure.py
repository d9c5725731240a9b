"""Finds the arithmetic that a CUDA thread should finish for one lane before the next.

A division or a maths function has branches, across which nvcc moves nothing. So if each
step ran for all lanes in turn, every lane's values would be live at once, and spill.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from opforge import ir
from opforge.ir.intrinsics import COLLAPSES, RAMP
from opforge.target.vectorize import Form

# The cost of the cheapest function that has a branch.
_SLOW = 8


@dataclass(frozen=True)
class Bunch:
    lets: tuple[ir.Let, ...]
    kept: frozenset[ir.Var]
    """What later code uses, and so stays a vector."""


def bunched(form: Form, block: ir.Block) -> Iterator[ir.Statement | Bunch]:
    """The statements of one of a form's blocks. Loads may have moved up."""
    for is_run, group in groupby(
        block.statements, lambda s: type(s) in (ir.Let, ir.Load)
    ):
        statements = list(group)
        late = _last_lets(form, statements) if is_run else ()
        values = [let.value for let in late]
        if len(late) < 2 or not any(map(_is_slow, ir.subexpressions(*values))):
            yield from statements
            continue
        inside = Counter(ir.variables(*values))
        kept = (let.var for let in late if form.uses[let.var] > inside[let.var])
        yield from (statement for statement in statements if statement not in late)
        yield Bunch(late, frozenset(kept))


def _last_lets(form: Form, run: list[ir.Statement]) -> tuple[ir.Let, ...]:
    """Those that work lane by lane, and that nothing else in a run waits for."""
    found: list[ir.Let] = []
    awaited: set[ir.Var] = set()
    for each in reversed(run):
        if (
            isinstance(each, ir.Let)
            and each.var not in awaited
            and _is_by_lane(form, each)
        ):
            found.append(each)
        else:
            awaited.update(ir.variables(*ir.expressions(each)))
    return tuple(reversed(found))


def _is_by_lane(form: Form, let: ir.Let) -> bool:
    calls = (e.builtin for e in ir.subexpressions(let.value) if isinstance(e, ir.Call))
    return form.uniformity.varies(let.var) and (COLLAPSES | {RAMP}).isdisjoint(calls)


def _is_slow(expr: ir.Expr) -> bool:
    return (
        isinstance(expr, ir.Call) and expr.type.is_float and expr.builtin.cost >= _SLOW
    )
