"""Counts the iterations of a range without overflow, whatever its bounds are."""

from __future__ import annotations

from opforge import ir
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.builtins import Builtin, Domain, runtime_function
from opforge.spec.dtypes import DType

_ONE = build.constant(1, DType.i64)


def _trip_count(start: int, stop: int, step: int) -> int:
    count = -((start - stop) // step) if step else 0
    if count in DType.i64.range:
        return count
    return DType.i64.range[-1] if count > 0 else 0


TRIP_COUNT = Builtin(
    "passes", 3, Domain.INTEGERS, _trip_count, runtime_function("passes", 3)
)
"""`(stop - start) / step`, rounded up. It is zero or negative for an empty range.

A count above i64 becomes the highest i64, and one below it becomes zero.
"""


def trip_count(start: ir.Expr, stop: ir.Expr, step: ir.Expr = _ONE) -> ir.Expr:
    match start, step:
        case ir.Const(0), ir.Const(1):
            return stop
    return build.call(TRIP_COUNT, start, stop, step)


def unguarded(start: ir.Expr, stop: ir.Expr, step: ir.Expr) -> ir.Expr:
    """The same count in plain arithmetic, for bounds that are known to be small."""
    match step:
        case ir.Const(1):
            return build.call(builtins.SUBTRACT, stop, start)
        case ir.Const(-1):
            return build.call(builtins.SUBTRACT, start, stop)
    behind = build.call(builtins.SUBTRACT, start, stop)
    return build.call(builtins.NEGATE, build.call(builtins.FLOOR_DIVIDE, behind, step))


def next_index(index: ir.Expr, stop: ir.Expr, step: ir.Expr) -> ir.Expr:
    """The next iteration's index, or `stop` where adding the step would overflow."""
    added = build.call(builtins.ADD, index, step)
    match stop, step:
        case _, ir.Const(1 | -1):
            return added
        case ir.Const(int(end)), ir.Const(int(by)) if end + by in DType.i64.range:
            return added
    rising = build.call(builtins.GREATER, step, build.constant(0, DType.i64))
    fell, rose = (
        build.call(compare, added, index)
        for compare in (builtins.LESS, builtins.GREATER)
    )
    return build.select(build.select(rising, fell, rose), stop, added)
