"""Puts what an iteration does to a carried value in a form that composes.

    new = term if resets else way(scale * old, term)

Two updates in a row are again one, so any tree of them gives the value after the last.
The term is what the iteration makes of the way's identity. Only a sum has a scale.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from opforge import ir
from opforge.analysis.recurrences import Family, NotAssociative, find_recurrences
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.ir.intrinsics import KEEP, SCALED
from opforge.ir.strong_zeros import STRONG, STRONG_DIVIDE, STRONG_MULTIPLY
from opforge.opt.slicing import clone
from opforge.spec.dtypes import DType

_WAYS = {
    **dict.fromkeys((Family.SUM, Family.AFFINE), builtins.ADD),
    **{Family.KEPT: KEEP, Family.PRODUCT: builtins.MULTIPLY},
    **{Family.MAX: builtins.MAX, Family.MIN: builtins.MIN},
    **{Family.AND: builtins.AND, Family.OR: builtins.OR, Family.XOR: builtins.XOR},
    Family.LOGADDEXP: builtins.LOGADDEXP,
}
_FOR_BOOLS = {builtins.AND: builtins.MIN, builtins.OR: builtins.MAX}
_IDENTITIES = {builtins.LOGADDEXP: -math.inf, builtins.AND: -1}
_PRODUCTS = (builtins.MULTIPLY, STRONG_MULTIPLY, SCALED)
_FMA = builtins.FUNCTIONS["fma"]


@dataclass(frozen=True)
class Update:
    way: Builtin
    identity: ir.Const
    term: ir.Block
    """Yields the term."""
    factors: tuple[ir.Statement, ...]
    """Computes the next two, each of which is None where it would do nothing."""
    scale: ir.Expr | None
    resets: ir.Expr | None


def apply_update(
    way: Builtin,
    old: ir.Expr,
    term: ir.Expr,
    scale: ir.Expr | None,
    resets: ir.Expr | None,
) -> ir.Expr:
    scaled = ir.Call(SCALED, (scale, old)) if scale else old
    new = old if way is KEEP else ir.Call(way, (scaled, term))
    return ir.select(resets or ir.FALSE, term, new)


def find_update(var: ir.Var, step: ir.Block) -> Update | None:
    """`step` has only `Let`s, and yields the next value of `var`."""
    once = ir.For(
        ir.index("once"), ir.ZERO, ir.ONE, step, carried=(var,), initial=(var,)
    )
    try:
        family = find_recurrences(once)[var].family
    except NotAssociative:
        return None
    every = list(ir.subexpressions(*ir.all_expressions(step)))
    casts = ((e.type, e.operand.type) for e in every if isinstance(e, ir.Cast))
    if not all(new.is_float and old.is_float for new, old in casts):
        return None
    # A zero in the chain rule outlasts an infinite factor, as that of a scale does.
    is_strong = any(
        isinstance(e, ir.Call) and e.builtin in STRONG.values() for e in every
    )
    family = Family.AFFINE if is_strong and family is Family.PRODUCT else family
    way = _WAYS[family]
    way = _FOR_BOOLS.get(way, way) if var.type is DType.bool else way
    identity = ir.constant(
        _IDENTITIES.get(way, builtins.identity(way, var.type)), var.type
    )

    factors = _Factors(var, has_scale=family is Family.AFFINE)
    for let in ir.find(ir.Let, *step.statements):
        factors.define(let)
    scale, reads = factors.of(step.yields[0])
    resets = None if ir.known(reads) else ~reads
    term = clone(step, {var: identity})
    return Update(way, identity, term, tuple(factors.builder.statements), scale, resets)


class _Factors:
    """For each value, its slope by the carried one, and whether it reads that at all.

    A scale of zero is no reset, since it would hand on a NaN.
    """

    def __init__(self, var: ir.Var, has_scale: bool) -> None:
        self.builder, self._has_scale = ir.Builder(), has_scale
        one = ir.constant(1, var.type) if has_scale else None
        self._known: dict[ir.Expr, tuple[ir.Expr | None, ir.Expr]] = {
            var: (one, ir.TRUE)
        }

    def define(self, let: ir.Let) -> None:
        (slope, reads), bind, name = self.of(let.value), self.builder.bind, let.var.name
        slope = slope and bind(slope, f"{name}_scale")
        self._known[let.var] = slope, bind(reads, f"{name}_continues")

    def of(self, value: ir.Expr) -> tuple[ir.Expr | None, ir.Expr]:
        if not (operands := ir.operands(value)):
            return self._known.get(value, (None, ir.FALSE))
        slopes, reads = zip(*map(self.of, operands), strict=True)
        slope = _slope(value, list(slopes)) if any(slopes) else None
        match value:
            case ir.Select(condition):
                return slope, ir.select(condition, *reads[1:])
            case ir.Call(builtin, (a, b)) if builtin is STRONG_MULTIPLY:
                other = b if slopes[0] else a
                return slope, (reads[0] | reads[1]) & ~ir.equal(other, 0)
            case ir.Call(builtin, (_, b)) if builtin is STRONG_DIVIDE:
                return slope, reads[0] & ~ir.call(builtins.IS_INF, b)
            case ir.Call(builtins.GRAD_AS):
                return slope, reads[0]
        return slope, ir.disjunction(reads)


def _slope(value: ir.Expr, slopes: list[ir.Expr | None]) -> ir.Expr | None:
    """Of an operation that is linear in the operands that have slopes."""
    zero = ir.constant(0, value.type)
    match value, slopes:
        case ir.Select(condition), [_, a, b]:
            return ir.select(condition, a or zero, b or zero)
        case ir.Cast(), [a] if a:
            return ir.cast(a, value.type)
        case ir.Call(builtins.GRAD_AS), [a, _]:
            return a
        case ir.Call(builtins.ADD), [a, b]:
            return a + b if a and b else a or b
        case ir.Call(builtins.SUBTRACT), [a, b]:
            return (a or zero) - b if b else a
        case ir.Call(builtin, (x, y, _)), [a, b, c] if builtin is _FMA:
            product = a * y if a else b and x * b
            return product + c if product and c else product or c
        case ir.Call(builtin, (x, y)), [a, b] if builtin in _PRODUCTS:
            factor, slope = (y, a) if a else (x, b or zero)
            return factor if ir.is_number(slope, 1) else ir.call(builtin, factor, slope)
    assert isinstance(value, ir.Call)
    return ir.call(value.builtin, slopes[0] or zero, *value.operands[1:])
