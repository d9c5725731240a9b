"""Orders the axes of a pass's own tables as those of the tensors beside them.

A tape has its iterations first, so that neighbouring points have adjacent elements.
Where lanes run along the iterations instead, those must be the dense axis, and must lie
in the direction in which the loop walks its tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import accesses
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.steps import Steps
from opforge.loops.pack import private_tables


@dataclass(frozen=True)
class _Layout:
    order: list[int]
    flipped: int | None

    def permute(self, values: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        return tuple(values[axis] for axis in self.order)

    def element(self, access: ir.Access) -> tuple[ir.Expr, ...]:
        at = list(access.subscripts)
        if (axis := self.flipped) is not None:
            at[axis] = access.buffer.shape[axis] - 1 - at[axis]
        return self.permute(at)


def order_tables(host: ir.Block) -> ir.Block | None:
    stages = ir.find(ir.Stage, *host.statements)
    if not (layouts := dict(pair for stage in stages for pair in _layouts(stage))):
        return None
    own = (each.buffer for each in private_tables(host) if each.buffer in layouts)
    new = {old: replace(old, shape=layouts[old].permute(old.shape)) for old in own}

    def change(each: ir.Statement) -> list[ir.Statement]:
        if not isinstance(each, ir.Declare | ir.Access) or each.buffer not in new:
            return [each]
        table, layout = new[each.buffer], layouts[each.buffer]
        if isinstance(each, ir.Declare):
            return [replace(each, buffer=table, sizes=layout.permute(each.sizes))]
        return [replace(each, buffer=table, subscripts=layout.element(each))]

    return ir.rewrite(host, change)


def _layouts(stage: ir.Stage) -> Iterator[tuple[ir.Buffer, _Layout]]:
    """In `T[*A, N, *Z]`, either `N` or `Z` may be dense, so `z` stays after `n`."""
    if not (stage.schedule and stage.schedule.sweeps):
        return
    flow, trailing = Dataflow(stage), set[ir.Var]()
    walked: dict[ir.Access, tuple[int, bool]] = {}
    for loop in ir.find(ir.For, stage):
        if loop.index not in stage.schedule.row_loops or loop.order is ir.Order.ANY:
            continue
        steps = Steps(loop)
        direction = steps.direction()
        for access in accesses(loop):
            for axis, step in enumerate(map(steps.of, access.subscripts)):
                if step and access.buffer.role is ir.Role.SCRATCH:
                    walked[access] = axis, step * direction < 0
                elif step:
                    trailing |= flow.sources(*access.subscripts[axis + 1 :])
    for access, (axis, is_against) in walked.items():
        is_last = [bool(flow.sources(at) & trailing) for at in access.subscripts]
        ranks = [(last, each == axis) for each, last in enumerate(is_last)]
        order = sorted(range(len(ranks)), key=ranks.__getitem__)
        yield access.buffer, _Layout(order, axis if is_against else None)
