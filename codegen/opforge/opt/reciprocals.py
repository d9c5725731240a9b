"""Divides once for a row, and not once for each element.

    exp(x[n] - peak) / mass   ->   exp(x[n] - peak) * scale * (1 / (mass * scale))

That rounds once more, so it is done only where the last bits are the back end's own
already: to the result of a maths function, and in the chain rule. The scale is 1, or a
power of two that keeps the reciprocal of a tiny or a huge divisor in range.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.ir import builtins
from opforge.ir.remarks import names, remark
from opforge.ir.strong_zeros import STRONG_DIVIDE, STRONG_MULTIPLY

_FAR = 2.0**64
_PRODUCTS = {builtins.DIVIDE: builtins.MULTIPLY, STRONG_DIVIDE: STRONG_MULTIPLY}


def multiply_by_reciprocals(stage: ir.Stage) -> list[ir.Statement]:
    """In the row loops of a stage that reduces, for the point's own divisors."""
    assert stage.schedule
    rows, defined = stage.schedule.row_loops, ir.definitions(stage)
    if not any(loop.combine for loop in ir.find(ir.For, stage)):
        return [stage]
    factors: dict[ir.Var, tuple[ir.Var, ir.Var]] = {}

    def is_approximate(value: ir.Expr) -> bool:
        """Or zero, which no rounding changes."""
        match defined.get(value, value) if isinstance(value, ir.Var) else value:
            case ir.Let(_, given):
                return is_approximate(given)
            case ir.If() as branch:
                return all(map(is_approximate, ir.incoming(branch, value)))
            case ir.Select(_, a, b):
                return is_approximate(a) and is_approximate(b)
            case ir.Call(builtin):
                return builtin.is_approximate
        return ir.is_number(value, 0)

    def in_row(loop: ir.For) -> list[ir.Statement]:
        if loop.index not in rows:
            return [loop]
        shared = defined.keys() - ir.definitions(loop).keys()

        def change(expr: ir.Expr) -> ir.Expr:
            match expr := ir.map_operands(expr, change):
                case ir.Call(way, (a, ir.Var() as b)) if way in _PRODUCTS and (
                    b in shared and (way is STRONG_DIVIDE or is_approximate(a))
                ):
                    own = (
                        ir.Var(f"{b.name}_{n}", b.type) for n in ("scale", "inverse")
                    )
                    scale, inverse = factors.setdefault(b, (next(own), next(own)))
                    return ir.Call(_PRODUCTS[way], (a * scale, inverse))
            return expr

        return [replace(loop, body=ir.map_expressions(loop.body, change))]

    def with_factors(each: ir.Statement) -> list[ir.Statement]:
        divisors = filter(factors.__contains__, ir.defined(each))
        return [each, *(let for b in divisors for let in _invert(b, *factors[b]))]

    # A value that a sequential loop carries changes after the place of its definition.
    loops = (s for s in ir.within(stage) if isinstance(s, ir.For | ir.Loop))
    for loop in (s for s in loops if not getattr(s, "combine", ())):
        for var in loop.carried:
            del defined[var]
    body = ir.rewrite_each(ir.For, stage.body, in_row)
    if not factors:
        return [stage]
    remark(f"multiplies rows by the reciprocal of {names(factors)}")
    return [replace(stage, body=ir.rewrite(body, with_factors))]


def _invert(divisor: ir.Var, scale: ir.Var, inverse: ir.Var) -> list[ir.Let]:
    up, down, one = (ir.constant(x, divisor.type) for x in (_FAR, 1 / _FAR, 1))
    size = ir.call(builtins.ABS, divisor)
    chosen = ir.select(size < down, up, ir.select(size > up, down, one))
    return [ir.Let(scale, chosen), ir.Let(inverse, one / (divisor * scale))]
