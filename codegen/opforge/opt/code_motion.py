"""Code motion within a stage: takes values out of the loops and branches around them.

    for m in range(M):                     x_value = x[n]
        if m != n:                   ->    for m in range(M):
            total += x[n] - y[m]               if m != n:
                                                   total += x_value - y[m]

A compiler would not do this for a load of several lanes, which has branches of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import entered, loads
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir.remarks import names, remark


def hoist(
    around: ir.Statement, can_move: Callable[[ir.Let | ir.Load], bool]
) -> list[ir.Statement]:
    """What can move and reads only from outside, and then the rest of a statement."""
    inner = set(ir.definitions(around))
    moved: list[ir.Statement] = []
    for each in ir.within(around):
        is_ready = inner.isdisjoint(ir.variables(*ir.expressions(each)))
        if isinstance(each, ir.Let | ir.Load) and is_ready and can_move(each):
            moved.append(each)
            inner.remove(each.var)
    rest = ir.rewrite(ir.Block.of(around), lambda s: [] if s in moved else [s])
    return [*moved, *rest.statements]


def is_in_range(load: ir.Load, known: Facts) -> bool:
    pairs = zip(load.subscripts, load.buffer.shape, strict=True)
    return all(known.proves(ir.in_range(at, ir.ZERO, size)) for at, size in pairs)


def hoist_loads(host: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    """Loads a point's own operands once, ahead of the loops that use them."""
    facts = Facts(SymbolicInts.of(host, sizes, wraps=False))
    return ir.map_stages(host, lambda stage: [_hoist_loads(stage, facts)])


def _hoist_loads(stage: ir.Stage, facts: Facts) -> ir.Stage:
    assert stage.schedule
    flow, axes = Dataflow(stage), stage.schedule.vector_axes
    hoisted: list[ir.Buffer] = []

    def is_safe(each: ir.Let | ir.Load) -> bool:
        """The loop may have no iterations, and a branch in it may not be taken."""
        if isinstance(each, ir.Let):
            return True
        if not each.buffer.is_read_only or flow.is_data(*each.subscripts):
            return False
        used = flow.sources(*each.subscripts)
        around = (s for s in ir.find(ir.For, stage) if s.index in used)
        known = facts.given(*entered(stage), *(c for s in around for c in entered(s)))
        return is_in_range(each, known)

    def change(loop: ir.For) -> list[ir.Statement]:
        *moved, rest = hoist(loop, is_safe)
        own = [s.buffer for s in loads(*moved) if flow.sources(s.var) & set(axes)]
        hoisted.extend(own)
        return [*moved, rest] if own else [loop]

    body = ir.rewrite_each(ir.For, stage.body, change) if axes else stage.body
    if not hoisted:
        return stage
    remark(f"loads {names(hoisted)} once, ahead of a loop")
    return replace(stage, body=body)
