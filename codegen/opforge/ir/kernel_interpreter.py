"""Runs a shaped kernel in order, on Python numbers. This is what it means.

As in the IR, a group of axes is one axis, and `@` has put each axis in its place.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from opforge import ir
from opforge.ir.builtins import Builtin
from opforge.ir.interpreter import CheckFailed, Machine
from opforge.ir.numbers import Number
from opforge.ir.programs import IS_SAVING, Program
from opforge.spec.dtypes import DType

Position = tuple[int, ...]


class OutOfRange(Exception):
    """A subscript is outside its axis."""


class Unwritten(Exception):
    """An element is read before it has a value."""


@dataclass
class Array:
    shape: tuple[int, ...]
    elements: dict[Position, Number] = field(default_factory=dict)
    """Those that have a value."""

    @staticmethod
    def of(shape: Sequence[int], values: Iterable[Number]) -> Array:
        positions = Array(tuple(shape)).positions()
        return Array(tuple(shape), dict(zip(positions, values, strict=True)))

    def positions(self) -> Iterable[Position]:
        return product(*map(range, self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def flat(self) -> list[Number | None]:
        return list(map(self.elements.get, self.positions()))


def run(program: Program, arguments: Sequence[Any]) -> dict[str, Array]:
    """The results and the written arguments by name. A tensor is an `Array`."""
    machine = ShapedMachine(arguments)
    machine.block(program.body)
    return machine.results()


class ShapedMachine(Machine):
    is_saving = False
    """Whether the residuals are stored, and count as results."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__(arguments, {})
        self._arrays: dict[ir.Buffer, Array] = {}
        self._groups: dict[int, int] = {}

    def results(self) -> dict[str, Array]:
        return {
            buffer.name: array
            for buffer, array in self._arrays.items()
            if buffer.role is ir.Role.RESULT or buffer.is_written
            if self.is_saving or not buffer.is_residual
        }

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Declare(buffer):
                if not buffer.base:
                    self._declare(statement)
            case ir.Load(var, _, _, where) if self._evaluate(where):
                self._values[var] = self._load(statement)
            case ir.Load(var):
                self._values[var] = self._evaluate(ir.Undefined(var.type))
            case ir.Store(buffer, _, value, combine):
                if self._evaluate(statement.where):
                    new = self._evaluate(value)
                    if combine:
                        old = self._load(statement)
                        new = self._accumulate(combine, [old, new], buffer.type)
                    self._arrays[buffer.root].elements[self._position(statement)] = new
            case ir.For():
                self._for(statement)
            case _:
                super()._statement(statement)

    def _declare(self, declared: ir.Declare) -> None:
        buffer, start = declared.buffer, declared.start
        if buffer.role is ir.Role.ARGUMENT:
            array = self._arguments[buffer.slot]
            for group, size in zip(buffer.groups, array.shape, strict=True):
                if group and self._groups.setdefault(group.number, size) != size:
                    raise CheckFailed(f"{buffer.name} must have shape {declared.text}")
        else:
            array = Array(self._integers(declared.sizes[: len(buffer.shape)]))
        self._arrays[buffer] = array
        if isinstance(start, ir.Buffer):
            for position, value in self._arrays[start].elements.items():
                copied = ir.Cast(ir.Const(value, start.type), buffer.type)
                array.elements[position] = self._evaluate(copied)
        elif start:
            array.elements = dict.fromkeys(array.positions(), self._evaluate(start))

    def _for(self, loop: ir.For) -> None:
        loop = ir.as_recurrence(loop) if ir.MASS in loop.combine else loop
        self._assign(loop.carried, [self._evaluate(expr) for expr in loop.initial])
        for index in self._iterations(loop):
            self._values[loop.index] = index
            yielded = self.block(loop.body)
            following = self._combine(loop, yielded) if loop.combine else yielded
            self._assign(loop.carried, following)

    def _combine(self, loop: ir.For, terms: list[Number]) -> list[Number]:
        totals: list[Number] = []
        rivals = both = [[self._values[var] for var in loop.carried], terms]
        for at, (way, var) in enumerate(zip(loop.combine, loop.carried, strict=True)):
            if way is ir.WINNER:
                best = totals[-1]
                rivals = [
                    r for r in rivals if r[at - 1] == best or math.isnan(r[at - 1])
                ]
                totals.append(min(rival[at] for rival in rivals))
            else:
                rivals = both
                totals.append(self._accumulate(way, [r[at] for r in both], var.type))
        return totals

    def _accumulate(self, way: Builtin, terms: list[Number], dtype: DType) -> Number:
        return way.evaluate(terms, dtype)

    def _iterations(self, loop: ir.For) -> Sequence[int]:
        return range(*self._integers((loop.start, loop.stop)))

    def _integers(self, values: Iterable[ir.Expr]) -> Position:
        return tuple(int(self._evaluate(value)) for value in values)

    def _position(self, access: ir.Access) -> Position:
        position = self._integers(access.subscripts)
        shape = self._arrays[access.buffer.root].shape
        if not all(0 <= at < size for at, size in zip(position, shape, strict=True)):
            raise OutOfRange(f"{access.buffer.name} has no element {list(position)}")
        return position

    def _load(self, access: ir.Access) -> Number:
        elements = self._arrays[access.buffer.root].elements
        if (position := self._position(access)) not in elements:
            raise Unwritten(f"{access.buffer.name}{list(position)} has no value yet")
        return elements[position]

    def _read(self, read: ir.Read) -> Any:
        if read.field is ir.Field.SIZE:
            return self._arguments[read.position].shape[read.detail]
        if read is IS_SAVING:
            return self.is_saving
        if read.field is ir.Field.WITHIN:
            assert isinstance(read.detail, int)
            return self._groups[read.position] <= self._groups[read.detail]
        return super()._read(read)
