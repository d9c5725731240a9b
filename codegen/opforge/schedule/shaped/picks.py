"""Gives a stage that reads through an expanded index tensor a loop over whole rows.

In `x[index[e, z], z]`, an index with stride 0 along `z` picks rows. A GPU's threads
then read neighbours anyway, but the CPU would gather each vector one lane at a time.
"""

from __future__ import annotations

from dataclasses import replace

from opforge.lang import ir
from opforge.schedule.shaped import indices as at
from opforge.schedule.shaped.sites import Dependence, loads, ranges
from opforge.schedule.shaped.slices import clone
from opforge.schedule.shaped.survey import Survey, decided, stride


def by_rows(stage: ir.Stage) -> list[ir.Statement]:
    is_flat = not any(isinstance(s, ir.For | ir.Loop) for s in ir.walk(stage.body))
    if not stage.indices or not is_flat:
        return [stage]
    row, length = stage.indices[-1], stage.extents[-1]
    along = [load for load in loads(stage) if load.subscripts[-1:] == (row,)]
    used = Dependence(stage).sources(*(s for load in along for s in load.subscripts))
    readers = [x for x in along if x.var in used and x.buffer.role is ir.Role.ARGUMENT]
    if not readers:
        return [stage]

    def once(s: ir.Statement) -> list[ir.Statement]:
        if isinstance(s, ir.Load) and s in readers:
            return [replace(s, subscripts=(*s.subscripts[:-1], at.ZERO))]
        return [s]

    steps = (stride(load.buffer, len(load.subscripts) - 1) for load in readers)
    is_expanded = at.every(
        [at.less(at.ONE, length), *(at.equal(step, at.ZERO) for step in steps)]
    )
    body = ir.rewrite(stage.body, once)
    [copy] = clone(ir.Block((replace(stage, body=body),)), {}).statements
    assert isinstance(copy, ir.Stage)
    rows = decided(ranges(copy), copy.body.statements, Survey(dense=copy.indices[-1:]))
    return [ir.If(is_expanded, ir.Block((rows,)), ir.Block((stage,)), ())]
