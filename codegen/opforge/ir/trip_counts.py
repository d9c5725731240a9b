"""Counts the iterations of a range without overflow, whatever its bounds are."""

from __future__ import annotations

from opforge import ir
from opforge.ir.builtins import Domain, in_runtime
from opforge.spec.dtypes import DType


def _trip_count(start: int, stop: int, step: int) -> int:
    count = -((start - stop) // step) if step else 0
    if count in DType.i64.range:
        return count
    return DType.i64.range[-1] if count > 0 else 0


TRIP_COUNT = in_runtime("trip_count", 3, Domain.INTEGERS, _trip_count)
"""`(stop - start) / step`, rounded up. It is zero or negative for an empty range.

A count above i64 becomes the highest i64, and one below it becomes zero.
"""


def trip_count(start: ir.Expr, stop: ir.Expr, step: ir.Expr = ir.ONE) -> ir.Expr:
    is_plain = ir.is_number(start, 0) and ir.is_number(step, 1)
    return stop if is_plain else ir.call(TRIP_COUNT, start, stop, step)


def unguarded(start: ir.Expr, stop: ir.Expr, step: ir.Expr) -> ir.Expr:
    """The same count in plain arithmetic, for bounds that are known to be small."""
    if ir.is_number(step, 1):
        return stop - start
    return start - stop if ir.is_number(step, -1) else -((start - stop) // step)


def next_index(index: ir.Expr, stop: ir.Expr, step: ir.Expr) -> ir.Expr:
    """The next iteration's index, or `stop` where adding the step would overflow."""
    added = index + step
    match stop, step:
        case _, ir.Const(1 | -1):
            return added
        case ir.Const(int(end)), ir.Const(int(by)) if end + by in DType.i64.range:
            return added
    return ir.select(ir.select(step > 0, added < index, added > index), stop, added)
