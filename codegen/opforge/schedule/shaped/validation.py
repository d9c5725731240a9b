"""Makes a kernel's checks a pass of their own, ahead of any write."""

from __future__ import annotations

from opforge.lang import builder as build
from opforge.lang import ir
from opforge.schedule.prune import prune
from opforge.schedule.shaped import stages
from opforge.schedule.shaped.indices import when
from opforge.schedule.shaped.sites import loads
from opforge.schedule.shaped.slices import clone, without
from opforge.spec.dtypes import DType

_IS_FRESH = ir.Read(0, "is_fresh", DType.bool, ir.Field.SETTING)


def validated(body: ir.Block) -> ir.Block | None:
    """None if a check needs something that the kernel itself writes."""
    checks = ir.Block(
        without(body.statements, ir.Store, ir.Declare, ir.Invert, ir.Routine)
    )
    checks = prune(stages.each(checks, stages.trimmed))
    if any(x.buffer.role is not ir.Role.ARGUMENT for x in loads(*checks.statements)):
        return None
    first = when(build.negation(_IS_FRESH), *clone(checks, {}).statements)
    return ir.Block((*first, *body.statements))
