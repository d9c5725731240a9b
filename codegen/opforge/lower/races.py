"""Finds the stores that points of a grid may aim at one element, and refuses a race."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from opforge import ir
from opforge.analysis.accesses import Site, sites, stores
from opforge.analysis.dependence import candidate_pairs, shared_indices
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.spec.diagnostics import Diagnostic


@dataclass(frozen=True)
class Collision:
    store: Site
    other: Site
    indices: tuple[ir.Var, ...]
    """Those in which the two points may differ."""


def refuse_races(body: ir.Block, sizes: frozenset[ir.Var]) -> None:
    ints, everywhere = SymbolicInts.of(body, sizes, wraps=True), list(
        sites(*body.statements)
    )
    for stage in ir.find(ir.Stage, *body.statements):
        accumulations(ints, stage, [s for s in everywhere if stage in s.around])


def accumulations(
    ints: SymbolicInts, stage: ir.Stage, own: list[Site]
) -> list[Collision]:
    """A stage's collisions. Any but that of two like accumulations is an error."""
    found = list(collisions(ints, stage, own))
    for collision in found:
        _refuse_race(collision)
    return found


def collisions(
    ints: SymbolicInts, stage: ir.Stage, own: list[Site]
) -> Iterator[Collision]:
    inner = (loop for loop in ir.find(ir.For, stage) if loop.order is ir.Order.ANY)
    grids: list[ir.Statement] = [stage, *inner]
    for grid in filter(ir.ranges, grids):
        inside = [site for site in own if grid in site.around]
        written = stores(*(site.access for site in inside))
        for root in dict.fromkeys(store.buffer.root for store in written):
            alike = [site for site in inside if site.access.buffer.root is root]
            for pair in candidate_pairs(ints, alike):
                store, other = sorted(pair, key=lambda s: isinstance(s.access, ir.Load))
                if isinstance(store.access, ir.Load):
                    continue
                shared = shared_indices(ints, store, other, [grid])
                indices = (r.index for r in ir.ranges(grid) if shared is not None)
                if loose := tuple(i for i in indices if i not in (shared or ())):
                    yield Collision(store, other, loose)


def _refuse_race(collision: Collision) -> None:
    store, other = collision.store.access, collision.other.access
    assert isinstance(store, ir.Store) and store.span
    if isinstance(other, ir.Store) and store.combine and store.combine is other.combine:
        return
    name = store.buffer.name
    points = f"points that differ in '{collision.indices[0].name}'"
    if isinstance(other, ir.Load):
        message = (
            f"{points} may write and read one element of '{name}', in any order; "
            "read it in a later loop, or loop over range()"
        )
    elif store.combine and other.combine:
        message = f"{points} may accumulate into one element of '{name}' in two ways"
    else:
        store = other if store.combine and other.span else store
        message = (
            f"{points} may store into one element of '{name}', which is a race; "
            "accumulate with '+=', or loop over range()"
        )
    assert store.span
    raise Diagnostic(store.span, message)
