"""Keeps a formula's zero gradient or tangent zero, through an infinite slope."""

from __future__ import annotations

import ast

from opforge.frontend.composite import ir, types
from opforge.frontend.composite.context import Context


def _seeds_of(context: Context, value: ir.Expr) -> list[ir.Var]:
    return [seed for seed in context.seeds if seed.name in value.origins]


def product(context: Context, op: ast.AST, a: ir.Expr, b: ir.Expr) -> ir.Expr | None:
    """`grad * slope` or `grad / divisor`, if it needs a guard.

    Of several results, any may be unused and infinite. torch.compile then passes zeros.
    """
    if not context.seeds or a.type not in types.TENSORS or b.type not in types.TENSORS:
        return None
    if isinstance(op, ast.Mult) and not _seeds_of(context, a):
        a, b = b, a
    if not _seeds_of(context, a) or _seeds_of(context, b):
        return None
    first, *others = context.seeds
    has_several = others or isinstance(first.type, types.ListOf)
    if isinstance(op, ast.Div):
        return context.converter.call("of::maths::over({*})", types.TENSOR, a, b)
    if isinstance(op, ast.Mult) and (has_several or ir.STEEP in b.origins):
        return context.converter.call("of::maths::times({*})", types.TENSOR, a, b)
    return None


def term(context: Context, value: ir.Expr) -> ir.Expr:
    """A term of a sum, or a whole formula, some of whose seeds may be missing."""
    seeds = _seeds_of(context, value) if value.type is types.TENSOR else []
    is_part = 0 < len(seeds) < len(context.seeds)
    if not is_part or len(value.origins) == len(seeds):
        return value
    tests = (f"of::is_missing({{{at + 1}}})" for at in range(len(seeds)))
    return ir.call(f"of::term({{0}}, {' && '.join(tests)})", value.type, value, *seeds)
