"""Forward substitution: spells a value out in terms of what it is computed from."""

from __future__ import annotations

from collections.abc import Mapping

from opforge import ir


def inline_lets(expr: ir.Expr, definitions: Mapping[ir.Var, ir.Statement]) -> ir.Expr:
    """The same value, without the variables that these definitions give by a `Let`."""
    if not isinstance(expr, ir.Var):
        return ir.map_operands(expr, lambda inner: inline_lets(inner, definitions))
    let = definitions.get(expr)
    return inline_lets(let.value, definitions) if isinstance(let, ir.Let) else expr


def from_outside(
    expr: ir.Expr, definitions: Mapping[ir.Var, ir.Statement], *but: ir.Var
) -> ir.Expr | None:
    """The same value, if it can do without all that is defined here `but` a few."""
    inlined = inline_lets(expr, definitions)
    is_inner = (v in definitions and v not in but for v in ir.variables(inlined))
    return None if any(is_inner) else inlined
