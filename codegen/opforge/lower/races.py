"""Finds the stores that points of a grid may aim at one element, and refuses a race.

These are no race: accumulations of one kind, stores of one constant, accesses within
the segments of some offsets, and stores that data directs, of which the last wins.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import Site, sites, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.dependence import candidate_pairs, shared_indices
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.lower.segments import Segments, common_segments, holding
from opforge.spec.diagnostics import Diagnostic


@dataclass(frozen=True)
class Collision:
    store: Site
    other: Site
    grid: ir.Statement
    indices: tuple[ir.Var, ...]
    """Those of the grid in which the two points may differ."""

    @property
    def accumulates(self) -> bool:
        both = stores(self.store.access, self.other.access)
        return len(both) == 2 and both[0].combine is both[1].combine is not None

    @property
    def overwrites(self) -> bool:
        both = stores(self.store.access, self.other.access)
        return len(both) == 2 and both[0].combine is both[1].combine is None

    def given(self, ints: SymbolicInts, same: Collection[ir.Var]) -> Collision | None:
        """What is left of it between points that agree in some indices."""
        if not (axes := [r for r in ir.ranges(self.grid) if r.index not in same]):
            return None
        if not isinstance(self.grid, ir.Stage):
            return self
        rest = ir.Stage.over(axes, self.grid.body)
        return _collision(ints, self.store, self.other, rest)


def refuse_races(body: ir.Block, sizes: frozenset[ir.Var]) -> None:
    ints = SymbolicInts.of(body, sizes, wraps=True)
    everywhere = list(sites(*body.statements))
    for stage in ir.find(ir.Stage, *body.statements):
        allowed_collisions(ints, stage, [s for s in everywhere if stage in s.around])


def allowed_collisions(
    ints: SymbolicInts, stage: ir.Stage, own: list[Site]
) -> tuple[list[Collision], list[Segments]]:
    """Those whose order matters, and the segments that must be checked.

    A race is an error.
    """
    found, segments = outside_segments(ints, stage, list(collisions(ints, stage, own)))
    flow, ordered = Dataflow(stage), set[ir.Buffer]()
    for collision in found:
        both = stores(collision.store.access, collision.other.access)
        if collision.overwrites and is_one_constant(ints, flow, both):
            continue
        ordered.add(both[0].buffer.root)
        if not collision.accumulates and (race := _undirected(ints, flow, collision)):
            raise _refusal(race)
    return [c for c in found if c.store.access.buffer.root in ordered], segments


def outside_segments(
    ints: SymbolicInts, stage: ir.Statement, found: list[Collision]
) -> tuple[list[Collision], list[Segments]]:
    """The collisions that remain if offsets do not fall, and the segments relied on.

    Accumulations alone are right for any offsets, so they rely on none.
    """
    if all(collision.accumulates for collision in found):
        return found, []
    loose: dict[tuple[Site, Site], set[ir.Var]] = {}
    for each in found:
        loose.setdefault((each.store, each.other), set()).update(each.indices)
    parting = {
        pair: common_segments(ints, stage, *pair, indices)
        for pair, indices in loose.items()
    }
    needed = (parting[c.store, c.other] for c in found if not c.accumulates)
    walked = (
        segments
        for site in dict.fromkeys(c.store for c in found if c.overwrites)
        for loop in site.ranges
        for segments in holding(ints, stage, site, loop.index)
    )
    checked = list(dict.fromkeys(filter(None, [*needed, *walked])))
    remaining = []
    for each in found:
        segments = parting[each.store, each.other]
        is_parted = segments in checked
        left = each.given(ints, [segments.index]) if segments and is_parted else each
        remaining += [replace(left, grid=each.grid)] if left else []
    return remaining, checked


def insert_offset_checks(body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    """For an interpreter: a kernel as it is written, with the checks of its plans."""
    ints = SymbolicInts.of(body, sizes, wraps=True)

    def checked(block: ir.Block) -> ir.Block:
        done: list[ir.Statement] = []
        for each in block.statements:
            if not isinstance(each, ir.For) or not each.is_grid:
                done.append(ir.map_blocks(each, checked) if stores(each) else each)
                continue
            found = list(collisions(ints, each, list(sites(each))))
            for stage in (s.check() for s in outside_segments(ints, each, found)[1]):
                done += ir.nest(ir.ranges(stage), *stage.body.statements)
            done.append(each)
        return ir.Block(tuple(done), block.yields)

    return checked(body)


def is_one_constant(ints: SymbolicInts, flow: Dataflow, own: list[ir.Store]) -> bool:
    """Whether they store the same value, at every point."""
    values = [store.value for store in own]
    return not flow.sources(*values) and len(set(map(ints.value, values))) == 1


def deciding(flow: Dataflow, *values: ir.Expr) -> frozenset[ir.Var]:
    """Their sources, and those of the bounds of the loops among them."""
    found = flow.sources(*values)
    loops = [flow.ranges[index] for index in found if index in flow.ranges]
    return found.union(*(deciding(flow, loop.start, loop.stop) for loop in loops))


def collisions(
    ints: SymbolicInts, stage: ir.Statement, own: list[Site]
) -> Iterator[Collision]:
    inner = (loop for loop in ir.find(ir.For, stage) if loop.order is ir.Order.ANY)
    grids: list[ir.Statement] = [*ir.find(ir.Stage, stage), *inner]
    for grid in filter(ir.ranges, grids):
        inside = [site for site in own if grid in site.around]
        written = stores(*(site.access for site in inside))
        for root in dict.fromkeys(store.buffer.root for store in written):
            alike = [site for site in inside if site.access.buffer.root is root]
            for pair in candidate_pairs(ints, alike):
                store, other = sorted(pair, key=lambda s: isinstance(s.access, ir.Load))
                if isinstance(store.access, ir.Store):
                    yield from filter(None, [_collision(ints, store, other, grid)])


def _collision(
    ints: SymbolicInts, store: Site, other: Site, grid: ir.Statement
) -> Collision | None:
    if (shared := shared_indices(ints, store, other, [grid])) is None:
        return None
    loose = tuple(r.index for r in ir.ranges(grid) if r.index not in shared)
    return Collision(store, other, grid, loose) if loose else None


def _undirected(
    ints: SymbolicInts, flow: Dataflow, collision: Collision
) -> Collision | None:
    """The part of a collision that is not between stores that data directs."""

    def through_data(*values: ir.Expr) -> set[ir.Var]:
        each = (deciding(flow, value) for value in values)
        return {v for own in each if not own <= flow.ranges.keys() for v in own}

    both = collision.store, collision.other
    directing = through_data(*(s for site in both for s in site.access.subscripts))
    if not collision.overwrites or not directing:
        return collision
    tests = (s.condition for site in both for s in site.around if isinstance(s, ir.If))
    bounds = (loop.index for site in both for loop in site.ranges)
    return collision.given(ints, directing | through_data(*tests, *bounds))


def _refusal(collision: Collision) -> Diagnostic:
    store, other = collision.store.access, collision.other.access
    assert isinstance(store, ir.Store) and store.span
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
    return Diagnostic(store.span, message)
