"""Finds the checks whose faults a GPU cannot trace to the elements that they affect.

In `result[e] = table[ids[e]]`, a bad id makes `result[e]` NaN, and that is all it
affects. In `result[ids[e]] += x[e]`, it belongs to no element. Such a fault raises the
call's alarm, which makes every float result NaN. See runtime/cuda/alarm.h.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import can_fail, loaded_buffers, stored_buffers, stores
from opforge.analysis.dataflow import Dataflow
from opforge.target.fault_tolerance import can_mark


class Untraced(ir.Check):
    """A check that raises the alarm when it fails."""


def mark_untraced_checks(body: ir.Block) -> ir.Block:
    """The body, in which the checks of some stages have become `Untraced`."""
    reread = loaded_buffers(*body.statements)

    def untraced(check: ir.Check) -> list[ir.Statement]:
        return [Untraced(check.condition, check.message, check.values)]

    def change(stage: ir.Stage) -> list[ir.Statement]:
        if not can_fail(stage) or _is_traced(stage, reread):
            return [stage]
        return [replace(stage, body=ir.rewrite_each(ir.Check, stage.body, untraced))]

    return ir.map_stages(body, change)


def raises_alarm(stage: ir.Stage) -> bool:
    return ir.contains(Untraced, stage)


def _is_traced(stage: ir.Stage, reread: set[ir.Buffer]) -> bool:
    # What is read again may be an integer, or be compared, and so lose its NaN.
    if reread & stored_buffers(stage):
        return False
    flow = Dataflow(stage)
    floats = (store for store in stores(stage) if store.buffer.type.is_float)
    if not all(can_mark(s) and not flow.is_data(*s.subscripts) for s in floats):
        return False
    return _Flow(stage, flow).shows(stage.body, has_failed=False, is_followed=False)


@dataclass(frozen=True)
class _Flow:
    stage: ir.Stage
    flow: Dataflow

    def shows(self, block: ir.Block, has_failed: bool, is_followed: bool) -> bool:
        """Whether each fault in a block reaches a float store, and misses none.

        The flags say whether a check comes before the block, and such a store after it.
        """
        for at, statement in enumerate(block.statements):
            is_seen = is_followed or _has_floats(*block.statements[at + 1 :])
            if isinstance(statement, ir.Check) and not is_seen:
                return False
            is_nested = bool(ir.blocks(statement))
            if is_nested and not self._inside(statement, has_failed, is_seen):
                return False
            has_failed = has_failed or can_fail(statement)
        return True

    def _inside(self, outer: ir.Statement, has_failed: bool, is_seen: bool) -> bool:
        has_failed = has_failed or (not isinstance(outer, ir.If) and can_fail(outer))
        if has_failed and _has_floats(outer) and self._follows_data(outer):
            return False
        if isinstance(outer, ir.For) and outer.combine and can_fail(outer):
            is_seen = is_seen and all(map(self._keeps_nan, outer.carried))
        elif isinstance(outer, ir.For) and not outer.carried:
            is_seen = False  # A fault ends with its iteration.
        return all(self.shows(side, has_failed, is_seen) for side in ir.blocks(outer))

    def _follows_data(self, outer: ir.Statement) -> bool:
        """A point that has failed reads nothing, so it may go the wrong way here."""
        if isinstance(outer, ir.For):
            return self.flow.is_data(outer.start, outer.stop)
        return not isinstance(outer, ir.If) or self.flow.is_data(outer.condition)

    def _keeps_nan(self, total: ir.Var) -> bool:
        """Whether a reduction is of floats, and never reaches a test or an integer."""
        every = ir.subexpressions(*ir.all_expressions(self.stage.body))
        return total.type.is_float and total not in self.flow.sources(
            *(value for value in every if not value.type.is_float)
        )


def _has_floats(*statements: ir.Statement) -> bool:
    return any(store.buffer.type.is_float for store in stores(*statements))
