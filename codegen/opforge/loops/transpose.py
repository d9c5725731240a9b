"""Copies a small operand so that the axis along which lanes may run comes last.

In a channels-last stencil the lanes run along `c`, and `weight[c, u, v]` would be a
gather at every tap of every pixel. Its copy, `[u, v, c]`, is read by whole vectors.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loads, stores
from opforge.analysis.dataflow import Dataflow
from opforge.ir.remarks import names, remark

# The axes of the stage that an operand must ignore, for its copy to be cheap.
_IGNORED_AXES = 3


def transpose_operands(
    stage: ir.Stage, free_layouts: frozenset[str]
) -> list[ir.Statement]:
    """`free_layouts` names the tensors that may well be channels-last."""
    is_free = any(store.buffer.name in free_layouts for store in stores(stage))
    if not (is_free and stage.schedule and stage.schedule.vector_axes):
        return [stage]
    flow, (dense, *others) = Dataflow(stage), stage.schedule.vector_axes
    axes: dict[ir.Buffer, set[int | None]] = {}
    for load in (load for load in loads(stage) if load.buffer.is_read_only):
        ignored = set(stage.indices) - flow.sources(*load.subscripts)
        is_small = dense in ignored and len(ignored) >= _IGNORED_AXES
        is_small &= not flow.is_data(*load.subscripts)
        along = (at for at, s in enumerate(load.subscripts[:-1]) if s in others)
        axes.setdefault(load.buffer, set()).add(next(along, None) if is_small else None)
    moved = {b: at for b, (at, *more) in axes.items() if at is not None and not more}
    if not moved:
        return [stage]
    remark(f"copies {names(moved)} with the axis of the lanes last")

    def turned(values: tuple[ir.Expr, ...], buffer: ir.Buffer) -> tuple[ir.Expr, ...]:
        at = moved[buffer]
        return *values[:at], *values[at + 1 :], values[at]

    copies = {
        b: ir.scratch(f"{b.name}_transposed", b.type, turned(b.shape, b)) for b in moved
    }
    ahead: list[ir.Statement] = []
    for buffer, copy in copies.items():
        every = ir.axes_over(buffer.shape)
        load = ir.Load.of(buffer, (axis.index for axis in every))
        body = ir.Block.of(
            load, ir.Store(copy, turned(load.subscripts, buffer), load.var)
        )
        ahead += ir.declare(copy), ir.Stage.over(every, body, ir.Schedule())

    def redirect(load: ir.Load) -> list[ir.Statement]:
        if (buffer := load.buffer) not in copies:
            return [load]
        at = turned(load.subscripts, buffer)
        return [replace(load, buffer=copies[buffer], subscripts=at)]

    return [*ahead, replace(stage, body=ir.rewrite_each(ir.Load, stage.body, redirect))]
