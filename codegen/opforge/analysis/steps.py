"""Induction variables: how far a loop's integers move from one iteration to the next."""

from __future__ import annotations

from opforge import ir
from opforge.analysis.accesses import can_fail
from opforge.analysis.substitution import from_outside
from opforge.ir import builtins

_ORDERS = (builtins.LESS, builtins.LESS_EQUAL, builtins.GREATER, builtins.GREATER_EQUAL)


class Steps:
    def __init__(self, loop: ir.For) -> None:
        self._loop, self._definitions = loop, ir.definitions(loop)
        self._known: dict[ir.Var, int | None] = {loop.index: 1}

    def of(self, value: ir.Expr) -> int | None:
        """None if it is no constant. Zero says that all iterations have one value."""
        if isinstance(value, ir.Var):
            if value not in self._known:
                self._known[value] = self._of_variable(value)
            return self._known[value]
        steps = [self.of(operand) for operand in ir.operands(value)]
        match value, steps:
            case _ if all(step == 0 for step in steps):
                return 0
            case ir.Call(builtins.ADD), [int(a), int(b)]:
                return a + b
            case ir.Call(builtins.SUBTRACT), [int(a), int(b)]:
                return a - b
            case ir.Call(builtins.NEGATE), [int(a)]:
                return -a
            case ir.Call(builtins.MULTIPLY, (_, ir.Const(int(by)))), [int(a), _]:
                return a * by
            case ir.Call(builtins.MULTIPLY, (ir.Const(int(by)), _)), [_, int(a)]:
                return a * by
        return None

    def _of_variable(self, var: ir.Var) -> int | None:
        match self._definitions.get(var):
            case None:
                return 0
            case ir.Let(_, value):
                return self.of(value)
            case ir.Load(_, buffer, subscripts) if buffer.is_read_only:
                return 0 if all(self.of(each) == 0 for each in subscripts) else None
        return None

    def outside(self, value: ir.Expr) -> ir.Expr | None:
        """The same value, in terms of what the code around the loop has."""
        return from_outside(value, self._definitions) if self.of(value) == 0 else None

    def always_passes(self, block: ir.Block | None = None) -> ir.Expr | None:
        """Whether no check fails, if the first and the last iteration can tell."""
        found: list[ir.Expr | None] = []
        for each in filter(can_fail, (block or self._loop.body).statements):
            if isinstance(each, ir.Check):
                parts = ir.implied(each.condition, True)
                found += (self._at_both_ends(*part) for part in parts)
            elif isinstance(each, ir.If):
                test = self.outside(each.condition)
                a, b = map(self.always_passes, ir.blocks(each))
                found.append(test and a and b and ir.select(test, a, b))
            else:
                return None
        return ir.every(filter(None, found)) if all(found) else None

    def _at_both_ends(self, condition: ir.Expr, holds: bool) -> ir.Expr | None:
        """A comparison of what moves by one at most changes its answer only once."""
        loop, wanted = self._loop, condition if holds else ~condition
        if self.of(condition) == 0:
            return self.outside(wanted)
        is_order = isinstance(condition, ir.Call) and condition.builtin in _ORDERS
        steps = map(self.of, ir.operands(condition))
        if not is_order or not all(step in (-1, 0, 1) for step in steps):
            return None
        if not (own := from_outside(wanted, self._definitions, loop.index)):
            return None
        ends = loop.start, loop.stop - 1
        return ir.every(ir.with_values(own, {loop.index: end}) for end in ends)
