"""Lets a stage carry on after a failed check, as it must on a GPU.

A point that has failed reads nothing more, and stores only zeros or starting values. In
a parallel loop the failure ends with the pass, so only the faulty element is lost.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge.lang import builder as build
from opforge.lang import ir
from opforge.schedule.masks import as_loop
from opforge.schedule.shaped.sites import Dependence, can_fail
from opforge.spec.dtypes import DType


def tolerant(stage: ir.Stage, fresh: frozenset[ir.Buffer]) -> ir.Block:
    """`fresh` are the tensors that have no value until their stores give them one."""
    return _Tolerance(Dependence(stage), fresh).block(stage.body, ir.TRUE)[0]


def _flag() -> ir.Var:
    return ir.Var("is_sound", DType.bool)


def _sides(
    value: ir.Expr, spare: ir.Const | ir.Buffer, cell: tuple[ir.Expr, ...]
) -> tuple[ir.Block, ir.Block]:
    if isinstance(spare, ir.Const):
        return ir.Block((), (value,)), ir.Block((), (spare,))
    load = ir.Load(ir.Var(f"{spare.name}_value", spare.type), spare, cell)
    return ir.Block((), (value,)), ir.Block((load,), (load.var,))


@dataclass(frozen=True)
class _Tolerance:
    dependence: Dependence
    fresh: frozenset[ir.Buffer]

    def block(self, block: ir.Block, sound: ir.Expr) -> tuple[ir.Block, ir.Expr]:
        """The block, and whether the point is still sound at its end."""
        statements: list[ir.Statement] = []
        for statement in block.statements:
            changed, sound = self._statement(statement, sound)
            statements += changed
        return ir.Block(tuple(statements), block.yields), sound

    def _reporting(self, block: ir.Block, sound: ir.Expr) -> ir.Block:
        """The block, with its soundness as a last yield."""
        changed, sound = self.block(block, sound)
        return ir.Block(changed.statements, (*changed.yields, sound))

    def _statement(
        self, statement: ir.Statement, sound: ir.Expr
    ) -> tuple[list[ir.Statement], ir.Expr]:
        flag = _flag()
        match statement:
            case ir.Check(condition):
                first = replace(
                    statement, condition=build.select(sound, condition, ir.TRUE)
                )
                return [first, ir.Let(flag, build.conjunction(sound, condition))], flag
            case ir.Store(_, cell, value, spare=spare) if (
                spare and sound is not ir.TRUE
            ):
                chosen, sides = ir.Var("value", value.type), _sides(value, spare, cell)
                stored = replace(statement, value=chosen)
                return [ir.If(sound, *sides, (chosen,)), stored], sound
            case ir.Store(buffer, _, value, None) if (
                statement.is_safe and buffer in self.fresh
            ):
                zero = build.constant(0, value.type)
                return [
                    replace(statement, value=build.select(sound, value, zero))
                ], sound
            case ir.Load() | ir.Store():
                where = build.conjunction(sound, statement.where)
                return [replace(statement, where=where)], sound
            case ir.If(condition, then, otherwise, results) if can_fail(statement):
                sides = self._reporting(then, sound), self._reporting(otherwise, sound)
                return [ir.If(condition, *sides, (*results, flag))], flag
            case ir.For():
                return self._for(statement, sound)
            case ir.Loop():
                return self._loop(statement, sound)
        return [
            ir.map_blocks(statement, lambda inner: self.block(inner, sound)[0])
        ], sound

    def _for(self, loop: ir.For, sound: ir.Expr) -> tuple[list[ir.Statement], ir.Expr]:
        # Bad data can make a loop all but endless, so it ends with the first fault.
        if self.dependence.is_data(loop.start, loop.stop):
            if can_fail(loop) and loop.order is not ir.Order.LANES:
                return self._loop(as_loop(loop), sound)
            loop = replace(loop, stop=build.select(sound, loop.stop, loop.start))
        if loop.carried and not loop.combine and can_fail(loop):
            flag = _flag()
            body = self._reporting(loop.body, flag)
            carried, initial = (*loop.carried, flag), (*loop.initial, sound)
            return [replace(loop, body=body, carried=carried, initial=initial)], flag
        body, after = self.block(loop.body, sound)
        if loop.combine and can_fail(loop):
            body = replace(
                body, yields=(build.select(after, *body.yields, *loop.initial),)
            )
        return [replace(loop, body=body)], sound

    def _loop(
        self, loop: ir.Loop, sound: ir.Expr
    ) -> tuple[list[ir.Statement], ir.Expr]:
        if sound is ir.TRUE and not can_fail(loop):
            return [loop], sound
        if can_fail(*loop.test.statements):
            return self._loop(_tested_inside(loop), sound)
        flag = _flag()
        test = self.block(loop.test, flag)[0]
        test = replace(test, yields=(build.conjunction(flag, *test.yields),))
        body = self._reporting(loop.body, ir.TRUE)
        return [
            ir.Loop((*loop.carried, flag), (*loop.initial, sound), test, body)
        ], flag


def _tested_inside(loop: ir.Loop) -> ir.Loop:
    """The same loop with its test in its body, from where a fault can be handed on."""
    goes_on = ir.Var("goes_on", DType.bool)
    results = tuple(ir.Var(var.name, var.type) for var in loop.carried)
    (again,) = loop.test.yields
    chosen = ir.If(again, loop.body, ir.Block((), loop.carried), results)
    body = ir.Block((*loop.test.statements, chosen), (*results, again))
    test = ir.Block((), (goes_on,))
    return ir.Loop((*loop.carried, goes_on), (*loop.initial, ir.TRUE), test, body)
