"""Finds where a CUDA call makes the host wait, which no CUDA graph can hold."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from opforge import ir
from opforge.compiled import CheckedOp, CompositeOp, ShapedOp
from opforge.frontend.composite import table
from opforge.frontend.composite.context import Program
from opforge.ir.builtins import Target
from opforge.spec.declarations import Op


def waiting(ops: Iterable[CheckedOp]) -> set[Op]:
    """The ops whose forward may wait, itself or in what it calls."""
    by_op = {checked.op: checked for checked in ops}

    @cache
    def waits(op: Op) -> bool:
        match by_op[op]:
            case ShapedOp() as checked:
                return fetch_count(checked) > 0
            case CompositeOp(_, body):
                return bool(torch_functions(body)) or any(map(waits, body.uses.ops))
        return False

    return set(filter(waits, by_op))


def fetch_count(checked: ShapedOp) -> int:
    """The most integers that one call reads back."""
    hosts = (plan.launches[Target.CUDA].host for plan in checked.plans.values())
    return max(map(_fetch_count, hosts))


def _fetch_count(block: ir.Block) -> int:
    return sum(
        isinstance(statement, ir.Load) + sum(map(_fetch_count, ir.blocks(statement)))
        for statement in block.statements
        if not isinstance(statement, ir.Stage)
    )


def torch_functions(program: Program) -> list[str]:
    """Those that it calls and that may wait."""
    return [each.name for each in program.uses.functions if each.name in table.WAITING]
