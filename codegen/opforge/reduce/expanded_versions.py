"""Notices at the call that an index tensor is expanded, and so picks whole rows.

An axis is run as two loops, whose indices add up to its own. The index tensor is read
at the first. If its stride is zero the second takes every iteration, and else the
first.
"""

from __future__ import annotations

from dataclasses import dataclass

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.analysis.expanded_indices import Readers, readers


@dataclass(frozen=True)
class Expansion(Readers):
    keys: ir.Var
    row: ir.Var

    def loops(self, start: ir.Expr, stop: ir.Expr) -> tuple[ir.Range, ir.Range]:
        """In place of a loop that has at least one iteration."""
        last = ir.select(self.is_expanded, start + 1, stop)
        length = ir.select(self.is_expanded, stop - start, ir.ONE)
        return ir.Range(self.keys, start, last), ir.Range(self.row, ir.ZERO, length)

    def applied(self, body: ir.Block) -> ir.Block:
        whole = ir.Let(self.index, self.keys + self.row)
        return ir.Block((whole, *self.reading_at(body, self.keys).statements))


def expansion(stage: ir.Stage, index: ir.Var) -> Expansion | None:
    """For an axis that moves through both the destination and an index tensor."""
    colliding = [store for store in stores(stage) if store.collides]
    if any(index in store.collides for store in colliding):
        return None
    if not (found := readers(stage, index, colliding)):
        return None
    keys, row = (ir.Var(f"{index.name}_{part}", index.type) for part in ("key", "row"))
    return Expansion(index, found.variables, found.is_expanded, keys, row)
