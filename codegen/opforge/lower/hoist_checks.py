"""Makes a kernel's checks stages of their own, ahead of any write."""

from __future__ import annotations

from opforge import ir
from opforge.analysis.accesses import loads
from opforge.ir import builder as build
from opforge.ir.index_math import when
from opforge.lower import partition
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone, without
from opforge.spec.dtypes import DType

_IS_FRESH = ir.Read(0, "is_fresh", DType.bool, ir.Field.SETTING)


def hoist_checks(body: ir.Block) -> ir.Block | None:
    """None if a check needs something that the kernel itself writes."""
    shared, rest = _split_sizes(body)
    checks = ir.Block(without(rest, ir.Store, ir.Declare, ir.Invert, ir.Routine))
    checks = eliminate_dead_code(
        partition.map_stages(checks, partition.drop_unused_axes)
    )
    if not all(load.buffer.is_read_only for load in loads(*checks.statements)):
        return None
    first = when(build.negation(_IS_FRESH), *clone(checks, {}).statements)
    return ir.Block((*shared, *first, *rest))


def _split_sizes(body: ir.Block) -> tuple[list[ir.Statement], list[ir.Statement]]:
    """What follows from the arguments alone, and the rest.

    The first part is not copied, since the tensors' shapes name its variables.
    """
    known: set[ir.Var] = set()
    shared: list[ir.Statement] = []
    rest: list[ir.Statement] = []
    for each in body.statements:
        if isinstance(each, ir.Let) and known.issuperset(ir.variables(each.value)):
            known.add(each.var)
            shared.append(each)
        else:
            rest.append(each)
    return shared, rest
