"""Sums into few elements through private copies of them, in a GPU's shared memory.

The runtime gives each fixed chunk of the points a copy, and writes it to that chunk's
column of a table. The IR shows every term going to column 0. A second stage adds the
columns up, in order.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Range, Site, ranges
from opforge.analysis.vector_axes import scheduled_stage
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir import index_math as at
from opforge.ir.index_math import ZERO
from opforge.ir.intrinsics import BIN_CHUNKS
from opforge.opt.slicing import clone
from opforge.spec.dtypes import DType


def suits(stage: ir.Stage, site: Site) -> bool:
    """Whether a point has at most one term."""
    inner = (step.statement for step in site.steps_from(stage)[1:])
    return not any(isinstance(statement, ir.For | ir.Loop) for statement in inner)


def privatize_or(
    stage: ir.Stage, store: ir.Store, otherwise: list[ir.Statement]
) -> list[ir.Statement]:
    """For a stage that has points, and no other store."""
    buffer, host = store.buffer, build.Builder()
    elements = host.bind(at.product(buffer.shape), "cells")
    terms = at.product(stage.extents)
    size = at.integer(buffer.type.bits // 8)
    chunks = host.bind(ir.Call(BIN_CHUNKS, (terms, elements, size)), "chunks")
    parts = at.scratch("bins", buffer.type, [elements, chunks])

    element = at.number(store.subscripts, buffer.shape), ZERO
    added = replace(store, buffer=parts.buffer, subscripts=element, is_atomic=True)
    body = ir.rewrite(stage.body, lambda s: [added if s is store else s])
    binning = scheduled_stage(
        ranges(stage), body.statements, ir.Schedule(is_binned=True)
    )
    merging = _merge_stage(store, parts.buffer, chunks)
    binned = ir.Block((parts, *clone(ir.Block((binning,)), {}).statements, merging))
    choice = ir.If(at.less(ZERO, chunks), binned, ir.Block(tuple(otherwise)), ())
    return [*host.statements, choice]


def _merge_stage(store: ir.Store, parts: ir.Buffer, chunks: ir.Expr) -> ir.Stage:
    buffer, combine = store.buffer, store.combine
    assert combine
    loops = [Range(ir.Var("cell", DType.i64), ZERO, size) for size in buffer.shape]
    element, chunk = tuple(loop.index for loop in loops), ir.Var("chunk", DType.i64)
    part, total = ir.Var("part", buffer.type), ir.Var("total", buffer.type)
    nothing = build.constant(builtins.identity(combine, buffer.type), buffer.type)
    load = ir.Load(part, parts, (at.number(element, buffer.shape), chunk))
    body = ir.Block((load,), (part,))
    summed = ir.For(
        chunk, ZERO, chunks, body, ir.Order.ANY, (total,), (nothing,), combine
    )
    # Adding a zero would change the sign of a negative one.
    is_touched = build.call(builtins.NOT_EQUAL, total, nothing)
    updated = at.when(is_touched, ir.Store(buffer, element, total, combine))
    schedule = ir.Schedule(row_loops=frozenset([chunk]), inner_length=chunks)
    return scheduled_stage(loops, [summed, *updated], schedule)
