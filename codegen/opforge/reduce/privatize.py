"""Sums into few elements through private copies of them, in a GPU's shared memory.

The runtime gives each fixed chunk of the points a copy, and writes it to that chunk's
column of a table. The IR shows every term going to column 0. A second stage adds the
columns up, in order.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.ir.builtins import NOT_EQUAL
from opforge.ir.intrinsics import BIN_CHUNKS
from opforge.ir.remarks import remark
from opforge.loops.rfactor import merge_partials
from opforge.opt.slicing import clone_stage


def privatize(stage: ir.Stage, otherwise: list[ir.Statement]) -> list[ir.Statement]:
    """For a stage that has points. It applies if each has at most one term."""
    store, *others = stores(stage)
    loops = (s for s in ir.walk(stage.body) if isinstance(s, ir.For | ir.Loop))
    if others or stores(*loops) or not (combine := store.combine):
        return otherwise
    buffer, host = store.buffer, ir.Builder()
    remark(
        f"where {buffer.name} has few elements, sums in shared memory instead, a copy "
        "for each fixed chunk"
    )
    elements = host.bind(ir.product(buffer.shape), "elements")
    sizes = ir.product(stage.extents), elements, ir.integer(buffer.type.bits // 8)
    chunks = host.bind(ir.Call(BIN_CHUNKS, sizes), "chunks")
    bins = ir.scratch(f"{buffer.name}_bins", buffer.type, [elements, chunks])

    entry = ir.linearize(store.subscripts, buffer.shape), ir.ZERO
    added = replace(store, buffer=bins, subscripts=entry, is_atomic=True)
    body = ir.rewrite_each(ir.Store, stage.body, lambda _: [added])
    binning = replace(stage, body=body, schedule=ir.Schedule(is_binned=True))

    axes = ir.axes_over(buffer.shape)
    element = tuple(axis.index for axis in axes)
    chunk = ir.Range(ir.index("chunk"), ir.ZERO, chunks)
    row = ir.linearize(element, buffer.shape)
    partial = ir.Load.of(bins, (row, chunk.index), "bin")

    def finish(total: ir.Var) -> list[ir.Statement]:
        # Adding a zero would change the sign of a negative one.
        is_touched = ir.call(NOT_EQUAL, total, ir.identity(combine, total.type))
        return ir.when(is_touched, ir.Store(buffer, element, total, combine))

    merging = merge_partials(axes, chunk, [partial], [combine], finish)
    binned = ir.Block.of(ir.declare(bins), clone_stage(binning), merging)
    return [*host.statements, ir.If(chunks > 0, binned, ir.Block.of(*otherwise), ())]
