"""Loop interchange: moves loops between a stage's axes and its body."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import has_loop, stores
from opforge.analysis.dataflow import Dataflow
from opforge.ir import trip_counts
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone
from opforge.spec.limits import MAX_AXES


def serialize(stage: ir.Stage, indices: Collection[ir.Var]) -> ir.Stage:
    """Runs some axes and inner grids in order. Such axes move inside the others."""

    def in_order(loop: ir.For) -> list[ir.Statement]:
        order = ir.Order.SEQUENTIAL if loop.index in indices else loop.order
        return [replace(loop, order=order)]

    inner = [axis for axis in ir.ranges(stage) if axis.index in indices]
    nested = ir.Block(ir.nest(inner, *stage.body.statements))
    body = ir.rewrite_each(ir.For, nested, in_order)
    return ir.Stage.over([axis for axis in ir.ranges(stage) if axis not in inner], body)


def collapse_grids(stage: ir.Stage) -> list[ir.Statement]:
    """Takes a nested grid into the stage's own, if what is ahead is cheap to redo."""
    match stage.body.statements:
        case [*before, ir.For(index, start, stop, body, is_grid=True)] if (
            len(stage.indices) < MAX_AXES
            and not (stores(*before) or has_loop(*before))
            and Dataflow(stage).is_host(start, stop)
        ):
            # The checks ahead of an empty grid are still made.
            checks = drop_unused_axes(replace(stage, body=ir.Block.of(*before)))
            if checks := list(clone(ir.Block.of(*checks)).statements):
                checks = ir.when(~(start < stop), *checks)
            if not ir.is_number(start, 0):
                before.append(ir.Let(own := replace(index), start + index))
                body = ir.substitute(body, {index: own})
            axis = ir.Range(index, ir.ZERO, trip_counts.trip_count(start, stop))
            inner = ir.Block.of(*before, *body.statements)
            whole = ir.Stage.over([*ir.ranges(stage), axis], inner)
            return [*checks, *collapse_grids(whole)]
    return [stage]


def drop_unused_axes(stage: ir.Stage) -> list[ir.Statement]:
    """A stage that only checks need not run along the axes that its checks ignore."""
    body = eliminate_dead_code(stage.body)
    if stores(*body.statements) or not body.statements:
        return [replace(stage, body=body)] if body.statements else []
    used = ir.free_variables(body)
    kept = [axis for axis in ir.ranges(stage) if axis.index in used]
    unused = (axis for axis in ir.ranges(stage) if axis not in kept)
    return ir.when(ir.has_iterations(unused), ir.Stage.over(kept, body))
