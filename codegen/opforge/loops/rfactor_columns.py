"""Sums columns in the stage that works on the rows, as a norm's backward does.

A gather would read every row again. Instead a point takes a strip of rows in turn, and
adds their terms into a row of its own, which stays in the cache. A second stage adds
those up in order. The strips depend on sizes alone, never on the number of threads.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from opforge import ir
from opforge.analysis.accesses import Range, digits, ranges, stores
from opforge.analysis.loop_nests import column_sums
from opforge.analysis.symbolic_int import Algebra
from opforge.analysis.vector_axes import choose_schedule, scheduled_stage
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir import index_math as at
from opforge.ir.index_math import ONE, ZERO
from opforge.ir.intrinsics import STRIPS
from opforge.ir.remarks import names, remark
from opforge.loops import fuse
from opforge.lower import partition
from opforge.spec.dtypes import DType


def split_column_sums(body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block | None:
    """None if no stage has such sums for its only collisions."""
    chosen = {s for s in ir.walk(body) if isinstance(s, ir.Stage) and _suits(s)}
    if not chosen:
        return None
    algebra = Algebra.of(body, sizes, wraps=True)

    def change(stage: ir.Stage) -> list[ir.Statement]:
        if stage not in chosen:
            return [stage]
        return _split_into_strips(algebra, fuse.group_reductions(stage, body))

    return partition.map_stages(body, change)


def _suits(stage: ir.Stage) -> bool:
    colliding = {store for store in stores(stage) if store.collides}
    return bool(colliding) and colliding <= column_sums(stage.body).keys()


def _split_into_strips(algebra: Algebra, stage: ir.Stage) -> list[ir.Statement]:
    sums, host = column_sums(stage.body), build.Builder()
    summed = names(store.buffer for store in sums)
    remark(f"sums {summed} over strips of rows, which are added in order")
    others = ir.rewrite(stage.body, lambda s: [] if s in sums else [s])
    alone = choose_schedule(algebra, replace(stage, body=others), frozenset())
    lanes = set(alone.row_loops)

    rows = host.bind(at.product(at.larger(n, ZERO) for n in stage.extents), "rows")
    width = reduce(at.add, (store.buffer.shape[0] for store in sums))
    count = host.bind(ir.Call(STRIPS, (rows, width)), "strips")
    rounded_up = at.add(rows, at.subtract(count, ONE))
    height = host.bind(build.call(builtins.FLOOR_DIVIDE, rounded_up, count), "height")
    strip, row, first = (ir.Var(name, DType.i64) for name in ("strip", "row", "first"))

    added: dict[ir.Statement, ir.Statement] = {}
    ahead: list[ir.Statement] = [ir.Let(first, at.multiply(strip, height))]
    merges, private = [], []
    for store, loop in sums.items():
        name, dtype, (size,) = store.buffer.name, store.buffer.type, store.buffer.shape
        host.emit(declared := at.scratch(f"{name}_strips", dtype, [count, size]))
        parts, element = declared.buffer, ir.Var(loop.index.name, DType.i64)
        added[store] = ir.Store(parts, (strip, loop.index), store.value, builtins.ADD)
        # Lanes are dealt out as in the loop that adds, so an element has one thread.
        cleared = ir.Store(parts, (strip, element), build.constant(0, dtype))
        ahead.append(ir.For(element, ZERO, size, ir.Block((cleared,)), ir.Order.ANY))
        if loop.index in lanes:
            lanes.add(element)
            private.append(parts)
        merges.append(_merge_stage(store.buffer, parts))

    place = (ir.Let(*pair) for pair in digits(row, ranges(stage)).items())
    work = ir.rewrite(stage.body, lambda s: [added.get(s, s)]).statements
    stop = at.smaller(at.add(first, height), rows)
    body = *ahead, ir.For(row, first, stop, ir.Block((*place, *work)))
    schedule = ir.Schedule(
        row_loops=frozenset(lanes),
        private=tuple(private),
        inner_length=alone.inner_length,
        row_stride=alone.row_stride,
        repeats=height,
    )
    summing = scheduled_stage([Range(strip, ZERO, count)], body, schedule)
    return [*host.statements, summing, *merges]


def _merge_stage(buffer: ir.Buffer, parts: ir.Buffer) -> ir.Stage:
    strip, element = ir.Var("strip", DType.i64), ir.Var("cell", DType.i64)
    part, total = ir.Var("part", parts.type), ir.Var("total", parts.type)
    body = ir.Block((ir.Load(part, parts, (strip, element)),), (part,))
    loop = ir.For(strip, ZERO, parts.shape[0], body, ir.Order.ANY, (total,))
    loop = replace(loop, initial=(build.constant(0, parts.type),), combine=builtins.ADD)
    added = ir.Store(buffer, (element,), total, builtins.ADD, is_safe=True)
    return ir.Stage((element,), buffer.shape, ir.Block((loop, added)))
