"""Gives a loop's index a value in each lane, and finds the subscripts that step evenly.

Such a subscript becomes a ramp: its value in the first lane, and its step. With unit
stride, the access is then one instruction instead of a gather.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.uniformity import Uniformity
from opforge.ir import builtins
from opforge.ir.intrinsics import INDICES, RAMP
from opforge.spec.dtypes import DType

Ramp = tuple[ir.Expr, ir.Expr]


def insert_ramps(loop: ir.For) -> ir.For:
    first = ir.Var(f"{loop.index.name}_first", loop.index.type)
    ramps = _Ramps(Uniformity(loop.body, [loop.index]), {loop.index: (first, ir.ONE)})
    body = ramps.block(loop.body)
    spread = ir.Let(loop.index, ir.Call(INDICES, (first,)))
    body = replace(body, statements=(spread, *body.statements))
    return replace(loop, index=first, body=body)


class _Ramps:
    def __init__(self, uniformity: Uniformity, known: dict[ir.Var, Ramp]) -> None:
        self._varies = uniformity.varies
        self._known = known

    def block(self, block: ir.Block) -> ir.Block:
        statements: list[ir.Statement] = []
        for statement in block.statements:
            if isinstance(statement, ir.Access):
                subscripts = tuple(map(self._subscript, statement.subscripts))
                statement = replace(statement, subscripts=subscripts)
            statements.append(ir.map_blocks(statement, self.block))
            if not isinstance(statement, ir.Let) or not self._varies(statement.var):
                continue
            if ramp := self._ramp(statement.value):
                first = ir.index(f"{statement.var.name}_first")
                statements.append(ir.Let(first, ramp[0]))
                self._known[statement.var] = first, ramp[1]
        return ir.Block(tuple(statements), block.yields)

    def _subscript(self, subscript: ir.Expr) -> ir.Expr:
        ramp = self._ramp(subscript) if self._varies(subscript) else None
        return ir.Call(RAMP, ramp) if ramp else subscript

    def _ramp(self, expr: ir.Expr) -> Ramp | None:
        if expr.type is not DType.i64:
            return None
        if not self._varies(expr):
            return expr, ir.ZERO
        if isinstance(expr, ir.Var):
            return self._known.get(expr)
        match expr, [self._ramp(operand) for operand in ir.operands(expr)]:
            case ir.Call(builtins.ADD), [(a, da), (b, db)]:
                return a + b, da + db
            case ir.Call(builtins.SUBTRACT), [(a, da), (b, db)]:
                return a - b, da - db
            case ir.Call(builtins.NEGATE), [(a, da)]:
                return ir.ZERO - a, ir.ZERO - da
            case ir.Call(builtins.MULTIPLY), [(a, da), (b, db)] if ir.ZERO in (da, db):
                return a * b, da * b + a * db
            case ir.Select(test), [_, (a, da), (b, db)] if not self._varies(test):
                return ir.Select(test, a, b), ir.Select(test, da, db)
        return None
