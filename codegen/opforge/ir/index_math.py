"""Shorthands for the index arithmetic that passes add to a body."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from opforge import ir
from opforge.ir import builder as build
from opforge.ir import builtins, trip_counts
from opforge.spec.dtypes import DType


def integer(value: int) -> ir.Const:
    return build.constant(value, DType.i64)


ZERO, ONE = integer(0), integer(1)


def is_number(value: ir.Expr, wanted: int) -> bool:
    return isinstance(value, ir.Const) and value.value == wanted


def add(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if is_number(a, 0) or is_number(b, 0):
        return b if is_number(a, 0) else a
    return build.call(builtins.ADD, a, b)


def subtract(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return a if is_number(b, 0) else build.call(builtins.SUBTRACT, a, b)


def multiply(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if is_number(a, 0) or is_number(b, 1):
        return a
    return (
        b if is_number(a, 1) or is_number(b, 0) else build.call(builtins.MULTIPLY, a, b)
    )


def product(factors: Iterable[ir.Expr]) -> ir.Expr:
    every_factor: list[ir.Expr] = [ONE, *factors]
    return reduce(multiply, every_factor)


def number(digits: Iterable[ir.Expr], sizes: Iterable[ir.Expr]) -> ir.Expr:
    """An element's place in row-major order."""
    found: ir.Expr = ZERO
    for digit, size in zip(digits, sizes, strict=True):
        found = add(multiply(found, size), digit)
    return found


def halved(value: ir.Expr, times: int) -> ir.Expr:
    return build.call(builtins.SHIFT_RIGHT, value, integer(times))


def smaller(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return build.call(builtins.MIN, a, b)


def larger(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return build.call(builtins.MAX, a, b)


def less(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return build.call(builtins.LESS, a, b)


def equal(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return build.call(builtins.EQUAL, a, b)


def in_range(value: ir.Expr, start: ir.Expr, stop: ir.Expr) -> ir.Expr:
    reaches = build.call(builtins.GREATER_EQUAL, value, start)
    return build.conjunction(reaches, less(value, stop))


def trip_count(start: ir.Expr, stop: ir.Expr) -> ir.Expr:
    return larger(trip_counts.trip_count(start, stop), ZERO)


def every(conditions: Iterable[ir.Expr]) -> ir.Expr:
    found: ir.Expr = ir.TRUE
    for condition in conditions:
        found = build.conjunction(found, condition)
    return found


def when(condition: ir.Expr, *statements: ir.Statement) -> list[ir.Statement]:
    if build.known(condition):
        return list(statements)
    return [ir.If(condition, ir.Block(statements), ir.Block(), ())]


def scratch(
    name: str, dtype: DType, shape: Iterable[ir.Expr], limit: ir.Expr | None = None
) -> ir.Declare:
    sizes = tuple(shape)
    groups = (None,) * len(sizes)
    buffer = ir.Buffer(name, ir.Role.SCRATCH, dtype, dtype, sizes, groups, limit=limit)
    return declared(buffer)


def declared(buffer: ir.Buffer) -> ir.Declare:
    return ir.Declare(buffer, (*buffer.shape, *filter(None, [buffer.limit])))
