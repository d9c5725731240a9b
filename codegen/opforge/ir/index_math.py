"""The index arithmetic that passes add to a body."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from opforge import ir
from opforge.ir import builtins, trip_counts


def product(factors: Iterable[ir.Expr]) -> ir.Expr:
    first: ir.Expr = ir.ONE
    return math.prod(factors, start=first)


def largest(counts: Iterable[ir.Expr]) -> ir.Expr:
    """Their maximum, in which a repeated one stands once. With none, it is 1."""
    distinct = {ir.structural_key(count): count for count in counts}
    return functools.reduce(ir.maximum, distinct.values()) if distinct else ir.ONE


def ceil_divide(count: ir.Expr, by: ir.Expr) -> ir.Expr:
    return count if ir.is_number(by, 1) else (count - 1) // by + 1


def in_range(value: ir.Expr, start: ir.Expr, stop: ir.Expr) -> ir.Expr:
    return (value >= start) & (value < stop)


def trip_count(loop: ir.Range | ir.For) -> ir.Expr:
    return ir.maximum(trip_counts.trip_count(loop.start, loop.stop), 0)


def has_iterations(loops: Iterable[ir.Range]) -> ir.Expr:
    return ir.every(loop.start < loop.stop for loop in loops)


def axes_over(shape: Sequence[ir.Expr]) -> list[ir.Range]:
    """A new index for each size, named after it: `n` for `N`."""
    names = (getattr(size, "name", "") for size in shape)
    indices = (ir.index(n.lower() if n.isupper() else "element") for n in names)
    return [ir.Range(i, ir.ZERO, size) for i, size in zip(indices, shape, strict=True)]


def linearize(indices: Iterable[ir.Expr], sizes: Iterable[ir.Expr]) -> ir.Expr:
    """An element's position in row-major order."""
    position: ir.Expr = ir.ZERO
    for index, size in zip(indices, sizes, strict=True):
        position = position * size + index
    return position


def delinearize(
    position: ir.Expr,
    loops: Sequence[ir.Range],
    divide: builtins.Builtin = builtins.FLOOR_DIVIDE,
    modulo: builtins.Builtin = builtins.MODULO,
) -> dict[ir.Var, ir.Expr]:
    """The indices of a nest of loops, in the iteration at this position."""
    found = {}
    for loop in reversed(loops[1:]):
        size = loop.stop - loop.start
        found[loop.index] = loop.start + ir.call(modulo, position, size)
        position = ir.call(divide, position, size)
    return found | {loop.index: loop.start + position for loop in loops[:1]}
