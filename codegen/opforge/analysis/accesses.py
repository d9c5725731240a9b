"""Where each load and store stands: in which loops, and under which conditions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from opforge import ir
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.index_math import ZERO, add, in_range, less, subtract, trip_count


@dataclass(frozen=True)
class Range:
    index: ir.Var
    start: ir.Expr
    stop: ir.Expr

    @property
    def trip_count(self) -> ir.Expr:
        return trip_count(self.start, self.stop)


@dataclass(frozen=True, eq=False)
class Step:
    """One step inward: past some statements, and into a block of the next."""

    before: tuple[ir.Statement, ...]
    statement: ir.Statement
    side: int = 0

    @cached_property
    def ranges(self) -> list[Range]:
        return ranges(self.statement)

    @cached_property
    def conditions(self) -> list[ir.Expr]:
        checked = [s.condition for s in self.before if isinstance(s, ir.Check)]
        return checked + entered(self.statement, self.side)


@dataclass(frozen=True, eq=False)
class Site:
    access: ir.Access
    path: tuple[Step, ...]
    """From the outermost block. The last step is to the access itself."""

    @property
    def ranges(self) -> list[Range]:
        return [found for step in self.path for found in step.ranges]

    @property
    def conditions(self) -> list[ir.Expr]:
        return [condition for step in self.path for condition in step.conditions]

    def is_inside(self, statement: ir.Statement) -> bool:
        return any(step.statement is statement for step in self.path)

    def steps_from(self, statement: ir.Statement) -> tuple[Step, ...]:
        return self.path[[step.statement for step in self.path].index(statement) :]


def ranges(statement: ir.Statement) -> list[Range]:
    if isinstance(statement, ir.Stage):
        pairs = zip(statement.indices, statement.extents, strict=True)
        return [Range(index, ZERO, extent) for index, extent in pairs]
    if isinstance(statement, ir.For):
        return [Range(statement.index, statement.start, statement.stop)]
    return []


def digits(
    number: ir.Expr,
    loops: Sequence[Range],
    divide: builtins.Builtin = builtins.FLOOR_DIVIDE,
    modulo: builtins.Builtin = builtins.MODULO,
) -> dict[ir.Var, ir.Expr]:
    """The indices of a nest of loops, in the iteration that has this number."""
    found = {}
    for loop in reversed(loops[1:]):
        size = subtract(loop.stop, loop.start)
        found[loop.index] = add(loop.start, build.call(modulo, number, size))
        number = build.call(divide, number, size)
    return found | {loop.index: add(loop.start, number) for loop in loops[:1]}


def entered(statement: ir.Statement, side: int = 0) -> list[ir.Expr]:
    """What holds inside one of a statement's blocks."""
    if isinstance(statement, ir.If):
        return [build.negation(statement.condition) if side else statement.condition]
    if isinstance(statement, ir.Loop):
        return list(statement.test.yields) if side else []
    return [
        condition
        for r in ranges(statement)
        for condition in (less(r.start, r.stop), in_range(r.index, r.start, r.stop))
    ]


def sites(block: ir.Block, path: tuple[Step, ...] = ()) -> Iterator[Site]:
    for position, statement in enumerate(block.statements):
        if isinstance(statement, ir.Access):
            yield Site(statement, (*path, Step(block.statements[:position], statement)))
        for side, inner in enumerate(ir.blocks(statement)):
            step = Step(block.statements[:position], statement, side)
            yield from sites(inner, (*path, step))


def stores(*statements: ir.Statement) -> list[ir.Store]:
    return [s for s in ir.within(*statements) if isinstance(s, ir.Store)]


def loads(*statements: ir.Statement) -> list[ir.Load]:
    return [s for s in ir.within(*statements) if isinstance(s, ir.Load)]


def accesses(*statements: ir.Statement) -> list[ir.Access]:
    return [s for s in ir.within(*statements) if isinstance(s, ir.Access)]


def can_fail(*statements: ir.Statement) -> bool:
    return any(isinstance(inner, ir.Check) for inner in ir.within(*statements))


class Dependence:
    """What a stage's values are computed from: indices, loads and what loops carry."""

    def __init__(self, stage: ir.Stage) -> None:
        self.definitions = {v: s for s in ir.within(stage) for v in ir.introduced(s)}
        self.ranges = {r.index: r for s in ir.within(stage) for r in ranges(s)}
        self._sources: dict[ir.Var, frozenset[ir.Var]] = {}
        self._sampled: dict[ir.Var, bool] = {}

    def is_host(self, *values: ir.Expr) -> bool:
        return self.definitions.keys().isdisjoint(ir.variables(*values))

    def is_fixed(self, index: ir.Var) -> bool:
        """Whether the host knows the bounds of an index."""
        found = self.ranges.get(index)
        return found is not None and self.is_host(found.start, found.stop)

    def is_data(self, *values: ir.Expr) -> bool:
        return not self.sources(*values) <= self.ranges.keys()

    def is_sampled(self, subscript: ir.Expr) -> bool:
        """Whether it is rounded from a float that data decides: a coordinate."""
        if subscript.type.is_float:
            return self.is_data(subscript)
        if not isinstance(subscript, ir.Var):
            return any(map(self.is_sampled, ir.operands(subscript)))
        if subscript not in self._sampled:
            let = self.definitions.get(subscript)
            self._sampled[subscript] = isinstance(let, ir.Let) and self.is_sampled(
                let.value
            )
        return self._sampled[subscript]

    def sources(self, *values: ir.Expr) -> frozenset[ir.Var]:
        return frozenset().union(*map(self._of, ir.variables(*values)))

    def _of(self, var: ir.Var) -> frozenset[ir.Var]:
        if var not in self._sources:
            match self.definitions.get(var):
                case None:
                    found = frozenset[ir.Var]()
                case ir.Let(_, value):
                    found = self.sources(value)
                case ir.If(condition, then, otherwise, results):
                    at = results.index(var)
                    found = self.sources(
                        condition, then.yields[at], otherwise.yields[at]
                    )
                case _ if var in self.ranges:
                    found = frozenset([var])
                case other:
                    found = self.sources(*ir.free_variables(ir.Block((other,)))) | {var}
            self._sources[var] = found
        return self._sources[var]
