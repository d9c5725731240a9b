"""Finds the stores that points of a grid may aim at one element, and refuses a race."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from opforge import ir
from opforge.analysis.accesses import Site, ranges, sites
from opforge.analysis.dependence import shared_indices
from opforge.analysis.symbolic_int import Algebra
from opforge.spec.diagnostics import Diagnostic


@dataclass(frozen=True)
class Collision:
    store: Site
    other: Site
    indices: tuple[ir.Var, ...]
    """Those in which the two points may differ."""


def refuse_races(body: ir.Block, sizes: frozenset[ir.Var]) -> None:
    algebra, everywhere = Algebra.of(body, sizes, wraps=True), list(sites(body))
    for stage in (s for s in ir.walk(body) if isinstance(s, ir.Stage)):
        accumulations(algebra, stage, [s for s in everywhere if s.is_inside(stage)])


def accumulations(
    algebra: Algebra, stage: ir.Stage, own: list[Site]
) -> list[Collision]:
    """A stage's collisions. Any but that of two like accumulations is an error."""
    found = list(collisions(algebra, stage, own))
    for collision in found:
        _refuse_race(collision)
    return found


def collisions(
    algebra: Algebra, stage: ir.Stage, own: list[Site]
) -> Iterator[Collision]:
    grids: list[ir.Statement] = [
        s for s in ir.within(stage) if isinstance(s, ir.For) and s.order is ir.Order.ANY
    ]
    for grid in [stage, *grids]:
        inside = [site for site in own if site.is_inside(grid)]
        for position, store in enumerate(inside):
            if not isinstance(store.access, ir.Store) or not ranges(grid):
                continue
            for at, other in enumerate(inside):
                is_new = at >= position or isinstance(other.access, ir.Load)
                if is_new and other.access.buffer.root is store.access.buffer.root:
                    shared = shared_indices(algebra, store, other, [grid])
                    loose = [
                        r.index
                        for r in ranges(grid)
                        if shared is not None and r.index not in shared
                    ]
                    if loose:
                        yield Collision(store, other, tuple(loose))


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
