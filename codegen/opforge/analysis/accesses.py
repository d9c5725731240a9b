"""The loads and stores of some code, and the loops and conditions around each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from opforge import ir


def stores(*statements: ir.Statement) -> list[ir.Store]:
    return ir.find(ir.Store, *statements)


def loads(*statements: ir.Statement) -> list[ir.Load]:
    return ir.find(ir.Load, *statements)


def accesses(*statements: ir.Statement) -> list[ir.Access]:
    return [s for s in ir.within(*statements) if isinstance(s, ir.Access)]


def stored_buffers(*statements: ir.Statement) -> set[ir.Buffer]:
    """A subview counts as its root."""
    return {store.buffer.root for store in stores(*statements)}


def loaded_buffers(*statements: ir.Statement) -> set[ir.Buffer]:
    return {load.buffer.root for load in loads(*statements)}


def can_fail(*statements: ir.Statement) -> bool:
    return ir.contains(ir.Check, *statements)


def has_loop(*statements: ir.Statement) -> bool:
    return ir.contains(ir.For | ir.Loop, *statements)


def lone_store(stage: ir.Stage) -> ir.Store | None:
    """The stage's only store, if a point runs it once at most."""
    store, *others = stores(stage)
    loops = (s for s in ir.walk(stage.body) if isinstance(s, ir.For | ir.Loop))
    return None if others or stores(*loops) else store


def checked(*statements: ir.Statement) -> list[ir.Expr]:
    """What holds once these statements have run without failing."""
    return [s.condition for s in statements if isinstance(s, ir.Check)]


def entered(statement: ir.Statement, side: int = 0) -> list[ir.Expr]:
    """What holds inside one of a statement's blocks."""
    if isinstance(statement, ir.If):
        return [~statement.condition if side else statement.condition]
    if isinstance(statement, ir.Loop):
        return list(statement.test.yields) if side else []
    return [
        condition
        for r in ir.ranges(statement)
        for condition in (r.start < r.stop, ir.in_range(r.index, r.start, r.stop))
    ]


@dataclass(frozen=True, eq=False)
class Step:
    """One step inward: past some statements, and into a block of the next."""

    before: tuple[ir.Statement, ...]
    statement: ir.Statement
    side: int = 0

    @cached_property
    def conditions(self) -> list[ir.Expr]:
        return checked(*self.before) + entered(self.statement, self.side)


@dataclass(frozen=True, eq=False)
class Site:
    access: ir.Access
    path: tuple[Step, ...]
    """From the outermost block. The last step is to the access itself."""

    @cached_property
    def around(self) -> list[ir.Statement]:
        """The statements that hold the access, outermost first."""
        return [step.statement for step in self.path[:-1]]

    @cached_property
    def loops(self) -> tuple[ir.For | ir.Loop, ...]:
        return tuple(s for s in self.around if isinstance(s, ir.For | ir.Loop))

    @cached_property
    def ranges(self) -> list[ir.Range]:
        return [loop for statement in self.around for loop in ir.ranges(statement)]

    @property
    def conditions(self) -> list[ir.Expr]:
        return [condition for step in self.path for condition in step.conditions]

    def steps_from(self, statement: ir.Statement) -> tuple[Step, ...]:
        return self.path[self.around.index(statement) :]


def sites(*statements: ir.Statement, path: tuple[Step, ...] = ()) -> Iterator[Site]:
    for at, statement in enumerate(statements):
        if isinstance(statement, ir.Access):
            yield Site(statement, (*path, Step(statements[:at], statement)))
        for side, inner in enumerate(ir.blocks(statement)):
            step = Step(statements[:at], statement, side)
            yield from sites(*inner.statements, path=(*path, step))


def early_loads(*statements: ir.Statement) -> set[ir.Load]:
    """The loads that no store among these statements can precede.

    Other points of a grid do not count, since a race with them is refused.
    """
    every, stored, found = list(sites(*statements)), set(), set()
    repeated = {
        (loop, site.access.buffer.root)
        for site in every
        for loop in site.loops
        if isinstance(site.access, ir.Store)
        and (isinstance(loop, ir.Loop) or loop.order is not ir.Order.ANY)
    }
    for site in every:
        root = site.access.buffer.root
        if isinstance(site.access, ir.Store):
            stored.add(root)
        elif root not in stored and not any((o, root) in repeated for o in site.loops):
            found.add(site.access)
    return found
