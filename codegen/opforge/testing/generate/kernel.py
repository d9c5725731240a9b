"""Draws the arguments of a shaped kernel, by reading its declarations backward."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from opforge import ir
from opforge.ir import builtins
from opforge.ir.interpreter import CheckFailed, Machine, fact
from opforge.ir.numbers import Number
from opforge.ir.programs import Program
from opforge.spec.dtypes import DType
from opforge.testing.generate import domains
from opforge.testing.generate.arguments import Profile, Recipe, Sampler
from opforge.testing.generate.domains import Between, Domain
from opforge.testing.op_under_test import Invalid, OpUnderTest
from opforge.testing.oracle.axes import Axes, meeting

_LONGEST_AXIS = 1 << 24
_LONGEST_HOST_LOOP = 10_000


class _NeedsData(Exception):
    pass


@dataclass(frozen=True)
class _Outline:
    """The top of a body."""

    arguments: dict[str, ir.Declare]
    definitions: dict[ir.Var, ir.Statement]
    """Of the variables that read no tensor themselves."""
    checks: list[ir.Statement]
    sources: dict[tuple[int, Any], ir.Let | ir.Expr]
    """For each axis of an argument, the size that it binds, or what it must equal."""
    fixed: dict[str, Number]
    within: set[tuple[int, int]]


@cache
def _outline(program: Program) -> _Outline:
    found = _Outline({}, {}, [], {}, {}, set())
    for statement in program.body.statements:
        inner = list(ir.within(statement))
        if not any(isinstance(s, ir.Access) for s in inner):
            found.definitions.update(dict.fromkeys(ir.defined(statement), statement))
            if any(isinstance(s, ir.Check) for s in inner):
                found.checks.append(statement)
        match statement:
            case ir.Declare(buffer) if buffer.base:
                pairs = zip(buffer.groups, buffer.base.groups, strict=True)
                found.within.update((a.number, b.number) for a, b in pairs if a and b)
            case ir.Declare(buffer) if buffer.role is ir.Role.ARGUMENT:
                found.arguments[buffer.name] = statement
            case ir.Assumption(ir.Call(_, (ir.Var(name), ir.Const(value)))):
                found.fixed[name] = value
            case ir.Let(var, value) if var in program.sizes:
                for read in _reads(ir.Field.SIZE, value):
                    found.sources[read.position, read.detail] = statement
            case ir.Check(ir.Call(builtins.EQUAL, (ir.Read() as read, size))):
                if read.field is ir.Field.SIZE:
                    found.sources[read.position, read.detail] = size
    for read in _reads(ir.Field.WITHIN, *ir.all_expressions(program.body)):
        assert isinstance(read.detail, int)
        found.within.add((read.position, read.detail))
    return found


def _reads(field: ir.Field, *values: ir.Expr) -> list[ir.Read]:
    every = ir.subexpressions(*values)
    return [e for e in every if isinstance(e, ir.Read) and e.field is field]


class _LazyHostInterpreter(Machine):
    """Runs a statement of the top of the body when something needs its variables."""

    def __init__(self, outline: _Outline, read: Callable[[ir.Read], Any]) -> None:
        super().__init__((), {})
        self._outline = outline
        self._reader = read
        self._steps = 0

    def run(self, statement: ir.Statement) -> None:
        self._statement(statement)

    def integer(self, value: ir.Expr) -> int:
        return int(self._evaluate(value))

    def _statement(self, statement: ir.Statement) -> None:
        self._steps += 1
        if isinstance(statement, ir.For) or self._steps > _LONGEST_HOST_LOOP:
            raise _NeedsData
        super()._statement(statement)

    def _evaluate(self, expr: ir.Expr) -> Number:
        if isinstance(expr, ir.Var) and expr not in self._values:
            if expr not in self._outline.definitions:
                raise _NeedsData
            self._statement(self._outline.definitions[expr])
        return super()._evaluate(expr)

    def _read(self, read: ir.Read) -> Any:
        return self._reader(read)


class KernelSampler(Sampler):
    def __init__(self, subject: OpUnderTest, recipe: Recipe) -> None:
        super().__init__(subject, recipe)
        assert isinstance(recipe.variant.code, Program)
        self._program = recipe.variant.code
        self._outline = _outline(self._program)
        self._host = _LazyHostInterpreter(self._outline, self._read)
        self._axes = Axes()
        self._lengths: dict[tuple[int, Any], int] = {}
        self._names = list(self._parameters)
        self._groups = {
            group.name: group
            for declared in self._outline.arguments.values()
            for group in declared.buffer.groups
            if group
        }

    def screen(self) -> tuple[int, Invalid | None]:
        passed = 0
        try:
            for name in self._outline.arguments:
                self._bind_groups(name)
            for statement in self._outline.checks:
                try:
                    self._host.run(statement)
                except _NeedsData:
                    continue
                passed += 1
            for name in self._outline.arguments:
                self._shape(name)
        except (CheckFailed, Invalid) as error:
            return passed, Invalid(str(error))
        return passed, None

    def value(self, name: str) -> Any:
        if name in self._groups:
            self._bind_groups(self._owner(self._groups[name]))
            return self._axes.groups[self._groups[name].number]
        return self._outline.fixed.get(name) or super().value(name)

    def _has(self, name: str) -> bool:
        return super()._has(name) or any(v.name == name for v in self._program.sizes)

    def _is_group(self, name: str) -> bool:
        return name in self._groups

    def _dtype(self, name: str) -> DType:
        return self.recipe.variant.dtypes[name]

    def _likely(self, name: str, dtype: DType) -> list[Domain]:
        usual, limits = super()._likely(name, dtype), []
        for length in self.inferred.limits.get(name, ()):
            try:
                limits.append(self._host.integer(length))
            except _NeedsData:
                usual = [Between(0, 6), *usual]
        if dtype is DType.bool or not limits:
            return usual
        limit = min(limits)
        if dtype.is_float:
            return [Between(0, limit * 0.99), *usual]
        own = [*domains.positions(limit), *domains.offsets(limit)]
        return [*(own[3:] + own[:3] if name in self.inferred.bounds else own), *usual]

    def _owner(self, group: ir.Group) -> str:
        declarations = self._outline.arguments.items()
        return next(name for name, d in declarations if group in d.buffer.groups)

    def _places(self, name: str) -> list[int | None]:
        places = self._outline.arguments[name].places
        return [self._integer(place) if place else None for place in places]

    def _integer(self, value: ir.Expr) -> int:
        try:
            return self._host.integer(value)
        except CheckFailed as error:
            raise Invalid(str(error)) from None
        except _NeedsData:
            raise Invalid("an argument's shape depends on data") from None

    def _shape(self, name: str) -> tuple[int, ...]:
        self._bind_groups(name)
        buffer, places = self._outline.arguments[name].buffer, self._places(name)
        lengths = [self._length(buffer.slot, at) for at in range(len(buffer.shape))]
        if min(lengths, default=0) < 0 or math.prod(lengths) > _LONGEST_AXIS:
            raise Invalid(f"{name} cannot have the sizes {lengths}")
        shape = self._axes.create(buffer, places, lengths).shape
        has_place = any(place is not None for place in places)
        if self.recipe.profile is Profile.SCALAR and has_place and shape == (1,):
            self._axes.as_scalar(buffer)
            return ()
        return shape

    def _bind_groups(self, name: str) -> None:
        buffer = self._outline.arguments[name].buffer
        if not self._axes.new_groups(buffer):
            return
        for owner in map(self._owner, filter(None, buffer.groups)):
            if owner != name:
                self._bind_groups(owner)
        new, places = self._axes.new_groups(buffer), self._places(name)
        counts, ranks = self._axes.counts(buffer), dict[int, int]()
        if len(new) == 2:
            at, place = meeting(new, places)
            if place >= 0:
                ranks[new[0]] = max(place - sum(counts[:at]), 0)
            else:
                ranks[new[1]] = max(-place - sum(counts[at:]), 0)
        needed = max(
            (p + 1 if p >= 0 else -p for p in places if p is not None), default=0
        )
        least = needed - sum(counts) - sum(ranks.values())
        for at in new:
            group = buffer.groups[at]
            assert group
            self._axes.groups[group.number] = self._sizes(group, ranks.get(at), least)

    def _sizes(self, group: ir.Group, rank: int | None, least: int) -> tuple[int, ...]:
        if group.name in self.recipe.rules:
            stated = super().value(group.name)
            if not isinstance(stated, list) or any(type(n) is not int for n in stated):
                raise self._misfit(group.name, "a group takes a list of sizes")
            return tuple(stated)
        within, own = self._outline.within, group.number
        for other, sizes in self._axes.groups.items():
            step = ((other, own) in within) - ((own, other) in within)
            if step or (own, other) in within:
                random = self._random(group.name)
                return tuple(
                    max(n + step * random.randrange(2), min(n, 1)) for n in sizes
                )
        return self.group(group.name, rank, least)

    def _length(self, slot: int, axis: Any) -> int:
        if (slot, axis) not in self._lengths:
            name = self._names[slot]
            group = self._outline.arguments[name].buffer.groups[axis]
            source = self._outline.sources.get((slot, axis))
            if group:
                length = math.prod(self.value(group.name))
            elif isinstance(source, ir.Let):
                length = self._solved(source, (slot, axis))
            else:
                assert source
                length = self._integer(source)
            self._lengths[slot, axis] = length
        return self._lengths[slot, axis]

    def _solved(self, binding: ir.Let, axis: tuple[int, Any]) -> int:
        """The length that gives a size its value. The one rises with the other."""
        wanted = self.value(binding.var.name)
        if type(wanted) is not int:
            raise self._misfit(binding.var.name, f"{wanted!r} is no value for a size")

        def size_at(length: int) -> int:
            self._lengths[axis] = length
            return self._integer(binding.value)

        if isinstance(binding.value, ir.Read):
            return wanted
        return bisect.bisect_left(range(_LONGEST_AXIS), wanted, key=size_at)

    def _read(self, read: ir.Read) -> Any:
        if read.field is ir.Field.SIZE:
            return self._length(read.position, read.detail)
        if read.field is ir.Field.WITHIN:
            assert isinstance(read.detail, int)
            return self._axes.is_within(read.position, read.detail)
        value = self.value(self._names[read.position])
        try:
            return 0 if value is None else fact(read, value)
        except IndexError:
            raise Invalid(f"{self._names[read.position]} is too short") from None
