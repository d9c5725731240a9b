"""Orders the axes of a pass's own tables as those of the tensors beside them.

A tape has its iterations first, so that neighbouring points have adjacent elements.
Where lanes run along the iterations instead, those must be the dense axis.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from opforge import ir
from opforge.analysis.accesses import accesses
from opforge.analysis.dataflow import Dataflow
from opforge.loops.pack import private_tables

_Item = TypeVar("_Item")


def order_tables(host: ir.Block) -> ir.Block | None:
    orders: dict[ir.Buffer, list[int]] = {}
    for stage in ir.find(ir.Stage, *host.statements):
        if stage.schedule and stage.schedule.sweeps:
            orders |= _orders(stage, stage.schedule.row_loops)
    if not orders:
        return None

    def turned(items: tuple[_Item, ...], table: ir.Buffer) -> tuple[_Item, ...]:
        return tuple(items[axis] for axis in orders[table])

    own = (each.buffer for each in private_tables(host) if each.buffer in orders)
    new = {table: replace(table, shape=turned(table.shape, table)) for table in own}

    def change(each: ir.Statement) -> list[ir.Statement]:
        if not isinstance(each, ir.Declare | ir.Access) or each.buffer not in new:
            return [each]
        old = each.buffer
        if isinstance(each, ir.Declare):
            return [replace(each, buffer=new[old], sizes=turned(each.sizes, old))]
        return [replace(each, buffer=new[old], subscripts=turned(each.subscripts, old))]

    return ir.rewrite(host, change)


def _orders(stage: ir.Stage, rows: frozenset[ir.Var]) -> dict[ir.Buffer, list[int]]:
    """In `T[*A, N, *Z]`, either `N` or `Z` may be dense, so `z` stays after `n`."""
    flow, trailing = Dataflow(stage), set[ir.Var]()
    walked: dict[ir.Access, int] = {}
    for access in accesses(stage):
        for axis, subscript in enumerate(access.subscripts):
            if flow.sources(subscript) & rows:
                walked[access] = axis
    for access, axis in walked.items():
        if access.buffer.role is not ir.Role.SCRATCH:
            trailing |= flow.sources(*access.subscripts[axis + 1 :])

    def order(access: ir.Access) -> list[int]:
        is_last = [bool(flow.sources(s) & trailing) for s in access.subscripts]
        return sorted(
            range(len(is_last)), key=lambda a: (is_last[a], a == walked[access])
        )

    return {a.buffer: order(a) for a in walked if a.buffer.role is ir.Role.SCRATCH}
