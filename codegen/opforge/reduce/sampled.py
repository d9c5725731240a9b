"""Shares the work on a sampled position among its taps and its channels.

A position is *sampled* if it is rounded from a float that data decides, as in a warp or
a splat. Working out its taps costs more than moving one channel's values.

A GPU rerolls the taps, so that one sort serves them all. The CPU takes a vector of
positions at a time, and loops over the channels inside.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import (
    Site,
    accesses,
    loaded_buffers,
    sites,
    stored_buffers,
    stores,
)
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.analysis.vector_axes import channel, stride
from opforge.ir import builtins
from opforge.ir.intrinsics import SHARES
from opforge.ir.remarks import names, remark
from opforge.loops.reorder import serialize
from opforge.loops.reroll import reroll_stores
from opforge.loops.sink import split_with_tests
from opforge.loops.split import split
from opforge.opt.slicing import clone_stage

# Fewer dense channels than this would leave most of a CPU's lanes idle.
_MANY_CHANNELS = 16


def gather_taps(ints: SymbolicInts, stage: ir.Stage) -> list[ir.Statement]:
    """Makes the taps of each sum one store, where a GPU will be able to list its keys.

    The coordinates of a point that data picks, `t[at, 0]` to `t[at, 2]`, count as taps.
    If an argument decides whether data bounds the loops around them, as a sampling
    ratio may, the calls in which it does not get a stage of their own.
    """
    flow = Dataflow(stage)
    taps = [site for own in _tapped_sums(flow, stage) for site in own]
    loose = {r for site in taps for r in site.ranges if not flow.is_fixed(r.index)}
    fixed: dict[ir.Var, ir.Expr] = {}
    tests: list[ir.Expr] = []
    for loop in (r for r in flow.ranges.values() if r in loose):
        match ints.resolved(loop.stop), loop.stop:
            case ir.Select(test, a, b), ir.Var() as stop if flow.is_host(
                test, loop.start
            ):
                if flow.is_host(a) or flow.is_host(b):
                    fixed[stop] = a if flow.is_host(a) else b
                    tests.append(test if flow.is_host(a) else ~test)
    if len(tests) < len(loose):
        return [stage]
    rolled = stage
    if fixed:
        rolled = clone_stage(replace(stage, body=ir.substitute(stage.body, fixed)))
    for buffer in dict.fromkeys(site.access.buffer for site in taps):
        own = [site for site in sites(rolled) if site.access.buffer is buffer]
        rolled = reroll_stores(rolled, own) or rolled
    if not fixed:
        return [rolled]
    return [ir.If(ir.every(tests), ir.Block.of(rolled), ir.Block.of(stage), ())]


def _sums(stage: ir.Stage) -> Iterator[list[Site]]:
    """The stores into each tensor that collides, and only gets floats added."""
    for buffer in dict.fromkeys(s.buffer for s in stores(stage) if s.collides):
        own = [s for s in sites(stage) if s.access.buffer.root is buffer.root]
        if buffer.type.is_float and all(
            isinstance(store := site.access, ir.Store)
            and (store.buffer, store.combine) == (buffer, builtins.ADD)
            for site in own
        ):
            yield own


def _is_sampled(flow: Dataflow, own: list[Site]) -> bool:
    return all(any(map(flow.is_sampled, site.access.subscripts)) for site in own)


def _tapped_sums(flow: Dataflow, stage: ir.Stage) -> Iterator[list[Site]]:
    for own in _sums(stage):
        elements = [site.access.subscripts for site in own]
        has_coordinates = all(flow.is_data(*at) for at in elements) and any(
            all(isinstance(each, ir.Const) for each in column)
            and len(set(map(ir.structural_key, column))) > 1
            for column in zip(*elements, strict=True)
        )
        if has_coordinates or _is_sampled(flow, own):
            yield own


def _is_plain(flow: Dataflow, stage: ir.Stage) -> bool:
    """Whether every lane would run the same loops, and read nothing that one writes."""
    return (
        all(map(flow.is_fixed, flow.ranges))
        and not ir.contains(ir.Loop, stage)
        and stored_buffers(stage).isdisjoint(loaded_buffers(stage))
    )


def _channels(flow: Dataflow, stage: ir.Stage) -> ir.Range | None:
    found = (channel(flow, stage, access.subscripts) for access in accesses(stage))
    return next((flow.ranges[index] for index in found if index), None)


def sink_channels(stage: ir.Stage) -> list[ir.Statement]:
    """For the CPU, and a stage that reads at sampled positions."""
    flow = Dataflow(stage)
    if stage.schedule or any(store.collides for store in stores(stage)):
        return [stage]
    if not (axis := _channels(flow, stage)) or not _is_plain(flow, stage):
        return [stage]
    ahead, rest = split_with_tests(stage.body, axis.index)
    shared = (var for each in ahead for var in ir.defined(each) if var.type.is_int)
    if not any(map(flow.is_sampled, shared)):
        return [stage]
    remark(f"works out each sampled position once for all {axis.index.name}")
    body = ir.Block.of(*ahead, *ir.nest([axis], *rest))
    sunk = ir.Stage.over([r for r in ir.ranges(stage) if r != axis], body)
    return ir.when(axis.stop > 0, sunk)


def scatter_in_lanes(
    whole: ir.Stage, otherwise: list[ir.Statement]
) -> list[ir.Statement] | None:
    """For the CPU. The lanes compute their terms together, and add them one by one.

    `otherwise` serves the calls in which many channels lie side by side.
    """
    stage = clone_stage(whole)
    flow, axes = Dataflow(stage), ir.ranges(stage)
    sampled = (own for own in _sums(stage) if _is_sampled(flow, own))
    sums = stores(*(site.access for own in sampled for site in own))
    colliding = {index for store in stores(stage) for index in store.collides}
    taps = [r for r in axes if r.index in colliding and isinstance(r.stop, ir.Const)]
    points = [r for r in axes if r.index in colliding and r not in taps]
    if not points or not _is_plain(flow, stage):
        return None
    if any(store.collides and store not in sums for store in stores(stage)):
        return None
    buffers, lanes = names(store.buffer for store in sums), points[-1]
    remark(f"computes the terms of {buffers} in vectors along {lanes.index.name}")

    def in_turn(store: ir.Store) -> list[ir.Statement]:
        return [replace(store, is_atomic=store in sums)]

    host, point = ir.Builder(binds_reads=True), ir.Builder()
    work = list(ir.rewrite_each(ir.Store, stage.body, in_turn).statements)
    outer = [axis for axis in axes if axis.index not in colliding]
    repeats = ir.product(axis.stop for axis in (*points[:-1], *taps))
    is_dense: ir.Expr = ir.FALSE
    if (axis := _channels(flow, stage)) and axis in outer:
        outer.remove(axis)
        sizes = ir.product(r.stop for r in outer), axis.stop, ir.product(stage.extents)
        threads = host.bind(ir.Call(SHARES, sizes), "threads")
        width = host.bind(ir.ceil_divide(axis.stop, threads), "slice_width")
        slices = host.bind(ir.ceil_divide(axis.stop, width), "slices")
        outer.append(ir.Range(ir.index("slice"), ir.ZERO, slices))
        ahead, rest = split_with_tests(ir.Block.of(*work), axis.index)
        work = [*ahead, *ir.nest([split(point, axis, outer[-1].index, width)], *rest)]
        repeats *= width
        buffer, at = sums[0].buffer, sums[0].subscripts
        if axis.index in at and buffer.role is not ir.Role.SCRATCH:
            is_dense = ir.equal(stride(buffer, at.index(axis.index)), 1)
            is_dense &= axis.stop >= _MANY_CHANNELS
    body = ir.Block.of(*point.statements, *ir.nest([*points, *taps], *work))
    rows = frozenset([lanes.index])
    schedule = ir.Schedule(row_loops=rows, inner_length=lanes.stop, repeats=repeats)
    swept = replace(serialize(ir.Stage.over(outer, body), colliding), schedule=schedule)
    own = ir.when(ir.has_iterations(axes), *host.statements, swept)
    if is_dense is ir.FALSE:
        return own
    return [ir.If(is_dense, ir.Block.of(*otherwise), ir.Block.of(*own), ())]
