"""Reductions, which may carry several values.

Each value has a way to combine: a sum, a product, `max`, `min` or `WINNER`. The last
depends on the values before it, so that one loop finds an extreme and where it is:

    for n in grid(0, N) reducing(max, peak = -inf; winner, at = 9223372036854775807):
        yield x[n], n

Any way is associative and commutative, so a schedule may regroup the terms at will.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from opforge import ir
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.spec.dtypes import DType

WINNER = replace(builtins.MIN, name="winner", slopes=())
"""The lowest of the indices that come with the winning values before it.

A NaN wins. After another `WINNER`, only the terms that have that index too compete.
"""


def identity(way: Builtin, dtype: DType) -> ir.Const:
    plain = builtins.MIN if way is WINNER else way
    return ir.constant(builtins.identity(plain, dtype), dtype)


def reduction(
    loop: ir.Range, terms: ir.Block, totals: Sequence[ir.Var], *ways: Builtin
) -> ir.For:
    initial = tuple(identity(w, var.type) for w, var in zip(ways, totals, strict=True))
    order, carried = ir.Order.ANY, tuple(totals)
    return ir.For(
        loop.index, loop.start, loop.stop, terms, order, carried, initial, ways
    )


def combine_parts(
    builder: ir.Builder,
    loop: ir.For,
    parts: Sequence[Sequence[ir.Expr]],
    fold: Callable[..., ir.Expr],
) -> list[ir.Expr]:
    """A reduction's values, given those of some parts of it."""
    names = [var.name for var in loop.carried]
    return combine_values(builder, loop.combine, names, parts, fold)


def combine_values(
    builder: ir.Builder,
    ways: Sequence[Builtin],
    names: Sequence[str],
    parts: Sequence[Sequence[ir.Expr]],
    fold: Callable[..., ir.Expr],
) -> list[ir.Expr]:
    """`fold` takes a plain way and one value from each part, and combines those."""
    totals: list[ir.Expr] = []
    wins: list[ir.Expr] = []
    for at, (way, name) in enumerate(zip(ways, names, strict=True)):
        values = [part[at] for part in parts]
        if way is WINNER:
            lost, way = identity(way, values[0].type), builtins.MIN
            values = list(map(ir.select, wins, values, [lost] * len(parts)))
        else:
            wins = [ir.TRUE] * len(parts)
        totals.append(fold(way, *values))
        if WINNER in ways[at + 1 : at + 2]:
            totals[at] = builder.bind(totals[at], f"best_{name}")
            pairs = zip(wins, parts, strict=True)
            wins = [w & attains(part[at], totals[at]) for w, part in pairs]
    return totals


def attains(value: ir.Expr, extreme: ir.Expr) -> ir.Expr:
    """Whether one of the values that an extreme was taken over is that extreme."""
    is_nan = ir.call(builtins.IS_NAN, value) if value.type.is_float else ir.FALSE
    return ir.equal(value, extreme) | is_nan


def as_recurrence(loop: ir.For) -> ir.For:
    """The same loop, in which each iteration yields the totals so far, not terms."""
    if not loop.combine:
        return loop

    def step(way: Builtin, total: ir.Expr, term: ir.Expr) -> ir.Expr:
        return ir.Call(builtins.reduction_step(way, total.type), (total, term))

    builder = ir.Builder()
    totals = combine_parts(builder, loop, (loop.carried, loop.body.yields), step)
    body = ir.Block.of(*loop.body.statements, *builder.statements, yields=totals)
    return replace(loop, body=body, combine=())
