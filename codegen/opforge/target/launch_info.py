"""Records what each back end's launcher must be told about a stage."""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import can_fail, has_loop, stores
from opforge.analysis.cost import block_cost, held_values
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.loop_nests import walk_with_nests
from opforge.ir.builtins import Target
from opforge.reduce.strategy import scatters
from opforge.target.fault_attribution import raises_alarm
from opforge.target.gpu_versions import count_lanes


def describe_launch(
    stage: ir.Stage, target: Target, keeps_target: ir.Expr | None = None
) -> list[ir.Statement]:
    body, fails = stage.body, can_fail(stage)
    has_lanes = any(v.kind is ir.VersionKind.AXIS for v in stage.versions)
    launch = ir.LaunchInfo(
        cost=block_cost(body, trip_count=1),
        held_values=held_values(body),
        has_loop=has_loop(stage),
        can_fail=fails,
        raises_alarm=raises_alarm(stage),
        keeps_target=keeps_target if fails else None,
        spaces_lanes=has_lanes and any(store.is_atomic for store in stores(stage)),
        adds_in_order=has_lanes and target is Target.SIMD and scatters(stage),
        lanes=count_lanes(stage) if target is Target.CUDA else None,
    )
    return [replace(stage, launch=launch)]


def count_nested_loops(stage: ir.Stage) -> list[ir.Statement]:
    """Makes `repeats` cover a point's whole nest, since the work decides the threads.

    The `inner_length` of a stage with no row loop is only that of its longest loop.
    """
    schedule, flow = stage.schedule, Dataflow(stage)
    assert schedule
    if schedule.row_loops or not ir.is_number(schedule.repeats, 1):
        return [stage]
    counts: list[ir.Expr] = []
    for loop, around in walk_with_nests(stage.body):
        if isinstance(loop, ir.For) and not has_loop(*loop.body.statements):
            nest = (s for s in (*around, loop) if isinstance(s, ir.For))
            known = [ir.trip_count(s) for s in nest if flow.is_fixed(s.index)]
            counts += [ir.product(known)] if len(known) > 1 else []
    if not counts:
        return [stage]
    repeats = ir.maximum(ir.largest(counts) // ir.maximum(schedule.inner_length, 1), 1)
    return [replace(stage, schedule=replace(schedule, repeats=repeats))]
