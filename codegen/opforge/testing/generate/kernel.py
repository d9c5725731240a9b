"""Draws the arguments of a shaped kernel, by reading its declarations backward."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from opforge import ir
from opforge.analysis.accesses import sites
from opforge.ir import builtins
from opforge.ir.interpreter import CheckFailed, Machine, fact
from opforge.ir.numbers import Number
from opforge.ir.programs import Program
from opforge.spec.dtypes import DType
from opforge.testing.generate import domains
from opforge.testing.generate.arguments import Profile, Recipe, Sampler
from opforge.testing.generate.domains import Between, Domain
from opforge.testing.oracle.axes import Axes, meeting
from opforge.testing.outcomes import Invalid

_LONGEST_AXIS = 1 << 24
_LONGEST_HOST_LOOP = 10_000


class _NeedsData(Invalid):
    """The host alone cannot compute a value."""


class _Outline:
    """The top of a body."""

    def __init__(self, program: Program) -> None:
        self.body = program.body.statements
        self.arguments: dict[str, ir.Declare] = {}
        self.groups: dict[str, tuple[ir.Group, str]] = {}
        """Each with the first argument that has it."""
        self.definitions: dict[ir.Var, ir.Statement] = {}
        """Of the variables that read no tensor themselves."""
        self.checks: list[ir.Statement] = []
        self.sources: dict[tuple[int, Any], ir.Let | ir.Expr] = {}
        """For each axis of an argument, the size that it binds, or what it equals."""
        self.fixed: dict[str, Number] = {}
        self.within = set(_reads(ir.Field.WITHIN, *ir.all_expressions(program.body)))
        for statement in self.body:
            if not ir.contains(ir.Access, statement):
                self.definitions |= dict.fromkeys(ir.defined(statement), statement)
                if ir.contains(ir.Check, statement):
                    self.checks.append(statement)
            match statement:
                case ir.Declare(buffer) if buffer.base:
                    pairs = zip(buffer.groups, buffer.base.groups, strict=True)
                    self.within |= {(a.number, b.number) for a, b in pairs if a and b}
                case ir.Declare(buffer) if buffer.role is ir.Role.ARGUMENT:
                    self.arguments[buffer.name] = statement
                    for group in filter(None, buffer.groups):
                        self.groups.setdefault(group.name, (group, buffer.name))
                case ir.Assumption(ir.Call(_, (ir.Var(name), ir.Const(value)))):
                    self.fixed[name] = value
                case ir.Let(var, value) if var in program.sizes:
                    for axis in _reads(ir.Field.SIZE, value):
                        self.sources[axis] = statement
                case ir.Check(ir.Call(builtins.EQUAL, (ir.Read() as read, size))):
                    self.sources |= dict.fromkeys(_reads(ir.Field.SIZE, read), size)


_outline = cache(_Outline)


def _reads(field: ir.Field, *values: ir.Expr) -> list[tuple[int, Any]]:
    reads = (each for each in ir.subexpressions(*values) if isinstance(each, ir.Read))
    return [(read.position, read.detail) for read in reads if read.field is field]


class _LazyHost(Machine):
    """Runs a statement of the top of the body when something needs its variables."""

    def __init__(self, outline: _Outline, read: Callable[[ir.Read], Any]) -> None:
        super().__init__((), {})
        self._definitions = outline.definitions
        self._reader = read
        self._steps = 0

    def integer(self, value: ir.Expr) -> int:
        return int(self._evaluate(value))

    def _statement(self, statement: ir.Statement | None) -> None:
        self._steps += 1
        if isinstance(statement, ir.For | None) or self._steps > _LONGEST_HOST_LOOP:
            raise _NeedsData("an argument's shape depends on data")
        try:
            super()._statement(statement)
        except CheckFailed as error:
            raise Invalid(error) from None

    def _evaluate(self, expr: ir.Expr) -> Number:
        if isinstance(expr, ir.Var) and expr not in self._values:
            self._statement(self._definitions.get(expr))
        return super()._evaluate(expr)

    def _read(self, read: ir.Read) -> Any:
        return self._reader(read)


class KernelSampler(Sampler):
    most_elements: float = _LONGEST_AXIS

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        program = recipe.variant.code
        assert isinstance(program, Program)
        self._outline = _outline(program)
        self._host = _LazyHost(self._outline, self._read)
        self._axes = Axes()
        self._lengths: dict[tuple[int, Any], int] = {}
        self._names = list(self.subject.parameters)
        self._declared = {size.name: False for size in program.sizes}
        self._declared |= dict.fromkeys(self._outline.groups, True)

    def screen(self) -> tuple[int, Invalid | None]:
        passed = 0
        try:
            for name in self._outline.arguments:
                self._bind_groups(name)
            for statement in self._outline.checks:
                with suppress(_NeedsData):
                    self._host.block(ir.Block((statement,)))
                    passed += 1
            for name in self._outline.arguments:
                self._shape(name)
        except Invalid as invalid:
            return passed, invalid
        return passed, None

    def work(self) -> int:
        """The elements that it makes, and the times that it loads and stores."""
        body = self._outline.body
        nests = [[r.stop - r.start for r in site.ranges] for site in sites(*body)]
        nests += [list(declared.sizes) for declared in ir.find(ir.Declare, *body)]
        return sum(math.prod(map(self._trips, nest)) for nest in nests)

    def _trips(self, count: ir.Expr) -> int:
        """One that an index or data decides is taken for the length of an axis."""
        with suppress(_NeedsData):
            return max(self._host.integer(count), 0)
        return self.recipe.length

    def value(self, name: str) -> Any:
        if name in self._outline.groups:
            group, owner = self._outline.groups[name]
            self._bind_groups(owner)
            return self._axes.groups[group.number]
        return self._outline.fixed.get(name) or super().value(name)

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
        # A body may give the values on either side of a subscript's range a meaning.
        positions = [domains.below(limit), Between(-1, limit - 1), Between(0, limit)]
        if name in self.inferred.bounds:
            return [*domains.offsets(limit), *positions, *usual]
        return [*positions, *domains.offsets(limit), *usual]

    def _places(self, name: str) -> list[int | None]:
        places = self._outline.arguments[name].places
        return [self._host.integer(place) if place else None for place in places]

    def _shape(self, name: str) -> tuple[int, ...]:
        self._bind_groups(name)
        buffer, places = self._outline.arguments[name].buffer, self._places(name)
        lengths = [self._length(buffer.slot, at) for at in range(len(buffer.shape))]
        if min(lengths, default=0) < 0 or math.prod(lengths) > self.most_elements:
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
        for group in filter(None, buffer.groups):
            if (owner := self._outline.groups[group.name][1]) != name:
                self._bind_groups(owner)
        new, places = self._axes.new_groups(buffer), self._places(name)
        counts, ranks = self._axes.counts(buffer), dict[int, int]()
        if len(new) == 2:
            at, place = meeting(new, places)
            if place >= 0:
                ranks[new[0]] = max(place - sum(counts[:at]), 0)
            else:
                ranks[new[1]] = max(-place - sum(counts[at:]), 0)
        needed = [p + 1 if p >= 0 else -p for p in places if p is not None]
        least = max(needed, default=0) - sum(counts) - sum(ranks.values())
        for at, each in enumerate(buffer.groups):
            if each and at in new:
                sizes = self._sizes(each, ranks.get(at), least)
                self._axes.groups[each.number] = tuple(sizes)

    def _sizes(self, group: ir.Group, rank: int | None, least: int) -> list[int]:
        if group.name in self.recipe.rules:
            stated = super().value(group.name)
            if not isinstance(stated, list) or any(type(n) is not int for n in stated):
                raise self._misfit(group.name, "a group takes a list of sizes")
            return stated
        within, own = self._outline.within, group.number
        for other, sizes in self._axes.groups.items():
            step = ((other, own) in within) - ((own, other) in within)
            if step or (own, other) in within:
                random = self._random(group.name)
                return [max(n + step * random.randrange(2), min(n, 1)) for n in sizes]
        return self._group(group.name, rank, least)

    def _length(self, slot: int, axis: Any) -> int:
        if (key := (slot, axis)) in self._lengths:
            return self._lengths[key]
        if group := self._outline.arguments[self._names[slot]].buffer.groups[axis]:
            self._lengths[key] = math.prod(self.value(group.name))
        elif isinstance(source := self._outline.sources[key], ir.Let):
            self._lengths[key] = self._solved(source, key)
        else:
            self._lengths[key] = self._host.integer(source)
        return self._lengths[key]

    def _solved(self, binding: ir.Let, axis: tuple[int, Any]) -> int:
        """The length that gives a size its value. The one rises with the other."""
        wanted = self.value(binding.var.name)
        if type(wanted) is not int:
            raise self._misfit(binding.var.name, f"{wanted!r} is no value for a size")

        def size_at(length: int) -> int:
            self._lengths[axis] = length
            return self._host.integer(binding.value)

        if isinstance(binding.value, ir.Read):
            return wanted
        return bisect.bisect_left(
            range(max(_LONGEST_AXIS, 64 * wanted)), wanted, key=size_at
        )

    def _read(self, read: ir.Read) -> Any:
        if read.field is ir.Field.SIZE:
            return self._length(read.position, read.detail)
        if read.field is ir.Field.WITHIN:
            return self._axes.is_within(read.position, read.detail)
        value = self.value(self._names[read.position])
        try:
            return 0 if value is None else fact(read, value)
        except IndexError:
            raise Invalid(f"{self._names[read.position]} is too short") from None
