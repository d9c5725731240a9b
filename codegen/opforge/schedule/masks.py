"""Rewrites branches and loops so that many elements can run them together.

Afterwards every `If` and `Loop` has a uniform condition. Where elements disagreed, both
sides run and a `Select` picks; a loop runs until its last element is done. Running a
side for an element that did not take it is harmless, since expressions are total and
each `Check` is weakened to the elements that reach it.
"""

from __future__ import annotations

from dataclasses import dataclass

from opforge.lang import builder as build
from opforge.lang import ir
from opforge.schedule.cost import block_cost, has_loop
from opforge.schedule.intrinsics import ANY, GATE
from opforge.schedule.uniformity import Uniformity
from opforge.spec.dtypes import DType


@dataclass(frozen=True)
class Masking:
    skip_above: float
    """A side that costs more is skipped when no element takes it."""
    gates: bool
    """Whether to keep a side's derivative, which may be NaN, from other elements."""


def mask(block: ir.Block, uniformity: Uniformity, masking: Masking) -> ir.Block:
    return _Masker(uniformity, masking).block(block, ir.TRUE)


@dataclass(frozen=True)
class _Masker:
    uniformity: Uniformity
    masking: Masking

    def block(self, block: ir.Block, active: ir.Expr) -> ir.Block:
        statements = [
            new for s in block.statements for new in self._statement(s, active)
        ]
        return ir.Block(tuple(statements), block.yields)

    def _statement(
        self, statement: ir.Statement, active: ir.Expr
    ) -> list[ir.Statement]:
        match statement:
            case ir.Check(condition, message):
                return [ir.Check(build.select(active, condition, ir.TRUE), message)]
            case ir.If(condition) if self.uniformity.varies(condition):
                return self._branch(statement, active)
            case ir.Loop(test=test) if self.uniformity.varies(test.yields[0]):
                return [self._loop(statement, active)]
        return [
            ir.map_statement(statement, lambda e: e, lambda b: self.block(b, active))
        ]

    def _branch(self, branch: ir.If, active: ir.Expr) -> list[ir.Statement]:
        builder = build.Builder()
        condition = builder.bind(branch.condition, "condition")
        values = []
        for side, taken in zip(
            ir.blocks(branch), (condition, build.negation(condition)), strict=True
        ):
            lanes = builder.bind(build.conjunction(active, taken), "active")
            masked = self._side(side, lanes)
            if has_loop(side) or block_cost(side) > self.masking.skip_above:
                results = tuple(ir.Var(var.name, var.type) for var in branch.results)
                nothing = tuple(ir.Undefined(var.type) for var in results)
                skipped = ir.Block((), nothing)
                builder.emit(ir.If(ir.Call(ANY, (lanes,)), masked, skipped, results))
                values.append(_defined(results, side.yields))
            else:
                builder.statements += masked.statements
                values.append(masked.yields)
        for result, a, b in zip(branch.results, *values, strict=True):
            builder.emit(ir.Let(result, build.select(condition, a, b)))
        return builder.statements

    def _loop(self, loop: ir.Loop, active: ir.Expr) -> ir.Loop:
        entering, running = ir.Var("live", DType.bool), ir.Var("active", DType.bool)
        test = self.block(loop.test, entering)
        again = ir.Let(running, build.conjunction(entering, test.yields[0]))
        body = self._side(loop.body, running)
        yields = [
            build.select(running, later, var) if self.uniformity.varies(var) else later
            for var, later in zip(loop.carried, body.yields, strict=True)
        ]
        return ir.Loop(
            (*loop.carried, entering),
            (*loop.initial, active),
            ir.Block((*test.statements, again), (ir.Call(ANY, (running,)),)),
            ir.Block(body.statements, (*yields, running)),
        )

    def _side(self, block: ir.Block, lanes: ir.Expr) -> ir.Block:
        masked = self.block(block, lanes)
        gated: dict[ir.Var, ir.Expr] = {}
        lets = []
        for var in ir.free_variables(block) if self.masking.gates else ():
            if var.type.is_float and self.uniformity.varies(var):
                gated[var] = inner = ir.Var(var.name, var.type)
                lets.append(ir.Let(inner, ir.Call(GATE, (lanes, var))))
        masked = ir.substitute(masked, gated)
        return ir.Block((*lets, *masked.statements), masked.yields)


def _defined(
    results: tuple[ir.Var, ...], yields: tuple[ir.Expr, ...]
) -> tuple[ir.Expr, ...]:
    pairs = zip(results, yields, strict=True)
    return tuple(
        value if isinstance(value, ir.Undefined) else var for var, value in pairs
    )
