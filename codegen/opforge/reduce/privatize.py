"""Sums into few elements through private copies, which a second stage adds in order.

On a GPU the copies are in shared memory. The runtime gives each fixed chunk of the
points one, and writes it to that chunk's column of a table. The IR shows every term
going to column 0. Where each row's terms stay in that row, as those of a scatter along
the last axis do, a copy need only hold one row.

On the CPU, copies give threads work where the terms have no rows to divide. How many
there are follows from the sizes alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import has_loop, lone_store, stores
from opforge.analysis.dataflow import Dataflow
from opforge.ir.builtins import NOT_EQUAL
from opforge.ir.intrinsics import BIN_CHUNKS, ROW_BIN_CHUNKS
from opforge.ir.remarks import remark
from opforge.loops.reorder import serialize
from opforge.loops.rfactor import merge_partials
from opforge.loops.split import split
from opforge.lower.partition import fill_stage
from opforge.opt.slicing import clone_stage
from opforge.reduce.replacement import Shortcut

# From this many terms for each key on, a GPU is quicker to sort the keys.
_WIDE_ROW = 16


def privatize_on_gpu(host: ir.Builder, stage: ir.Stage) -> Shortcut | None:
    """For a stage that has points. It applies if each has at most one term."""
    store = lone_store(stage)
    if not store or not store.combine:
        return None
    buffer, has_rows = store.buffer, _stays_in_rows(stage, store)
    few = f"{buffer.name}, or a row of it," if has_rows else buffer.name
    remark(
        f"where {few} has few elements, sums in shared memory instead, a copy for each "
        "fixed chunk"
    )
    size, elements = _bytes(buffer), host.bind(ir.product(buffer.shape), "elements")
    sizes = ir.product(stage.extents), elements, size
    chunks = host.bind(ir.Call(BIN_CHUNKS, sizes), "chunks")
    rows: ir.Expr = ir.ONE
    by_row: ir.Expr = ir.FALSE
    if has_rows:
        axes = ir.ranges(stage)[1:]
        width = ir.product(r.stop for r in axes if r.index not in store.collides)
        by_row = host.bind(ir.equal(chunks, 0) & (width < _WIDE_ROW), "by_row")
        rows = host.bind(ir.select(by_row, stage.extents[0], ir.ONE), "rows")
        length = ir.product(buffer.shape[1:])
        elements = host.bind(ir.select(by_row, length, elements), "bins")
        own = rows, ir.product(stage.extents[1:]), elements, size
        chunks = ir.select(by_row, ir.Call(ROW_BIN_CHUNKS, own), chunks)
        chunks = host.bind(chunks, "row_chunks")
    bins = ir.scratch(f"{buffer.name}_bins", buffer.type, [rows, elements, chunks])

    def entry(element: Sequence[ir.Expr]) -> tuple[ir.Expr, ir.Expr]:
        if not has_rows:
            return ir.ZERO, ir.linearize(element, buffer.shape)
        inner = ir.select(by_row, ir.ZERO, element[0]), *element[1:]
        return ir.select(by_row, element[0], ir.ZERO), ir.linearize(inner, buffer.shape)

    at = *entry(store.subscripts), ir.ZERO
    added = replace(store, buffer=bins, subscripts=at, is_atomic=True)
    body = ir.rewrite_each(ir.Store, stage.body, lambda _: [added])
    binning = replace(stage, body=body, schedule=ir.Schedule(is_binned=True))

    axes, chunk = ir.axes_over(buffer.shape), ir.Range(
        ir.index("chunk"), ir.ZERO, chunks
    )
    partial = ir.Load.of(bins, (*entry([r.index for r in axes]), chunk.index), "bin")
    merging = _merge(store, axes, chunk, partial)
    return Shortcut(chunks > 0, [ir.declare(bins), clone_stage(binning), merging])


def _stays_in_rows(stage: ir.Stage, store: ir.Store) -> bool:
    """Whether the first axes of the stage and the tensor are one, with its own keys."""
    if len(stage.indices) < 2 or store.subscripts[:1] != stage.indices[:1]:
        return False
    has_keys = stage.indices[0] in Dataflow(stage).sources(*store.subscripts[1:])
    return has_keys and stage.extents[0] is store.buffer.shape[0]


def privatize_on_cpu(host: ir.Builder, stage: ir.Stage) -> Shortcut | None:
    """For a stage whose stores all accumulate alike, into a tensor that is not read.

    Every axis must collide, or a row's sum would depend on how many rows there are.
    """
    stage = clone_stage(stage)
    first, axes = stores(stage)[0], ir.ranges(stage)
    colliding = {index for store in stores(stage) for index in store.collides}
    if not axes or has_loop(stage) or not colliding.issuperset(stage.indices):
        return None
    (cut, *inner), buffer, combine = axes, first.buffer, first.combine
    assert combine
    remark(f"where {buffer.name} has few elements, sums a copy for each fixed chunk")
    elements = host.bind(ir.product(buffer.shape), "elements")
    sizes = ir.product(stage.extents), elements, _bytes(buffer)
    chunks = host.bind(ir.minimum(ir.Call(BIN_CHUNKS, sizes), cut.stop), "chunks")

    chunk = ir.Range(ir.index("chunk"), ir.ZERO, chunks)
    length = ir.index("chunk_length")
    # The padding keeps two threads' copies out of one cache line.
    bins = ir.scratch(f"{buffer.name}_bins", buffer.type, [chunks, elements + 64])

    def redirect(store: ir.Store) -> list[ir.Statement]:
        at = chunk.index, ir.linearize(store.subscripts, buffer.shape)
        return [replace(store, buffer=bins, subscripts=at)]

    work = ir.rewrite_each(ir.Store, stage.body, redirect).statements
    point = ir.Builder()
    nest = ir.nest([split(point, cut, chunk.index, length), *inner], *work)
    adding = ir.Stage.over([chunk], ir.Block.of(*point.statements, *nest))
    terms = ir.Schedule(repeats=length * ir.product(axis.stop for axis in inner))
    element, own = ir.axes_over(buffer.shape), replace(chunk, index=ir.index("chunk"))
    place = ir.linearize((axis.index for axis in element), buffer.shape)
    merging = _merge(first, element, own, ir.Load.of(bins, (own.index, place), "bin"))
    along = ir.Schedule(vector_axes=merging.indices[-1:], inner_length=chunks)
    launches: list[ir.Statement] = [
        ir.Let(length, ir.ceil_divide(cut.stop, chunks)),
        ir.declare(bins),
        fill_stage(bins, ir.identity(combine, buffer.type)),
        replace(serialize(adding, colliding), schedule=terms),
        replace(merging, schedule=along),
    ]
    return Shortcut(chunks > 0, launches)


def _bytes(buffer: ir.Buffer) -> ir.Expr:
    return ir.integer(buffer.type.bits // 8)


def _merge(
    store: ir.Store, axes: list[ir.Range], chunk: ir.Range, partial: ir.Load
) -> ir.Stage:
    """It touches only the elements that have had a term."""
    combine, element = store.combine, tuple(axis.index for axis in axes)
    assert combine

    def finish(total: ir.Var) -> list[ir.Statement]:
        # Adding a zero would change the sign of a negative one.
        is_touched = ir.call(NOT_EQUAL, total, ir.identity(combine, total.type))
        return ir.when(is_touched, ir.Store(store.buffer, element, total, combine))

    return merge_partials(axes, chunk, [partial], [combine], finish)
