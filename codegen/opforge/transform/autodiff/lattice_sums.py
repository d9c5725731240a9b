"""Takes the sums that would make a lattice's backward serial out of its way.

A point that steps through a lattice reads what it writes, so its sums cannot be sorted
or made in fixed point. Where data picks their elements or bounds their loops, they
cannot be gathered either, and every loop that they collide along would run in order.

  - `grad_scores[t, b, label[s]] += d_alpha[b, t, s]` reads only what is final. It moves
    to a nest of its own, in which `t` is a grid.
  - `grad_moves[i, j] += ...` takes loops to compute. Each point adds to a copy of its
    own, and the copies are summed.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from opforge import ir
from opforge.analysis.accesses import Site, loaded_buffers, loads, sites, stored_buffers
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.dependence import may_meet_later, shared_indices
from opforge.analysis.loop_nests import is_sequential, perfect_nest
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir.builtins import ADD
from opforge.loops.fission import filter_stores
from opforge.opt.cse import simplify
from opforge.opt.dce import eliminate_dead_stores
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.normalize import NormalForm


def defer_lattice_sums(work: ir.Block, code: NormalForm) -> ir.Block | None:
    code = replace(code, work=work)
    ints = code.ints()
    changed = [new for s in work.statements for new in _in_stage(s, code, ints)]
    return simplify(ir.Block.of(*changed)) if changed != [*work.statements] else None


def _in_stage(
    stage: ir.Statement, code: NormalForm, ints: SymbolicInts
) -> list[ir.Statement]:
    read = loaded_buffers(stage)
    if not isinstance(stage, ir.For) or read.isdisjoint(stored_buffers(stage)):
        return [stage]
    flow, outer = Dataflow(stage), perfect_nest(stage)
    every = [site for site in sites(*code.host, stage) if stage in site.around]
    ahead: list[ir.Statement] = []
    after: list[ir.Statement] = []
    instead: dict[ir.Statement, list[ir.Statement]] = {}
    for site in every if stage.is_grid else ():
        store = site.access
        if not isinstance(store, ir.Store) or store.buffer.root in read:
            continue
        if store.combine is not ADD or not _is_in_the_way(ints, flow, site):
            continue
        if nest := _deferred(ints, stage, site, every):
            instead[store] = []
            after += nest
        elif not (flow.is_data(*store.subscripts) or store.buffer.base):
            is_shared = _collides(ints, site, outer)
            if is_shared and (copies := _privatized(store, outer, code)):
                ahead.append(copies[0])
                instead[store] = [copies[1]]
                after += copies[2:]
    if not instead:
        return [stage]

    def change(block: ir.Block) -> ir.Block:
        parts = (instead.get(s, [ir.map_blocks(s, change)]) for s in block.statements)
        return ir.Block(tuple(s for part in parts for s in part), block.yields)

    return [*ahead, ir.map_blocks(stage, change), *after]


def _is_in_the_way(ints: SymbolicInts, flow: Dataflow, site: Site) -> bool:
    loops = [loop for loop in site.loops if isinstance(loop, ir.For)]
    steps = any(is_sequential(a) and not is_sequential(b) for a, b in pairwise(loops))
    bounds = (end for loop in loops for end in (loop.start, loop.stop))
    grids = tuple(loop for loop in loops if not is_sequential(loop))
    return (
        steps
        and len(loops) == len(site.loops)
        and flow.is_data(*site.access.subscripts, *bounds)
        and _collides(ints, site, grids)
    )


def _collides(ints: SymbolicInts, site: Site, grids: tuple[ir.For, ...]) -> bool:
    shared = ((g.index, shared_indices(ints, site, site, [g])) for g in grids)
    return any(same is not None and index not in same for index, same in shared)


def _deferred(
    ints: SymbolicInts, stage: ir.For, site: Site, every: list[Site]
) -> tuple[ir.Statement, ...]:
    """A nest of grids with only this store, if it is as cheap and means the same."""
    alone = ir.Block(filter_stores([stage], lambda store: store is site.access))
    alone = eliminate_dead_stores(alone, [site.access.buffer.root])
    loops = [s for s in ir.walk(alone) if isinstance(s, ir.For | ir.Loop)]
    if len(loops) > len(site.loops) or any(loop.carried for loop in loops):
        return ()
    needed = {load.var for load in loads(*alone.statements)}
    for at, load in enumerate(every):
        if isinstance(load.access, ir.Load) and load.access.var in needed:
            root = load.access.buffer.root
            if any(
                may_meet_later(ints, load, other, in_order=place > at)
                for place, other in enumerate(every)
                if isinstance(other.access, ir.Store)
                and other.access.buffer.root is root
            ):
                return ()

    def as_grid(loop: ir.For) -> list[ir.Statement]:
        return [replace(loop, order=ir.Order.ANY, is_scan=False)]

    return ir.rewrite_each(ir.For, alone, as_grid).statements


def _privatized(
    store: ir.Store, outer: tuple[ir.For, ...], code: NormalForm
) -> list[ir.Statement]:
    """The copies' declaration, the store into one, and the nest that sums them."""
    target, tapes = store.buffer, code.tapes()
    term = ir.Var(target.name, target.type)
    if not all(map(tapes.trip_count, outer)):
        return []
    table = tapes.make(term, outer, is_data=True)
    assert table
    shape, groups = table.buffer.shape, table.buffer.groups
    copies = replace(
        table.buffer, shape=shape + target.shape, groups=groups + target.groups
    )
    own = replace(store, buffer=copies, subscripts=table.subscripts + store.subscripts)
    axes = ir.axes_over(target.shape)
    element = tuple(axis.index for axis in axes)
    load = ir.Load(term, copies, table.subscripts + element)
    added = replace(store, subscripts=element, value=term)
    total = ir.nest([*(loop.range for loop in outer), *axes], load, added)
    return [replace(ir.declare(copies), start=rules.zero(copies)), own, *total]
