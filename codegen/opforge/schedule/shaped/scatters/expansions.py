"""Notices at the call that an index tensor is expanded, and so picks whole rows.

An axis is run as two loops, whose indices add up to its own. The index tensor is read
at the first. If its stride is zero the second takes every pass, and else the first.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge.lang import builder as build
from opforge.lang import ir
from opforge.schedule.shaped import indices as at
from opforge.schedule.shaped.sites import Dependence, Range, loads, stores
from opforge.schedule.shaped.survey import stride


@dataclass(frozen=True)
class Expansion:
    index: ir.Var
    keys: ir.Var
    row: ir.Var
    is_expanded: ir.Expr
    readers: frozenset[ir.Var]
    """The variables that are loaded from the index tensors."""

    def loops(self, start: ir.Expr, stop: ir.Expr) -> tuple[Range, Range]:
        """In place of a loop that has at least one pass."""
        last = build.select(self.is_expanded, at.add(start, at.ONE), stop)
        length = build.select(self.is_expanded, at.subtract(stop, start), at.ONE)
        return Range(self.keys, start, last), Range(self.row, at.ZERO, length)

    def applied(self, body: ir.Block) -> ir.Block:
        def change(statement: ir.Statement) -> list[ir.Statement]:
            if not isinstance(statement, ir.Load) or statement.var not in self.readers:
                return [statement]
            cell = (self.keys if s is self.index else s for s in statement.subscripts)
            return [replace(statement, subscripts=tuple(cell))]

        whole = ir.Let(self.index, at.add(self.keys, self.row))
        return ir.Block((whole, *ir.rewrite(body, change).statements))


def expansion(stage: ir.Stage, index: ir.Var) -> Expansion | None:
    """For an axis that moves through both the destination and an index tensor."""
    colliding = [store for store in stores(stage) if store.collides]
    if any(index in store.collides for store in colliding):
        return None
    used = Dependence(stage).sources(*(s for c in colliding for s in c.subscripts))
    readers = [
        load
        for load in loads(stage)
        if load.var in used
        and load.buffer.role is ir.Role.ARGUMENT
        and index in load.subscripts
    ]
    if not readers:
        return None
    is_expanded = at.every(
        at.equal(stride(load.buffer, axis), at.ZERO)
        for load in readers
        for axis, subscript in enumerate(load.subscripts)
        if subscript is index
    )
    keys, row = (ir.Var(f"{index.name}_{part}", index.type) for part in ("key", "row"))
    return Expansion(index, keys, row, is_expanded, frozenset(r.var for r in readers))
