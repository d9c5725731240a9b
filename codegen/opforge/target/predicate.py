"""Predication: rewrites branches and loops so that many lanes can run them together.

Afterwards every `If` and `Loop` has a uniform condition. Where elements disagreed, both
sides run and a `Select` picks; a loop runs until its last element is done. Running a
side for an element that did not take it is harmless, since expressions are total and
each check, call, load and store is confined to the elements that reach it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from opforge import ir
from opforge.analysis.accesses import has_loop
from opforge.analysis.cost import block_cost
from opforge.analysis.uniformity import Uniformity
from opforge.ir.intrinsics import ANY, FIRST_LANE, LAST_LANE, TAIL
from opforge.ir.naming import describe
from opforge.opt.dce import eliminate_dead_code
from opforge.spec.dtypes import DType

# Below this cost, a mispredicted test would take longer than the side that it skips.
SKIP_ABOVE = 12
# A tile's masks are those of a border, so they nearly always have a lane.
_SKIP_IN_TILE = 60


def predicate_version(version: ir.Version) -> ir.Version:
    """Also drops what that leaves unused, and records which variables are vectors."""
    limit = _SKIP_IN_TILE if version.is_tile else SKIP_ABOVE
    body = predicate(version.body, Uniformity(version.body, ()), limit)
    body = eliminate_dead_code(body)
    used = replace(version.prologue, yields=tuple(ir.free_variables(body)))
    prologue = ir.Block(eliminate_dead_code(used).statements)
    vectors = frozenset(Uniformity(body, ()).variables)
    return replace(version, prologue=prologue, body=body, vectors=vectors)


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
        new = (each for s in block.statements for each in self._statement(s, active))
        return ir.Block.of(*new, yields=block.yields)

    def _statement(self, old: ir.Statement, active: ir.Expr) -> list[ir.Statement]:
        varies, is_masked = self.uniformity.varies, active is not self.tail
        match old:
            case ir.Check(holds) if is_masked or varies(holds):
                return [replace(old, condition=ir.select(active, holds, ir.TRUE))]
            case ir.Invoke():
                return [replace(old, where=active)]
            case ir.Load(var) if not varies(var) and (is_masked or varies(old.where)):
                return [replace(old, where=ir.Call(ANY, (active & old.where,)))]
            case ir.Load() | ir.Store() if is_masked:
                return [replace(old, where=active & old.where)]
            case ir.For(order=ir.Order.LANES):
                return [self._lanes(old)]
            case ir.For(_, start, stop) if varies(start) or varies(stop):
                return [self._loop(as_loop(old), active)]
            case ir.If(condition) if varies(condition):
                return self._branch(old, active)
            case ir.Loop(test=test) if varies(test.yields[0]):
                return [self._loop(old, active)]
        return [ir.map_blocks(old, lambda inner: self.block(inner, active))]

    def _lanes(self, loop: ir.For) -> ir.For:
        tail = ir.Var("exists", DType.bool)
        body = replace(self, tail=tail).block(loop.body, tail)
        yields = (
            (
                new
                if isinstance(new, ir.Call) and new.builtin in (FIRST_LANE, LAST_LANE)
                else ir.select(tail, new, old)
            )
            for new, old in zip(body.yields, loop.carried, strict=True)
        )
        first = ir.Let(tail, ir.Call(TAIL, (loop.index,)))
        return replace(loop, body=ir.Block.of(first, *body.statements, yields=yields))

    def _branch(self, branch: ir.If, active: ir.Expr) -> list[ir.Statement]:
        builder, name = ir.Builder(), describe(branch.condition)
        condition = builder.bind(branch.condition, name)
        then = builder.bind(active & condition, f"if_{name}")
        a = self._side(builder, branch.then, then, branch.results, "then")
        otherwise = builder.bind(active & ~condition, f"unless_{name}")
        b = self._side(builder, branch.otherwise, otherwise, branch.results, "else")
        picked = map(partial(ir.select, condition), a, b)
        return [*builder.statements, *map(ir.Let, branch.results, picked)]

    def _side(
        self,
        builder: ir.Builder,
        side: ir.Block,
        lanes: ir.Expr,
        results: tuple[ir.Var, ...],
        word: str,
    ) -> Sequence[ir.Expr]:
        """Runs one side of a branch for some lanes, and gives what it yields."""
        masked = self.block(side, lanes)
        if not has_loop(*side.statements) and block_cost(side) <= self.skip_above:
            builder.statements += masked.statements
            return masked.yields
        own = tuple(ir.Var(f"{var.name}_{word}", var.type) for var in results)
        skipped = ir.Block.of(yields=(ir.Undefined(var.type) for var in results))
        builder.emit(ir.If(ir.Call(ANY, (lanes,)), masked, skipped, own))
        pairs = zip(own, side.yields, strict=True)
        return [value if type(value) is ir.Undefined else var for var, value in pairs]

    def _loop(self, loop: ir.Loop, active: ir.Expr) -> ir.Loop:
        entering, running = ir.Var("live", DType.bool), ir.Var("running", DType.bool)
        test = self.block(loop.test, entering)
        again = ir.Let(running, entering & test.yields[0])
        body = self.block(loop.body, running)
        yields = [
            ir.select(running, later, var) if self._must_stand_still(var) else later
            for var, later in zip(loop.carried, body.yields, strict=True)
        ]
        test = ir.Block.of(*test.statements, again, yields=[ir.Call(ANY, (running,))])
        body = replace(body, yields=(*yields, running))
        return ir.Loop((*loop.carried, entering), (*loop.initial, active), test, body)

    def _must_stand_still(self, carried: ir.Var) -> bool:
        """Once its element has left the loop. A stray float might slow the others."""
        matters = carried.type.is_float or self.uniformity.is_read_after(carried)
        return matters and self.uniformity.varies(carried)


def as_loop(loop: ir.For) -> ir.Loop:
    index, body = loop.index, ir.as_recurrence(loop).body
    test = ir.Block(yields=(index < loop.stop,))
    body = replace(body, yields=(index + 1, *body.yields))
    return ir.Loop((index, *loop.carried), (loop.start, *loop.initial), test, body)
