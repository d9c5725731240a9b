"""Reductions, which may carry several values.

Each value has a way to combine: a sum, a product, `max`, `min` or one of `FOLLOWERS`.
Those depend on the values before them, so that one loop finds an extreme and its place:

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

MASS = replace(builtins.ADD, name="mass", slopes=())
"""The sum of `exp(x - peak)`, after the `max` that gives the peak. See `rescale`."""

RATE = replace(builtins.MAX, name="rate", slopes=())
"""Between those two, a factor in the exponent. Every term has the same."""

FOLLOWERS = {WINNER: builtins.MIN, MASS: builtins.ADD, RATE: builtins.MAX}
"""Each with the plain way that finishes its work."""


def identity(way: Builtin, dtype: DType) -> ir.Const:
    return ir.constant(builtins.identity(FOLLOWERS.get(way, way), dtype), dtype)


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
            lost = identity(way, values[0].type)
            values = list(map(ir.select, wins, values, [lost] * len(parts)))
        else:
            wins = [ir.TRUE] * len(parts)
        if way is MASS:
            peak = at - 1 - (ways[at - 1] is RATE)
            rate = totals[peak + 1 : at]
            values = [rescale(p[at], p[peak], totals[peak], *rate) for p in parts]
        totals.append(fold(FOLLOWERS.get(way, way), *values))
        if not FOLLOWERS.keys().isdisjoint(ways[at + 1 : at + 2]):
            totals[at] = builder.bind(totals[at], f"best_{name}")
            pairs = zip(wins, parts, strict=True)
            wins = [w & attains(part[at], totals[at]) for w, part in pairs]
    return totals


def rescale(
    mass: ir.Expr, old: ir.Expr, new: ir.Expr, rate: ir.Expr | int = 1
) -> ir.Expr:
    """The sum of `exp((x - new) * rate)`, given that for `old`, the greatest `x`.

    If that is infinite, its own term has made the sum NaN. The new term is then zero or
    not finite, so it does not matter how many there are.
    """
    terms = ir.select(ir.call(builtins.IS_INF, old), ir.constant(1, mass.type), mass)
    factor = ir.call(builtins.FUNCTIONS["exp"], (old - new) * rate)
    return ir.select(ir.equal(old, new) | ir.equal(mass, 0), mass, terms * factor)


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
