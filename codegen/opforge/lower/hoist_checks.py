"""Makes a kernel's checks stages of their own, ahead of any write."""

from __future__ import annotations

from opforge import ir
from opforge.analysis.accesses import loads
from opforge.analysis.dataflow import split_dependent
from opforge.loops.reorder import drop_unused_axes
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone
from opforge.spec.dtypes import DType

_IS_FRESH = ir.Read(0, "is_fresh", DType.bool, ir.Field.SETTING)


def hoist_checks(body: ir.Block) -> ir.Block | None:
    """None if a check needs something that the kernel itself writes."""
    # What follows from the arguments alone is shared, as the tensors' shapes name it.
    sizes, rest = split_dependent(body.statements, lambda s: not isinstance(s, ir.Let))
    checks = ir.Block(ir.without(ir.Store | ir.Declare | ir.Invert | ir.Routine, *rest))
    checks = eliminate_dead_code(ir.map_stages(checks, drop_unused_axes))
    if not all(load.buffer.is_read_only for load in loads(*checks.statements)):
        return None
    return ir.Block.of(*sizes, *ir.when(~_IS_FRESH, *clone(checks).statements), *rest)
