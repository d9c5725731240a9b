"""Finds which values differ between elements. The others are uniform."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from opforge import ir
from opforge.ir.lanes import Varying
from opforge.spec.diagnostics import Diagnostic


class Uniformity(Varying):
    def __init__(self, block: ir.Block, inputs: Iterable[ir.Var]) -> None:
        self._varying = set(inputs)
        super().__init__(self._varying)
        self._block = block
        self._settle(block)

    @cached_property
    def _escaping(self) -> set[ir.Var]:
        return _read_after_their_loop(self._block)

    def is_read_after(self, carried: ir.Var) -> bool:
        """Whether anything reads a value after the loop that carries it."""
        return carried in self._escaping

    def _settle(self, block: ir.Block) -> None:
        """Only a loop hands values backward, so nothing else is read twice."""
        for statement in block.statements:
            if type(statement) is ir.Let:
                if self.varies(statement.value):
                    self._varying.add(statement.var)
                continue
            is_loop = isinstance(statement, ir.Loop | ir.For)
            if is_loop:
                self._learns_from(statement)
            while True:
                for inner in ir.blocks(statement):
                    self._settle(inner)
                if not self._learns_from(statement) or not is_loop:
                    break

    def _learns_from(self, statement: ir.Statement) -> bool:
        known = len(self._varying)
        self._varying.update(self._varying_results(statement))
        return len(self._varying) > known

    def _varying_results(self, statement: ir.Statement) -> Iterable[ir.Var]:
        match statement:
            case ir.Load(var, _, subscripts) if any(map(self.varies, subscripts)):
                yield var
            case ir.For(index, start, stop, body, _, carried, initial):
                if self.varies(start):
                    yield index
                uneven = self.varies(start) or self.varies(stop)
                for var, first, later in zip(
                    carried, initial, body.yields, strict=True
                ):
                    if uneven or self.varies(first) or self.varies(later):
                        yield var
            case ir.Invoke():
                yield from statement.results
            case ir.If(condition, then, otherwise, results):
                for var, a, b in zip(
                    results, then.yields, otherwise.yields, strict=True
                ):
                    if self.varies(ir.Select(condition, a, b)):
                        yield var
            case ir.Loop(carried, initial, test, body):
                # Elements that are still in a loop agree on its counter. They disagree
                # only after it, having left at different times.
                uneven = self.varies(test.yields[0])
                for var, first, later in zip(
                    carried, initial, body.yields, strict=True
                ):
                    escapes = uneven and var in self._escaping
                    if escapes or self.varies(first) or self.varies(later):
                        yield var


def _read_after_their_loop(block: ir.Block) -> set[ir.Var]:
    found: set[ir.Var] = set()
    for position, statement in enumerate(block.statements):
        for inner in ir.blocks(statement):
            found |= _read_after_their_loop(inner)
        if isinstance(statement, ir.Loop | ir.For):
            rest = ir.Block(block.statements[position + 1 :], block.yields)
            found |= set(statement.carried) & set(ir.free_variables(rest))
    return found


def check_calls(function: ir.Function) -> None:
    """Refuses a call of an op that passes a varying value where it takes a number."""
    varies = Uniformity(function.body, function.inputs.values()).varies
    for call in (s for s in ir.walk(function.body) if isinstance(s, ir.Invoke)):
        for parameter, operand in zip(
            call.op.schema.arguments, call.operands, strict=True
        ):
            if not parameter.is_tensor and any(map(varies, ir.items_of(operand))):
                message = f"'{parameter.name}' is not a tensor, so it cannot take one"
                raise Diagnostic(call.span, message)
