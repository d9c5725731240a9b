"""Forward substitution: spells a value out in terms of what it is computed from."""

from __future__ import annotations

from collections.abc import Mapping

from opforge import ir

# Where a step uses the last one twice, as in a bisection, each doubles the tree.
_MOST_INLINED = 1000


def inline_lets(expr: ir.Expr, definitions: Mapping[ir.Var, ir.Statement]) -> ir.Expr:
    """The same value, without the variables that these definitions give by a `Let`.

    Past a budget they stay, as do those of loads.
    """
    budget = _MOST_INLINED

    def inline(part: ir.Expr) -> ir.Expr:
        nonlocal budget
        if not isinstance(part, ir.Var):
            return ir.map_operands(part, inline)
        if not budget or not isinstance(let := definitions.get(part), ir.Let):
            return part
        budget -= 1
        return inline(let.value)

    return inline(expr)


def from_outside(
    expr: ir.Expr, definitions: Mapping[ir.Var, ir.Statement], *but: ir.Var
) -> ir.Expr | None:
    """The same value, if it can do without all that is defined here `but` a few."""
    inlined = inline_lets(expr, definitions)
    is_inner = (v in definitions and v not in but for v in ir.variables(inlined))
    return None if any(is_inner) else inlined
