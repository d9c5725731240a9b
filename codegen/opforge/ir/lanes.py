"""Tells the expressions that have a value for each lane from the uniform ones."""

from __future__ import annotations

from collections.abc import Set

from opforge import ir
from opforge.ir.intrinsics import COLLAPSES, DENSE, RAMP, SPREADS, UNIT

_DECIDED = COLLAPSES | SPREADS


class Varying:
    """Given the variables that vary. `analysis/uniformity.py` finds those."""

    def __init__(self, variables: Set[ir.Var] = frozenset()) -> None:
        self.variables = variables

    def varies(self, expr: ir.Expr) -> bool:
        if type(expr) is ir.Var:
            return expr in self.variables
        if type(expr) is ir.Const:
            return False
        if type(expr) is ir.Call and expr.builtin in _DECIDED:
            return expr.builtin in SPREADS
        return any(map(self.varies, ir.operands(expr)))


def is_ramp(subscript: ir.Expr) -> bool:
    """Whether it rises by the same step from each lane to the next."""
    return isinstance(subscript, ir.Call) and subscript.builtin in (RAMP, DENSE, UNIT)


def is_vector_loop(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.For) and statement.order is ir.Order.LANES
