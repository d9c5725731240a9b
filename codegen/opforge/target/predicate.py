"""Predication: rewrites branches and loops so that many lanes can run them together.

Afterwards every `If` and `Loop` has a uniform condition. Where elements disagreed, both
sides run and a `Select` picks; a loop runs until its last element is done. Running a
side for an element that did not take it is harmless, since expressions are total and
each check, call, load and store is confined to the elements that reach it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import has_loop
from opforge.analysis.cost import block_cost
from opforge.analysis.uniformity import Uniformity
from opforge.ir import builtins
from opforge.ir.intrinsics import ANY, TAIL
from opforge.opt.dce import eliminate_dead_code
from opforge.spec.dtypes import DType

# Below this cost, a mispredicted test would take longer than the side that it skips.
SKIP_ABOVE = 12


def predicate_version(version: ir.Version) -> ir.Version:
    """Also drops what that leaves unused, and records which variables are vectors."""
    body = eliminate_dead_code(
        predicate(version.body, Uniformity(version.body, ()), SKIP_ABOVE)
    )
    prologue = eliminate_dead_code(
        replace(version.prologue, yields=tuple(ir.free_variables(body)))
    )
    vectors = frozenset(Uniformity(body, ()).variables)
    return replace(
        version, prologue=ir.Block(prologue.statements), body=body, vectors=vectors
    )


def predicate(block: ir.Block, uniformity: Uniformity, skip_above: float) -> ir.Block:
    """A side that costs more than `skip_above` is skipped when no element takes it."""
    return _Predication(uniformity, skip_above).block(block, ir.TRUE)


@dataclass(frozen=True)
class _Predication:
    uniformity: Uniformity
    skip_above: float
    tail: ir.Expr = ir.TRUE
    """The lanes that the enclosing loop has elements for, which accesses know."""

    def block(self, block: ir.Block, active: ir.Expr) -> ir.Block:
        statements = [
            new for s in block.statements for new in self._statement(s, active)
        ]
        return ir.Block(tuple(statements), block.yields)

    def _statement(
        self, statement: ir.Statement, active: ir.Expr
    ) -> list[ir.Statement]:
        match statement:
            case ir.Let():
                return [statement]
            case ir.Check(
                condition
            ) if active is not self.tail or self.uniformity.varies(condition):
                weakened = ir.select(active, condition, ir.TRUE)
                return [replace(statement, condition=weakened)]
            case ir.Invoke():
                return [replace(statement, where=active)]
            case ir.Load() | ir.Store():
                return [self._access(statement, active)]
            case ir.For(order=ir.Order.LANES):
                return [self._lanes(statement)]
            case ir.For(_, start, stop) if any(
                map(self.uniformity.varies, (start, stop))
            ):
                return [self._loop(as_loop(statement), active)]
            case ir.If(condition) if self.uniformity.varies(condition):
                return self._branch(statement, active)
            case ir.Loop(test=test) if self.uniformity.varies(test.yields[0]):
                return [self._loop(statement, active)]
        return [ir.map_blocks(statement, lambda inner: self.block(inner, active))]

    def _access(self, access: ir.Access, active: ir.Expr) -> ir.Access:
        where, is_masked = access.where, active is not self.tail
        is_shared = isinstance(access, ir.Load) and not self.uniformity.varies(
            access.var
        )
        if is_shared and (is_masked or self.uniformity.varies(where)):
            where = ir.Call(ANY, (active & where,))
        elif is_masked:
            where = active & where
        return replace(access, where=where)

    def _lanes(self, loop: ir.For) -> ir.For:
        tail = ir.Var("exists", DType.bool)
        body = replace(self, tail=tail).block(loop.body, tail)
        yields = tuple(
            ir.select(tail, later, var)
            for var, later in zip(loop.carried, body.yields, strict=True)
        )
        statements = (ir.Let(tail, ir.Call(TAIL, (loop.index,))), *body.statements)
        return replace(loop, body=ir.Block(statements, yields))

    def _branch(self, branch: ir.If, active: ir.Expr) -> list[ir.Statement]:
        builder = ir.Builder()
        condition = builder.bind(branch.condition, "condition")
        values = []
        for side, taken in zip(ir.blocks(branch), (condition, ~condition), strict=True):
            lanes = builder.bind(active & taken, "active")
            masked = self.block(side, lanes)
            if has_loop(*side.statements) or block_cost(side) > self.skip_above:
                results = tuple(ir.Var(var.name, var.type) for var in branch.results)
                nothing = tuple(ir.Undefined(var.type) for var in results)
                skipped = ir.Block((), nothing)
                builder.emit(ir.If(ir.Call(ANY, (lanes,)), masked, skipped, results))
                values.append(_defined(results, side.yields))
            else:
                builder.statements += masked.statements
                values.append(masked.yields)
        for result, a, b in zip(branch.results, *values, strict=True):
            builder.emit(ir.Let(result, ir.select(condition, a, b)))
        return builder.statements

    def _loop(self, loop: ir.Loop, active: ir.Expr) -> ir.Loop:
        entering, running = ir.Var("live", DType.bool), ir.Var("active", DType.bool)
        test = self.block(loop.test, entering)
        again = ir.Let(running, entering & test.yields[0])
        body = self.block(loop.body, running)
        yields = [
            ir.select(running, later, var) if self._must_stand_still(var) else later
            for var, later in zip(loop.carried, body.yields, strict=True)
        ]
        return ir.Loop(
            (*loop.carried, entering),
            (*loop.initial, active),
            ir.Block((*test.statements, again), (ir.Call(ANY, (running,)),)),
            ir.Block(body.statements, (*yields, running)),
        )

    def _must_stand_still(self, carried: ir.Var) -> bool:
        """Once its element has left the loop. A stray float might slow the others."""
        matters = carried.type.is_float or self.uniformity.is_read_after(carried)
        return matters and self.uniformity.varies(carried)


def as_loop(loop: ir.For) -> ir.Loop:
    index, body = loop.index, ir.as_recurrence(loop).body
    test = ir.Block((), (ir.Call(builtins.LESS, (index, loop.stop)),))
    following = ir.Call(builtins.ADD, (index, ir.constant(1, index.type)))
    return ir.Loop(
        (index, *loop.carried),
        (loop.start, *loop.initial),
        test,
        ir.Block(body.statements, (following, *body.yields)),
    )


def _defined(
    results: tuple[ir.Var, ...], yields: tuple[ir.Expr, ...]
) -> tuple[ir.Expr, ...]:
    pairs = zip(results, yields, strict=True)
    return tuple(
        value if isinstance(value, ir.Undefined) else var for var, value in pairs
    )
