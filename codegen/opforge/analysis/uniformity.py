"""Finds which values differ between elements. The others are uniform."""

from __future__ import annotations

from collections.abc import Collection, Iterable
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
            is_loop = isinstance(statement, ir.Loop | ir.For | ir.Relay)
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
        decided: Collection[ir.Var] = ()
        match statement:
            case ir.Load(var, _, subscripts):
                return [var] if any(map(self.varies, subscripts)) else []
            case ir.Prefix() | ir.Relay():
                return ir.defined(statement)
            case ir.For(index, start) if self.varies(start):
                return index, *statement.carried
            case ir.If(test) | ir.For(stop=test):
                decided = ir.defined(statement) if self.varies(test) else ()
            case ir.Loop(carried, _, block):
                # Elements that are still in a loop agree on its counter. They disagree
                # only after it, having left at different times.
                if self.varies(block.yields[0]):
                    decided = self._escaping.intersection(carried)
            case _:
                return statement.results if isinstance(statement, ir.Invoke) else ()
        return [
            var
            for var in ir.defined(statement)
            if var in decided or any(map(self.varies, ir.incoming(statement, var)))
        ]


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
    for call in ir.find(ir.Invoke, *function.body.statements):
        parameters = call.op.schema.arguments
        for parameter, operand in zip(parameters, call.operands, strict=True):
            if not parameter.is_tensor and any(map(varies, ir.expressions(operand))):
                message = f"'{parameter.name}' is not a tensor, so it cannot take one"
                raise Diagnostic(call.span, message)
