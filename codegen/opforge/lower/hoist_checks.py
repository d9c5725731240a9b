"""Makes a kernel's checks stages of their own, ahead of any write."""

from __future__ import annotations

from opforge import ir
from opforge.analysis.accesses import can_fail, early_loads, loads, stored_buffers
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
    checks = _only_checks(*rest)
    if not all(load.buffer.is_read_only for load in loads(*checks.statements)):
        return None
    return ir.Block.of(*sizes, *ir.when(~_IS_FRESH, *clone(checks).statements), *rest)


def hoist_checks_above_writes(body: ir.Block) -> ir.Block | None:
    """Ahead of the first write to an argument. None if one needs a later value."""
    whole = body.statements
    writers = (s for s in whole if any(buffer.is_written for buffer in _changed(s)))
    first = next(map(whole.index, writers), len(whole))
    if not can_fail(*whole[first:]):
        return body
    sizes, rest = split_dependent(whole[first:], lambda s: not isinstance(s, ir.Let))
    checks, early = _only_checks(*rest), {load.var for load in early_loads(*rest)}
    stored, filled = stored_buffers(*rest), _filled(*rest)
    for load in loads(*checks.statements):
        root = load.buffer.root
        if root in filled or (root in stored and load.var not in early):
            return None
    return ir.Block.of(*whole[:first], *sizes, *clone(checks).statements, *rest)


def _only_checks(*statements: ir.Statement) -> ir.Block:
    kept = ir.without(ir.Store | ir.Declare | ir.Invert | ir.Routine, *statements)
    return eliminate_dead_code(ir.map_stages(ir.Block(kept), drop_unused_axes))


def _changed(statement: ir.Statement) -> set[ir.Buffer]:
    return stored_buffers(statement) | _filled(statement)


def _filled(*statements: ir.Statement) -> set[ir.Buffer]:
    """The tensors that the host makes, or hands to the runtime."""
    found: list[ir.Buffer] = []
    for each in ir.within(*statements):
        if isinstance(each, ir.Declare):
            found.append(each.buffer)
        elif isinstance(each, ir.Routine):
            found += each.buffers
        elif isinstance(each, ir.Invert):
            found += (table for i in each.inverses for table in (i.starts, i.order))
    return {buffer.root for buffer in found if not buffer.is_read_only}
