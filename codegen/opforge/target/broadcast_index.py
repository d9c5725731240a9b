"""Gives a stage that reads through an expanded index tensor a loop over whole rows.

A GPU's threads then read neighbours anyway, but the CPU would gather each vector one
lane at a time.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import has_loop, loads
from opforge.opt.slicing import clone_stage
from opforge.reduce.expanded_indices import pin_index_loads


def version_broadcast_index(stage: ir.Stage) -> list[ir.Statement]:
    if not stage.indices or has_loop(stage):
        return [stage]
    row, length = stage.indices[-1], stage.extents[-1]
    along = [load for load in loads(stage) if load.subscripts[-1:] == (row,)]
    if not (found := pin_index_loads(stage, row, ir.ZERO, along)):
        return [stage]
    body, is_expanded = found
    rows = clone_stage(replace(stage, body=body))
    rows = replace(rows, schedule=ir.Schedule(vector_axes=rows.indices[-1:]))
    has_rows = (length > 1) & is_expanded
    return [ir.If(has_rows, ir.Block.of(rows), ir.Block.of(stage), ())]
