"""Lets a stage carry on after a failed check, as it must on a GPU.

A point that has failed reads nothing more. Where it knows the element, it stores NaN
for a float, and zero for an integer that has no starting value. A faulty term makes a
float reduction NaN. In a parallel loop the failure ends with the iteration, so only the
faulty element is lost. An in-place target loses nothing: such a point leaves it alone.

`fault_attribution` finds the faults for which that is not enough.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import can_fail
from opforge.analysis.dataflow import Dataflow
from opforge.ir import builtins
from opforge.ir.intrinsics import KEEPS
from opforge.ir.programs import Program
from opforge.lower.in_place import target_and_result
from opforge.lower.init_elision import Fill
from opforge.spec.declarations import Autogen, Op
from opforge.spec.dtypes import DType
from opforge.target.predicate import as_loop

_Step: TypeAlias = tuple[list[ir.Statement], ir.Expr]
"""What a statement becomes, and whether the point is still sound after it."""

# A multiple of what any team takes in one iteration.
_BLOCK = 1 << 16


@dataclass(frozen=True)
class InitialState:
    """What a kernel's tensors hold before its stores."""

    fresh: frozenset[ir.Buffer]
    """Those that have no value until their stores give them one."""
    target: ir.Buffer | None = None
    """The result of an op that has an in-place form."""
    is_kept: ir.Read | None = None
    """Whether in this call that result holds values that a fault must not destroy."""

    @staticmethod
    def of(op: Op, program: Program, body: ir.Block) -> InitialState:
        filled = {fill.buffer for fill in map(Fill.of, body.statements) if fill}
        fresh = frozenset(program.buffers) - filled
        if Autogen.INPLACE not in op.autogen:
            return InitialState(fresh)
        target, result = target_and_result(op, program)
        field = ir.Field.OVERWRITTEN if result in fresh else ir.Field.SETTING
        is_kept = ir.Read(target.slot, "is_in_place", DType.bool, field)
        return InitialState(fresh, result, is_kept)


def tolerate_faults(version: ir.Version, initial: InitialState) -> ir.Version:
    flow = Dataflow(ir.Stage(version.indices, version.extents, version.body))
    body, _ = _FaultTolerance(flow, initial).block(version.body, ir.TRUE)
    return replace(version, body=body)


def can_mark(store: ir.Store) -> bool:
    """Whether a point that has failed still has the element to itself."""
    is_shared = store.collides or store.is_atomic
    return store.is_safe and not is_shared and store.buffer.role is not ir.Role.SCRATCH


@dataclass(frozen=True)
class _FaultTolerance:
    flow: Dataflow
    initial: InitialState
    is_open_ended: bool = False
    """Whether data decides when a loop around the code ends. A fault must end it."""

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

    def _statement(self, statement: ir.Statement, sound: ir.Expr) -> _Step:
        flag = ir.Var("is_sound", DType.bool)
        match statement:
            case ir.Check(holds):
                first = replace(statement, condition=ir.select(sound, holds, ir.TRUE))
                return [first, ir.Let(flag, sound & holds)], flag
            case ir.Store() if sound is not ir.TRUE and self._is_marked(statement):
                return self._marking(statement, sound), sound
            case ir.Load() | ir.Store():
                return [replace(statement, where=sound & statement.where)], sound
            case ir.If(condition, then, otherwise, results) if can_fail(statement):
                sides = self._reporting(then, sound), self._reporting(otherwise, sound)
                return [ir.If(condition, *sides, (*results, flag))], flag
            case ir.For():
                return self._for(statement, sound, flag)
            case ir.Loop():
                return self._loop(statement, sound, flag)
        return [ir.map_blocks(statement, lambda b: self.block(b, sound)[0])], sound

    def _is_marked(self, store: ir.Store) -> bool:
        is_blank = store.buffer.root in self.initial.fresh and not store.combine
        needs_value = store.buffer.type.is_float or is_blank
        return bool(store.spare) or (can_mark(store) and needs_value)

    def _marking(self, store: ir.Store, sound: ir.Expr) -> list[ir.Statement]:
        dtype, failed = store.value.type, ~sound
        mark = ir.constant(math.nan if dtype.is_float else 0, dtype)
        value = ir.select(sound, store.value, mark)
        is_target = store.buffer.root is self.initial.target
        keeps = ir.Call(KEEPS, (failed,)) if is_target else ir.FALSE
        if not store.spare or (dtype.is_float and not is_target):
            return [replace(store, value=value, where=store.where & ~keeps)]
        if isinstance(store.spare, ir.Const):
            start = ir.Block(yields=(store.spare,))
        else:
            load = ir.Load.of(store.spare, store.subscripts)
            start = ir.Block.of(load, yields=[load.var])
        chosen = ir.Var(f"new_{store.buffer.name}", dtype)
        starts = keeps if dtype.is_float else failed
        choice = ir.If(starts, start, ir.Block(yields=(value,)), (chosen,))
        return [choice, replace(store, value=chosen)]

    def _lost_term(self, identity: ir.Expr, sound: ir.Expr) -> ir.Expr:
        """It is left out where a NaN could be added to the caller's own values."""
        if not identity.type.is_float:
            return identity
        nan, target = ir.constant(math.nan, identity.type), self.initial.target
        if not target or target in self.initial.fresh:
            return nan
        return ir.select(ir.Call(KEEPS, (~sound,)), identity, nan)

    def _for(self, loop: ir.For, sound: ir.Expr, flag: ir.Var) -> _Step:
        # Bad data can make a loop all but endless, so it ends with the first fault.
        if self.flow.is_data(loop.start, loop.stop):
            if can_fail(loop) and loop.order is not ir.Order.LANES:
                return self._loop(as_loop(loop), sound, flag)
            if can_fail(loop) and not _walks_an_axis(loop):
                return self._in_blocks(loop, sound, flag)
            loop = replace(loop, stop=ir.select(sound, loop.stop, loop.start))
        return self._counted(loop, sound, flag)

    def _in_blocks(self, loop: ir.For, sound: ir.Expr, flag: ir.Var) -> _Step:
        """Lanes cannot leave a loop, but one over blocks of its iterations can end."""
        first, last = (ir.index(f"{loop.index.name}_{e}") for e in ("start", "stop"))
        left = ir.trip_count(ir.Range(loop.index, first, loop.stop))
        own = tuple(replace(var) for var in loop.carried)
        block = replace(loop, start=first, stop=last, carried=own)
        is_sound = ir.Var("is_sound", DType.bool)
        inner = replace(self, is_open_ended=True)
        work, after = inner._counted(block, ir.TRUE, is_sound)
        builder = ir.Builder()
        totals = ir.combine_parts(builder, loop, (loop.carried, own), ir.call)
        ending = ir.Let(last, first + ir.minimum(left, _BLOCK))
        statements = ending, *work, *builder.statements
        body = ir.Block(statements, (last, *totals, after))
        test = ir.Block(yields=(flag & (first < loop.stop),))
        carried = first, *loop.carried, flag
        initial = loop.start, *loop.initial, sound
        return [ir.Loop(carried, initial, test, body)], flag

    def _counted(self, loop: ir.For, sound: ir.Expr, flag: ir.Var) -> _Step:
        is_ordered = loop.order is ir.Order.SEQUENTIAL and not loop.combine
        if is_ordered and (loop.carried or self.is_open_ended) and can_fail(loop):
            body = self._reporting(loop.body, flag)
            carried, initial = (*loop.carried, flag), (*loop.initial, sound)
            return [replace(loop, body=body, carried=carried, initial=initial)], flag
        body, after = self.block(loop.body, sound)
        if loop.combine and can_fail(loop):
            lost = (self._lost_term(identity, after) for identity in loop.initial)
            terms = map(partial(ir.select, after), body.yields, lost)
            body = replace(body, yields=tuple(terms))
        if self.is_open_ended and can_fail(loop):
            each = ir.Var("is_each_sound", DType.bool)
            body = replace(body, yields=(*body.yields, after))
            totals, ways = (*loop.carried, each), (*loop.combine, builtins.MIN)
            checked = ir.reduction(loop.range, body, totals, *ways)
            checked = replace(checked, order=loop.order)
            return [checked, ir.Let(flag, sound & each)], flag
        return [replace(loop, body=body)], sound

    def _loop(self, loop: ir.Loop, sound: ir.Expr, flag: ir.Var) -> _Step:
        if sound is ir.TRUE and not can_fail(loop):
            return [loop], sound
        if can_fail(*loop.test.statements):
            loop = _move_test_inside(loop)
        test, _ = self.block(loop.test, flag)
        test = replace(test, yields=(flag & test.yields[0],))
        body = replace(self, is_open_ended=True)._reporting(loop.body, ir.TRUE)
        carried, initial = (*loop.carried, flag), (*loop.initial, sound)
        return [ir.Loop(carried, initial, test, body)], flag


def _walks_an_axis(loop: ir.For) -> bool:
    """Whether its index is a subscript that is proved in range, so that it ends."""
    body = loop.body.statements
    shown = (value for check in ir.find(ir.Check, loop) for value in check.values)
    is_used = any(isinstance(s, ir.Access) and loop.index in s.subscripts for s in body)
    return is_used and loop.index not in shown


def _move_test_inside(loop: ir.Loop) -> ir.Loop:
    """The same loop with its test in its body, from where a fault can be handed on."""
    goes_on = ir.Var("goes_on", DType.bool)
    results = tuple(ir.Var(var.name, var.type) for var in loop.carried)
    (again,) = loop.test.yields
    chosen = ir.If(again, loop.body, ir.Block((), loop.carried), results)
    body = ir.Block((*loop.test.statements, chosen), (*results, again))
    test = ir.Block((), (goes_on,))
    return ir.Loop((*loop.carried, goes_on), (*loop.initial, ir.TRUE), test, body)
