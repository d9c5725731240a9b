"""Finds where a CUDA call makes the host wait, which no CUDA graph can hold."""

from __future__ import annotations

from opforge import ir
from opforge.compiled import CheckedOp, CompositeOp, ShapedOp
from opforge.frontend.composite import table
from opforge.frontend.composite.context import Program
from opforge.ir.builtins import Target


def waits(checked: CheckedOp) -> bool:
    """Whether its own forward may, leaving aside the library's ops that it calls."""
    if isinstance(checked, CompositeOp):
        return bool(torch_functions(checked.body))
    return isinstance(checked, ShapedOp) and fetch_count(checked) > 0


def fetch_count(checked: ShapedOp) -> int:
    """The most integers that one call reads back."""
    hosts = (plan.launches[Target.CUDA].host for plan in checked.plans.values())
    outside = (ir.without(ir.Stage, *host.statements) for host in hosts)
    return max(len(ir.find(ir.Load, *statements)) for statements in outside)


def torch_functions(program: Program) -> list[str]:
    """Those that it calls and that may wait."""
    return [each.name for each in program.uses.functions if each.name in table.WAITING]
