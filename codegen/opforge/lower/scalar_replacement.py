"""Scalar replacement: gives each element of a small local array a variable.

A loop with constant bounds that walks the array is unrolled. Where a subscript is still
not a constant, a load selects among the variables, and a store selects for each.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import accesses, stored_buffers
from opforge.analysis.dataflow import Dataflow
from opforge.ir import builtins
from opforge.lower import bounds

MAX_ELEMENTS = 32
# The statements and selects that a body may gain. A compiler's time grows faster.
_MAX_GROWTH = 1500

_Elements: TypeAlias = dict[tuple[ir.Buffer, int], ir.Expr]
"""What each element holds, by its array and its position in row-major order."""


class _TooLarge(Exception):
    pass


def replace_by_scalars(body: ir.Block, has_derivatives: bool) -> ir.Block:
    """Where the code would grow too much, the largest arrays stay in memory."""
    inner = (b for statement in ir.walk(body) for b in ir.blocks(statement))
    arrays = sorted((a for block in inner for a in _candidates(block, body)), key=_size)
    budget = _MAX_GROWTH + sum(1 for _ in ir.walk(body))
    while arrays:
        with suppress(_TooLarge):
            return _Replacer(arrays, budget, has_derivatives).block(body)
        arrays = [array for array in arrays if _size(array) < _size(arrays[-1])]
    return body


def _size(array: ir.Buffer) -> int:
    """Zero unless it is static."""
    return math.prod(max(int(getattr(n, "value", 0)), 0) for n in array.shape)


def _candidates(block: ir.Block, whole: ir.Block) -> Iterable[ir.Buffer]:
    """The small arrays that a block declares, and keeps to itself."""
    for declared in block.statements:
        if isinstance(declared, ir.Declare):
            array = declared.buffer
            uses = {
                each for each in accesses(*whole.statements) if each.buffer is array
            }
            if (
                0 < _size(array) <= MAX_ELEMENTS
                and uses <= set(accesses(*block.statements))
                and all(_can_carry(each, array) for each in ir.walk(block))
            ):
                yield array


def _can_carry(loop: ir.Statement, array: ir.Buffer) -> bool:
    """A loop in any order carries nothing, so it must unroll if it stores."""
    if isinstance(loop, ir.Loop):
        return array not in stored_buffers(*loop.test.statements)
    if isinstance(loop, ir.For) and loop.order is ir.Order.ANY:
        is_short = _iterations(loop.start, loop.stop) is not None
        return is_short or array not in stored_buffers(loop)
    return True


def _iterations(start: ir.Expr, stop: ir.Expr) -> range | None:
    """Those of a loop that is short enough to unroll."""
    if isinstance(start, ir.Const) and isinstance(stop, ir.Const):
        found = range(int(start.value), int(stop.value))
        return None if found[MAX_ELEMENTS:] else found
    return None


class _Replacer:
    """Copies code, with new variables in each copy of an unrolled loop's body."""

    def __init__(
        self, arrays: Collection[ir.Buffer], budget: int, has_derivatives: bool
    ) -> None:
        self._arrays, self._budget, self._builder = arrays, budget, ir.Builder()
        self._has_derivatives = has_derivatives
        self._values: dict[ir.Var, ir.Expr] = {}
        self._elements: _Elements = {}
        self._buffers: dict[ir.Buffer, ir.Buffer] = {}
        """The current copy of each local array that stays in memory."""
        self._copies = 0
        """How many of the enclosing loops are being unrolled."""

    def block(
        self, block: ir.Block, also: Iterable[tuple[ir.Buffer, int]] = ()
    ) -> ir.Block:
        """It `also` yields some elements. Its stores are otherwise forgotten."""
        before = dict(self._elements)
        with self._builder.block() as statements:
            yields = *self._inline(block), *(self._elements[each] for each in also)
        self._elements = before
        return ir.Block(tuple(statements), yields)

    def _inline(self, block: ir.Block) -> list[ir.Expr]:
        for statement in block.statements:
            self._spend(1)
            self._statement(statement)
        return list(map(self._expr, block.yields))

    def _spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise _TooLarge

    def _expr(self, expr: ir.Expr) -> ir.Expr:
        """Folds integers and conditions, so that subscripts become constants."""
        if isinstance(expr, ir.Var):
            return self._values.get(expr, expr)
        match new := ir.map_operands(expr, self._expr):
            case ir.Call(builtin, operands) if not new.type.is_float:
                return ir.call(builtin, *operands)
            case ir.Cast(ir.Const() as operand, to) if not operand.type.is_float:
                return ir.cast(operand, to)
            case ir.Select():
                return ir.select(*ir.operands(new))
        return new

    def _define(self, var: ir.Var) -> ir.Var:
        own = self._values[var] = replace(var) if self._copies else var
        return own

    def _assign(self, variables: Sequence[ir.Var], values: Sequence[ir.Expr]) -> None:
        for var, value in zip(variables, values, strict=True):
            self._values[var] = self._builder.bind(value, var.name)

    def _statement(self, old: ir.Statement) -> None:
        match old:
            case ir.Declare(array) if array in self._arrays:
                zero = ir.constant(0, array.type)
                self._elements |= {(array, at): zero for at in range(_size(array))}
            case ir.Load(var, array) if array in self._arrays:
                self._assign([var], [self._read(array, self._position(old))])
            case ir.Store(array) if array in self._arrays:
                self._store(old)
            case ir.Let(var, value) if self._copies:
                self._assign([var], [self._expr(value)])
            case ir.If():
                self._branch(old)
            case ir.For() if (indices := self._unrolled(old)) is not None:
                self._unroll(old, indices)
            case ir.For() | ir.Loop():
                self._loop(old)
            case _:
                self._copy(old)

    def _copy(self, old: ir.Statement) -> None:
        new = ir.map_statement(old, self._expr, self.block)
        if isinstance(new, ir.Declare) and self._copies:
            self._buffers[new.buffer] = replace(new.buffer, shape=new.sizes)
        if isinstance(new, ir.Declare | ir.Access) and new.buffer in self._buffers:
            new = replace(new, buffer=self._buffers[new.buffer])
        if not (isinstance(new, ir.Check) and ir.known(new.condition)):
            self._builder.emit(ir.map_definitions(new, self._define))

    def _position(self, access: ir.Access) -> ir.Expr:
        for check in bounds.checks(access):
            self._copy(check)
        position = self._expr(ir.linearize(access.subscripts, access.buffer.shape))
        if not isinstance(position, ir.Const):
            # Reversing one select passes on the adjoints of all the elements.
            is_active = self._has_derivatives and access.buffer.type.is_float
            self._spend(_size(access.buffer) ** (2 if is_active else 1))
        return self._builder.bind(position, "position")

    def _read(self, array: ir.Buffer, position: ir.Expr) -> ir.Expr:
        value = self._elements[array, 0]
        for at in range(1, _size(array)):
            value = ir.select(ir.equal(position, at), self._elements[array, at], value)
        return value

    def _store(self, store: ir.Store) -> None:
        array, bind = store.buffer, self._builder.bind
        position, value = self._position(store), self._expr(store.value)
        if store.combine:
            step = builtins.reduction_step(store.combine, array.type)
            value = ir.call(step, self._read(array, position), value)
        value = bind(value, array.name)
        for at in range(_size(array)):
            new = ir.select(ir.equal(position, at), value, self._elements[array, at])
            self._elements[array, at] = bind(new, f"{array.name}_{at}")

    def _changed(self, statement: ir.Statement) -> dict[tuple[ir.Buffer, int], ir.Var]:
        """A new variable for each element that a branch or a loop may store into."""
        stored = stored_buffers(statement)
        return {
            (array, at): ir.Var(f"{array.name}_{at}", array.type)
            for array, at in self._elements
            if array in stored and not _declares(statement, array)
        }

    def _branch(self, branch: ir.If) -> None:
        condition = self._expr(branch.condition)
        if (holds := ir.known(condition)) is not None:
            taken = branch.then if holds else branch.otherwise
            return self._assign(branch.results, self._inline(taken))
        changed = self._changed(branch)
        then, otherwise = (self.block(side, changed) for side in ir.blocks(branch))
        own = len(branch.results)
        results = dict(enumerate(map(self._define, branch.results)))
        for at, (element, var) in enumerate(changed.items(), start=own):
            if not then.yields[at] is otherwise.yields[at] is self._elements[element]:
                self._elements[element] = results[at] = var
        then, otherwise = (
            replace(side, yields=tuple(side.yields[at] for at in results))
            for side in (then, otherwise)
        )
        self._builder.emit(ir.If(condition, then, otherwise, tuple(results.values())))

    def _unrolled(self, loop: ir.For) -> range | None:
        indices = _iterations(self._expr(loop.start), self._expr(loop.stop))
        if indices is None or (loop.order is ir.Order.ANY and self._changed(loop)):
            return indices
        flow = Dataflow(loop)
        walks = any(
            loop.index in flow.sources(subscript) and not flow.is_data(subscript)
            for each in accesses(loop)
            if each.buffer in self._arrays and not _declares(loop, each.buffer)
            for subscript in each.subscripts
        )
        return indices if walks else None

    def _unroll(self, loop: ir.For, indices: range) -> None:
        loop = ir.as_recurrence(loop) if loop.combine else loop
        self._assign(loop.carried, list(map(self._expr, loop.initial)))
        self._copies += 1
        for index in indices:
            self._values[loop.index] = ir.integer(index)
            self._assign(loop.carried, self._inline(loop.body))
        self._copies -= 1

    def _loop(self, loop: ir.For | ir.Loop) -> None:
        changed = self._changed(loop)
        first = (self._elements[element] for element in changed)
        initial = *map(self._expr, loop.initial), *first
        carried = *map(self._define, loop.carried), *changed.values()
        self._elements |= changed
        if isinstance(loop, ir.For):
            start, stop = self._expr(loop.start), self._expr(loop.stop)
            loop = replace(loop, index=self._define(loop.index), start=start, stop=stop)
        else:
            if loop.over:
                start, stop, step = map(self._expr, loop.over)
                loop = replace(loop, over=(start, stop, step))
            loop = replace(loop, test=self.block(loop.test))
        body = self.block(loop.body, changed)
        self._builder.emit(replace(loop, body=body, carried=carried, initial=initial))


def _declares(statement: ir.Statement, array: ir.Buffer) -> bool:
    return any(each.buffer is array for each in ir.find(ir.Declare, statement))
