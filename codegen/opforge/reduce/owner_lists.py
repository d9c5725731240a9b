"""Gives each of many CPU threads a list of its own terms, so that none scans them all.

The keys are hashed to threads as in `owner_computes`, and the positions are sorted
stably by thread. An element then gets its terms in the same order as on one thread.
"""

from __future__ import annotations

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.analysis.prover import Facts
from opforge.ir.intrinsics import OWNER, OWNER_LISTS, REST, TIMES
from opforge.ir.remarks import remark
from opforge.loops.reorder import serialize
from opforge.opt.slicing import clone_stage, split_invariant
from opforge.reduce.expanded_indices import expand_axes
from opforge.reduce.owner_computes import row_stride
from opforge.reduce.sort_keys import find_sort_key
from opforge.reduce.sorted_keys import SortedKeys


def list_by_owner(
    facts: Facts, whole: ir.Stage, otherwise: list[ir.Statement]
) -> list[ir.Statement]:
    """For a stage with one store, which accumulates into a tensor that is not read."""
    whole, host = clone_stage(whole), ir.Builder(binds_reads=True)
    stage, expanded = expand_axes(host, whole)
    [store], axes = stores(stage), ir.ranges(stage)
    key = find_sort_key(facts, stage, store, expanded)
    if not key or not key.loops or not set(key.loops) <= set(axes):
        return otherwise
    rows = [axis for axis in axes if axis not in key.loops]
    if any(row.index in store.collides for row in rows):
        return otherwise
    # Without lists, such a loop may run in lanes, and so round in another order.
    if any(v.type.is_float for loop in ir.find(ir.For, stage) for v in loop.carried):
        return otherwise
    remark("on many threads, first lists the terms that each of them owns")
    spans = (r.stop for r in ir.ranges(whole) if r.index not in store.collides)
    first = next((n for n, i in enumerate(whole.indices) if i in store.collides), None)
    sizes = key.count, ir.product(row.stop for row in rows), ir.product(spans)
    points = ir.product(whole.extents[:first])
    owners = host.bind(ir.Call(OWNER_LISTS, (*sizes, points)), "owners")

    sorting, position = ir.Builder(), ir.index("position")
    lists = SortedKeys(sorting, key.count, owners)
    sorting.statements += map(ir.declare, lists.tables)
    sorting.statements += lists.sort(key, position, (), lambda k: _owner(k, owners))

    owner = ir.Range(ir.index("owner"), ir.ZERO, owners)
    start = ir.Load.of(lists.starts, [owner.index], "start")
    stop = ir.Load.of(lists.stops, [owner.index], "stop")
    ranks = ir.Range(ir.index("rank"), start.var, stop.var)
    indices = ir.delinearize(position, key.loops, TIMES, REST)
    ahead, rest = split_invariant(stage.body, *(row.index for row in rows))
    terms = ranks.loop(
        ir.Load(position, lists.order, (ranks.index,)),
        *map(ir.Let, indices, indices.values()),
        *ahead,
        *ir.nest(rows, *rest),
    )
    adding = ir.Stage.over([owner], ir.Block.of(start, stop, terms))
    schedule = ir.Schedule(
        row_loops=frozenset(row.index for row in rows[-1:]),
        inner_length=rows[-1].stop if rows else ir.ONE,
        row_stride=row_stride(whole, whole.indices[-1]),
        repeats=ir.product(whole.extents),
    )
    adding = ir.Stage.over([owner], serialize(adding, store.collides).body, schedule)
    listed = ir.Block.of(*sorting.statements, adding)
    return [*host.statements, ir.If(owners > 0, listed, ir.Block.of(*otherwise), ())]


def _owner(key: ir.Expr, owners: ir.Expr) -> ir.Expr:
    return ir.Call(OWNER, (key, owners))
