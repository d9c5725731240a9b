"""Induction variables: how far a loop's integers move with each iteration."""

from __future__ import annotations

from opforge import ir
from opforge.analysis.accesses import accesses, can_fail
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

    def direction(self) -> int:
        """-1 if the loop mostly walks down the op's own tensors, and otherwise 1."""
        own = (a for a in accesses(self._loop) if a.buffer.role is not ir.Role.SCRATCH)
        steps = (self.of(at) or 0 for access in own for at in access.subscripts)
        return -1 if sum(steps) < 0 else 1

    def outside(self, value: ir.Expr) -> ir.Expr | None:
        """The same value, in terms of what the code around the loop has."""
        return from_outside(value, self._definitions) if self.of(value) == 0 else None

    def always_passes(self) -> ir.Expr | None:
        """A condition under which no check fails, from the loop's two ends alone."""
        return self._passes(self._loop.body, self._loop.start, self._loop.stop - 1)

    def _passes(self, block: ir.Block, first: ir.Expr, last: ir.Expr) -> ir.Expr | None:
        found: list[ir.Expr | None] = []
        for each in filter(can_fail, block.statements):
            if isinstance(each, ir.Check):
                parts = ir.implied(each.condition, True)
                found += (self._holds(*part, first, last) for part in parts)
            elif isinstance(each, ir.If):
                found.append(self._passes_if(each.condition, each.then, first, last))
                found.append(
                    self._passes_if(~each.condition, each.otherwise, first, last)
                )
            else:
                return None
        return ir.every(filter(None, found)) if all(found) else None

    def _passes_if(
        self, test: ir.Expr, block: ir.Block, first: ir.Expr, last: ir.Expr
    ) -> ir.Expr | None:
        """A test such as `t > 0` spares the block an end of the loop."""
        if not can_fail(*block.statements):
            return ir.TRUE
        is_skipped = ir.negation(self.outside(test) or ir.TRUE)
        if not self.outside(test) and (ends := self._at(test, first, last)):
            first = ir.select(ends[0], first, first + 1)
            last = ir.select(ends[1], last, last - 1)
            is_skipped = last < first
        passes = self._passes(block, first, last)
        return passes and is_skipped | passes

    def _holds(
        self, condition: ir.Expr, holds: bool, first: ir.Expr, last: ir.Expr
    ) -> ir.Expr | None:
        """A comparison of what moves by one at most changes its answer only once."""
        wanted = condition if holds else ~condition
        if self.of(condition) == 0:
            return self.outside(wanted)
        is_order = isinstance(condition, ir.Call) and condition.builtin in _ORDERS
        steps = map(self.of, ir.operands(condition))
        if not is_order or not all(step in (-1, 0, 1) for step in steps):
            return None
        return ir.every(ends) if (ends := self._at(wanted, first, last)) else None

    def _at(self, value: ir.Expr, *indices: ir.Expr) -> list[ir.Expr]:
        """In some iterations, if it follows from the index alone."""
        index = self._loop.index
        own = from_outside(value, self._definitions, index)
        return [ir.with_values(own, {index: at}) for at in indices] if own else []
