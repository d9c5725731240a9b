"""Sums into few elements through private copies of them, in a GPU's shared memory.

The runtime gives each fixed chunk of the points a copy, and writes it to that chunk's
column of a table. The IR shows every term going to column 0. A second stage adds the
columns up, in order.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Site
from opforge.ir import builtins
from opforge.ir.intrinsics import BIN_CHUNKS
from opforge.loops.rfactor import merge_partials
from opforge.opt.slicing import clone


def suits(stage: ir.Stage, site: Site) -> bool:
    """Whether a point has at most one term."""
    inner = (step.statement for step in site.steps_from(stage)[1:])
    return not any(isinstance(statement, ir.For | ir.Loop) for statement in inner)


def privatize_or(
    stage: ir.Stage, store: ir.Store, otherwise: list[ir.Statement]
) -> list[ir.Statement]:
    """For a stage that has points, and no other store."""
    buffer, host = store.buffer, ir.Builder()
    elements = host.bind(ir.product(buffer.shape), "cells")
    terms = ir.product(stage.extents)
    size = ir.integer(buffer.type.bits // 8)
    chunks = host.bind(ir.Call(BIN_CHUNKS, (terms, elements, size)), "chunks")
    parts = ir.declare(ir.scratch("bins", buffer.type, [elements, chunks]))

    element = ir.linearize(store.subscripts, buffer.shape), ir.ZERO
    added = replace(store, buffer=parts.buffer, subscripts=element, is_atomic=True)
    body = ir.rewrite(stage.body, lambda s: [added if s is store else s])
    binning = ir.Stage.over(
        ir.ranges(stage), ir.Block.of(*body.statements), ir.Schedule(is_binned=True)
    )
    merging = _merge_stage(store, parts.buffer, chunks)
    binned = ir.Block((parts, *clone(ir.Block((binning,))).statements, merging))
    choice = ir.If(chunks > 0, binned, ir.Block(tuple(otherwise)), ())
    return [*host.statements, choice]


def _merge_stage(store: ir.Store, parts: ir.Buffer, chunks: ir.Expr) -> ir.Stage:
    buffer, combine = store.buffer, store.combine
    assert combine
    axes, chunk = ir.axes_over(buffer.shape), ir.Range(
        ir.index("chunk"), ir.ZERO, chunks
    )
    element = tuple(axis.index for axis in axes)
    partial = ir.Load.of(
        parts, (ir.linearize(element, buffer.shape), chunk.index), "bin"
    )

    def finish(total: ir.Var) -> list[ir.Statement]:
        # Adding a zero would change the sign of a negative one.
        is_touched = ir.call(
            builtins.NOT_EQUAL, total, ir.identity(combine, total.type)
        )
        return ir.when(is_touched, ir.Store(buffer, element, total, combine))

    return merge_partials(axes, chunk, [partial], [combine], finish)
