"""Keeps the backward of a wavefront parallel: a grid inside a sequential loop.

Where the forward reads `r[d - 1, i]` and `r[d - 1, i + 1]`, neighbouring points of the
backward add to one element, in a tensor that they also read. One thread would have to
take them all. But neither addition collides with itself, so each can have its own copy
of the grid, which computes the terms again.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import product

from opforge import ir
from opforge.analysis.accesses import Site, loaded_buffers, sites, stored_buffers
from opforge.analysis.dependence import shared_indices
from opforge.analysis.loop_nests import perfect_nest
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.opt.cse import simplify
from opforge.transform.autodiff.normalize import NormalForm

# Each copy repeats the body, and is one more launch in every iteration.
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
    indices = {loop.index for loop in nest}
    own = [site for site in own if site.access.buffer.root in reread]

    def shared(a: Site, b: Site) -> frozenset[ir.Var] | None:
        is_apart = a.access.buffer.root is not b.access.buffer.root
        return None if is_apart else shared_indices(ints, a, b, [grid])

    def collide(a: Site, b: Site) -> bool:
        return (same := shared(a, b)) is not None and not indices <= same

    adding = [s for s in own if getattr(s.access, "combine", None) is builtins.ADD]
    others = [site for site in own if site not in adding]
    colours: list[list[Site]] = []
    for site in adding:
        if collide(site, site) or any(shared(site, s) is not None for s in others):
            return []
        free = (c for c in colours if not any(collide(site, other) for other in c))
        if colour := next(free, None):
            colour.append(site)
        else:
            colours.append([site])
    if not 1 < len(colours) <= _MAX_COPIES:
        return []
    # The copies run first, so their loads must not need the stores that stay behind.
    for (at, store), (later, load) in product(enumerate(others), repeat=2):
        is_pair = isinstance(store.access, ir.Store) and isinstance(
            load.access, ir.Load
        )
        may_precede = at < later or len(store.loops) > store.loops.index(nest[-1]) + 1
        if is_pair and may_precede and shared(store, load) is not None:
            return []
    moved = [{site.access for site in colour} for colour in colours[1:]]
    staying = set[ir.Access](ir.find(ir.Store, grid)).difference(*moved)
    return [_with_only(grid, stores) for stores in (*moved, staying)]


def _with_only(grid: ir.For, kept: Collection[ir.Access]) -> ir.Statement:
    copy = ir.rewrite_each(
        ir.Store, ir.Block.of(grid), lambda s: [s] if s in kept else []
    )
    return copy.statements[0]
