"""Gives a stage that reads through an expanded index tensor a loop over whole rows.

In `x[index[e, z], z]`, an index with stride 0 along `z` picks rows. A GPU's threads
then read neighbours anyway, but the CPU would gather each vector one lane at a time.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loads
from opforge.analysis.expanded_indices import readers
from opforge.opt.slicing import clone


def version_broadcast_index(stage: ir.Stage) -> list[ir.Statement]:
    is_flat = not any(isinstance(s, ir.For | ir.Loop) for s in ir.walk(stage.body))
    if not stage.indices or not is_flat:
        return [stage]
    row, length = stage.indices[-1], stage.extents[-1]
    along = [load for load in loads(stage) if load.subscripts[-1:] == (row,)]
    if not (found := readers(stage, row, along)):
        return [stage]
    is_expanded = ir.every([length > 1, found.is_expanded])
    body = found.reading_at(stage.body, ir.ZERO)
    [copy] = clone(ir.Block((replace(stage, body=body),))).statements
    assert isinstance(copy, ir.Stage)
    rows = replace(copy, schedule=ir.Schedule(vector_axes=copy.indices[-1:]))
    return [ir.If(is_expanded, ir.Block((rows,)), ir.Block((stage,)), ())]
