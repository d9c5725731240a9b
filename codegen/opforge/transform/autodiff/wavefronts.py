"""Keeps the backward of a wavefront parallel: a grid inside a sequential loop.

Where the forward reads `r[d - 1, i]` and `r[d - 1, i + 1]`, neighbouring points of the
backward add to one element, in a tensor that they also read. One thread would have to
take them all. But neither addition collides with itself, so they are given colours,
such that those of one colour never meet.

  - Where each iteration is a launch, each colour has its own copy of the grid, which
    computes the terms again.
  - Where the loop is inside a point, an iteration takes as long as its longest chain of
    waits. Each colour then adds to its own copy of the tensor, and a load sums those.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, permutations, product

from opforge import ir
from opforge.analysis.accesses import Site, loaded_buffers, sites, stored_buffers
from opforge.analysis.dependence import shared_indices
from opforge.analysis.loop_nests import is_sequential, perfect_nest
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.opt.cse import simplify
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.normalize import NormalForm

# Each colour costs a launch in every iteration, or a tensor.
_MAX_COPIES = 8


def split_wavefronts(work: ir.Block, code: NormalForm) -> ir.Block | None:
    ints = replace(code, work=work).ints()
    inside: dict[ir.For, list[Site]] = {}
    for site in sites(*code.host, *work.statements):
        grid = next(
            (s for s in site.loops if isinstance(s, ir.For) and s.is_grid), None
        )
        if grid and grid is not site.loops[0]:
            inside.setdefault(grid, []).append(site)
    split: dict[ir.Statement, list[ir.Statement]]
    split = {g: c for g, own in inside.items() if (c := _copies(ints, g, own))}

    def change(block: ir.Block) -> ir.Block:
        parts = (split.get(s) or [ir.map_blocks(s, change)] for s in block.statements)
        return ir.Block.of(
            *(each for part in parts for each in part), yields=block.yields
        )

    return simplify(change(work)) if split else None


def _copies(ints: SymbolicInts, grid: ir.For, own: list[Site]) -> list[ir.Statement]:
    """Grids that together do the same, or none if there is nothing to gain."""
    nest, reread = perfect_nest(grid), stored_buffers(grid) & loaded_buffers(grid)
    own = [site for site in own if site.access.buffer.root in reread]
    if not (colours := _colours(ints, grid, own)):
        return []
    others = [site for site in own if not _adds(site)]
    # The copies run first, so their loads must not need the stores that stay behind.
    for (at, store), (later, load) in product(enumerate(others), repeat=2):
        is_pair = isinstance(store.access, ir.Store) and isinstance(
            load.access, ir.Load
        )
        may_precede = at < later or len(store.loops) > store.loops.index(nest[-1]) + 1
        if is_pair and may_precede and _shared(ints, grid, store, load) is not None:
            return []
    moved = [{site.access for site in colour} for colour in colours[1:]]
    staying = set[ir.Access](ir.find(ir.Store, grid)).difference(*moved)
    return [_with_only(grid, stores) for stores in (*moved, staying)]


def _adds(site: Site) -> bool:
    return getattr(site.access, "combine", None) is builtins.ADD


def _shared(
    ints: SymbolicInts, grid: ir.For, a: Site, b: Site
) -> frozenset[ir.Var] | None:
    is_apart = a.access.buffer.root is not b.access.buffer.root
    return None if is_apart else shared_indices(ints, a, b, [grid])


def _colours(ints: SymbolicInts, grid: ir.For, own: Sequence[Site]) -> list[list[Site]]:
    """The additions among some accesses, if colours are needed and suffice."""
    indices = {loop.index for loop in perfect_nest(grid)}

    def collide(a: Site, b: Site) -> bool:
        return (same := _shared(ints, grid, a, b)) is not None and not indices <= same

    colours: list[list[Site]] = []
    for site in filter(_adds, own):
        met = (_shared(ints, grid, site, other) for other in own if not _adds(other))
        if collide(site, site) or any(same is not None for same in met):
            return []
        free = (c for c in colours if not any(collide(site, other) for other in c))
        if colour := next(free, None):
            colour.append(site)
        else:
            colours.append([site])
    return colours if 1 < len(colours) <= _MAX_COPIES else []


def _stepped_grids(site: Site) -> Iterator[ir.For]:
    """The grids around an access that a point runs at each step of a loop."""
    is_in_point = site.loops and not is_sequential(site.loops[0])
    for outer, grid in pairwise(site.loops if is_in_point else ()):
        if is_sequential(outer) and isinstance(grid, ir.For) and grid.is_grid:
            yield grid


def _split_at_borders(work: ir.Block, code: NormalForm) -> ir.Block:
    """An addition at `max(j - 1, 0)` or `(j - 1) % W` may meet itself.

    One at `j - 1` does not, and nor does another that stands for it at the border.
    """
    ints, cases = replace(code, work=work).ints(), {}
    for site in filter(_adds, sites(*code.host, *work.statements)):
        if isinstance(site.access, ir.Store) and any(_stepped_grids(site)):
            facts = Facts(ints).given(*site.conditions)
            cases[site.access] = _cases(facts, site.access)
    return ir.rewrite_each(ir.Store, work, lambda store: [cases.get(store, store)])


def _cases(facts: Facts, store: ir.Store, axis: int = 0) -> ir.Statement:
    if axis == len(store.subscripts):
        return store

    def at(subscript: ir.Expr) -> ir.Block:
        element = *store.subscripts[:axis], subscript, *store.subscripts[axis + 1 :]
        return ir.Block.of(_cases(facts, replace(store, subscripts=element), axis + 1))

    match facts.ints.resolved(store.subscripts[axis]):
        case ir.Call(builtins.MAX | builtins.MIN as way, operands):
            is_floor = way is builtins.MAX
            for moving, limit in permutations(operands):
                high, low = (moving, limit) if is_floor else (limit, moving)
                if facts.proves(high + 1 >= low):
                    border = moving + 1 if is_floor else moving - 1
                    return ir.If(high >= low, at(moving), at(border), ())
        case ir.Call(builtins.MODULO, (moving, period)):
            if facts.proves(ir.in_range(moving, -period, period)):
                return ir.If(moving >= 0, at(moving), at(moving + period), ())
            if facts.proves(ir.in_range(moving, ir.ZERO, period + period)):
                return ir.If(moving < period, at(moving), at(moving - period), ())
    return _cases(facts, store, axis + 1)


def colour_shadows(work: ir.Block, code: NormalForm) -> ir.Block | None:
    work = _split_at_borders(work, code)
    ints = replace(code, work=work).ints()
    every = list(sites(*code.host, *work.statements))
    declared = [each for each in work.statements if isinstance(each, ir.Declare)]
    own_shadows = {
        each.buffer
        for each in declared
        if each.start and each.buffer.role is not ir.Role.RESULT
        if all(other.start is not each.buffer for other in declared)
    }
    inside: dict[tuple[ir.For, ir.Buffer], list[Site]] = {}
    for site in every:
        access = site.access
        if access.buffer.base or (getattr(access, "combine", None) and not _adds(site)):
            own_shadows.discard(access.buffer.root)
        for grid in _stepped_grids(site):
            inside.setdefault((grid, access.buffer), []).append(site)

    copies: dict[ir.Buffer, list[ir.Buffer]] = {}
    chosen: dict[ir.Statement, ir.Buffer] = {}
    for (grid, buffer), own in inside.items():
        colours = _colours(ints, grid, own) if buffer in own_shadows else []
        for at, colour in enumerate(colours[1:]):
            if at == len(more := copies.setdefault(buffer, [])):
                more.append(replace(buffer, name=f"{buffer.name}_{at + 2}"))
            chosen |= {site.access: more[at] for site in colour}

    def change(each: ir.Statement) -> Sequence[ir.Statement]:
        if not isinstance(each, ir.Declare | ir.Access) or each.buffer not in copies:
            return [each]
        more = copies[each.buffer]
        if isinstance(each, ir.Declare):
            return [each, *(replace(each, buffer=b, start=rules.zero(b)) for b in more)]
        if isinstance(each, ir.Load):
            parts = [ir.Load.of(b, each.subscripts) for b in (each.buffer, *more)]
            return [*parts, ir.Let(each.var, rules.add_up([p.var for p in parts]))]
        if each.combine:
            return [replace(each, buffer=chosen.get(each, each.buffer))]
        return [each, *(replace(each, buffer=b, value=rules.zero(b)) for b in more)]

    return ir.rewrite(work, change) if copies else None


def _with_only(grid: ir.For, kept: Collection[ir.Access]) -> ir.Statement:
    copy = ir.rewrite_each(
        ir.Store, ir.Block.of(grid), lambda s: [s] if s in kept else []
    )
    return copy.statements[0]
