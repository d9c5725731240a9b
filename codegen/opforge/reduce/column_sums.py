"""Sums columns in the stage that works on the rows, as a norm's backward does.

A gather would read every row again. Instead the rows are split into strips. A point
takes a strip's rows in turn, and adds their terms into a row of its own, which stays in
the cache. Those are the partial results of an rfactor.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.analysis.loop_nests import column_sums
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.analysis.vector_axes import choose_schedule
from opforge.ir.builtins import ADD
from opforge.ir.intrinsics import STRIPS
from opforge.ir.remarks import names, remark
from opforge.loops.fission import filter_stores
from opforge.loops.rfactor import merge_partials
from opforge.loops.split import split


def split_column_sums(body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block | None:
    """None if no stage has such sums for its only collisions."""
    if not (chosen := list(filter(_suits, ir.find(ir.Stage, *body.statements)))):
        return None
    ints = SymbolicInts.of(body, sizes, wraps=True)
    return ir.map_stages(body, lambda s: _in_strips(ints, s) if s in chosen else [s])


def _suits(stage: ir.Stage) -> bool:
    colliding = {store for store in stores(stage) if store.collides}
    return bool(colliding) and colliding <= column_sums(stage.body).keys()


def _in_strips(ints: SymbolicInts, stage: ir.Stage) -> list[ir.Statement]:
    sums, host, point = column_sums(stage.body), ir.Builder(), ir.Builder()
    summed = names(store.buffer for store in sums)
    remark(f"sums {summed} over strips of rows, which are added in order")
    others = ir.Block(filter_stores(stage.body.statements, lambda s: s not in sums))
    alone = choose_schedule(ints, replace(stage, body=others), frozenset())

    count = host.bind(ir.product(ir.maximum(n, 0) for n in stage.extents), "rows")
    first, *rest = (store.buffer.shape[0] for store in sums)
    strips = host.bind(ir.Call(STRIPS, (count, sum(rest, first))), "strips")
    height = host.bind(ir.ceil_divide(count, strips), "strip_height")
    strip = ir.Range(ir.index("strip"), ir.ZERO, strips)
    rows = split(point, ir.Range(ir.index("row"), ir.ZERO, count), strip.index, height)

    added: dict[ir.Statement, ir.Statement] = {}
    lanes, merges, private = set(alone.row_loops), [], []
    for store, loop in sums.items():
        buffer, column = store.buffer, replace(loop.index)
        shape = strips, *buffer.shape
        parts = ir.scratch(f"{buffer.name}_strips", buffer.type, shape)
        host.emit(ir.declare(parts))
        added[store] = ir.Store(parts, (strip.index, loop.index), store.value, ADD)
        # Lanes are dealt out as in the loop that adds, so an element has one thread.
        cleared = ir.Store(parts, (strip.index, column), ir.constant(0, buffer.type))
        point.statements += ir.nest([ir.Range(column, ir.ZERO, *buffer.shape)], cleared)
        if loop.index in lanes:
            lanes.add(column)
            private.append(parts)
        merges.append(_merge(buffer, parts))

    place = ir.delinearize(rows.index, ir.ranges(stage))
    work = ir.rewrite(stage.body, lambda s: [added.get(s, s)]).statements
    point.emit(rows.loop(*map(ir.Let, place, place.values()), *work))
    schedule = ir.Schedule(
        row_loops=frozenset(lanes),
        takes_rows=ir.TRUE,
        private=tuple(private),
        inner_length=alone.inner_length,
        row_stride=alone.row_stride,
        repeats=height,
    )
    summing = ir.Stage.over([strip], ir.Block.of(*point.statements), schedule)
    return [*host.statements, summing, *merges]


def _merge(buffer: ir.Buffer, parts: ir.Buffer) -> ir.Stage:
    strips = ir.Range(ir.index("strip"), ir.ZERO, parts.shape[0])
    [columns] = ir.axes_over(buffer.shape)
    partial = ir.Load.of(parts, (strips.index, columns.index), "strip_sum")

    def finish(total: ir.Var) -> list[ir.Statement]:
        return [ir.Store(buffer, (columns.index,), total, ADD, is_safe=True)]

    return merge_partials([columns], strips, [partial], [ADD], finish)
