"""Finds the stores that points of a grid may aim at one cell.

A plain store of that kind is a mistake. An accumulation becomes a gather if its
subscripts can be inverted. Otherwise it is marked, and left to `strips` or `scatters`.
So it is on the CPU if a cell would have to search for its terms: adding them in order
is several times faster there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from opforge.autodiff.nests import column_sums
from opforge.lang import ir
from opforge.lang.builtins import Target
from opforge.schedule.shaped import gathers, stages
from opforge.schedule.shaped.algebra import Algebra
from opforge.schedule.shaped.overlap import shared_indices
from opforge.schedule.shaped.sites import Site, ranges, sites
from opforge.spec.diagnostics import Mistake


@dataclass(frozen=True)
class Collision:
    store: Site
    other: Site
    indices: tuple[ir.Var, ...]
    """Those in which the two points may differ."""


def resolved(body: ir.Block, sizes: frozenset[ir.Var]) -> dict[Target, ir.Block]:
    """Mostly the same block for both back ends."""
    algebra, everywhere = Algebra.of(body, sizes, wraps=True), list(sites(body))
    taken: list[gathers.Gather] = []

    def resolve(stage: ir.Stage, *, may_search: bool) -> list[ir.Statement]:
        own = [site for site in everywhere if site.is_inside(stage)]
        found = list(collisions(algebra, stage, own))
        for collision in found:
            _refuse_race(collision)
        gathered: list[gathers.Gather] = []
        is_for_strips = {c.store.access for c in found} <= column_sums(
            stage.body
        ).keys()
        for buffer in dict.fromkeys(c.store.access.buffer.root for c in found):
            accesses = [site for site in own if site.access.buffer.root is buffer]
            gather = None if is_for_strips else gathers.gather(algebra, stage, accesses)
            if gather and (may_search or not gather.searches):
                gathered.append(gather)
                found = [c for c in found if c.store not in accesses]
        taken.extend(gathered)
        return [
            *(statement for gather in gathered for statement in gather.ahead),
            gathers.rest(_marked(stage, found), gathered),
            *(gather.stage for gather in gathered),
        ]

    on_cpu = on_gpu = stages.each(body, partial(resolve, may_search=True))
    if any(gather.searches for gather in taken):
        on_cpu = stages.each(body, partial(resolve, may_search=False))
    return {Target.SIMD: on_cpu, Target.CUDA: on_gpu}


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
    raise Mistake(store.span, message)


def _marked(stage: ir.Stage, found: list[Collision]) -> ir.Stage:
    def mark(statement: ir.Statement) -> list[ir.Statement]:
        own = [c for c in found if statement in (c.store.access, c.other.access)]
        if not own or not isinstance(statement, ir.Store):
            return [statement]
        indices = frozenset(index for collision in own for index in collision.indices)
        return [replace(statement, collides=indices)]

    return replace(stage, body=ir.rewrite(stage.body, mark)) if found else stage
