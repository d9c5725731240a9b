"""Copies an operand that is read many times, with the axis of the lanes last.

In a channels-last stencil the lanes run along `c`, and `weight[c, u, v]` would be a
gather at every tap of every pixel. In `sum(x[n, d] * y[m, d] for d in range(D))` with a
small `D`, they run along `m`. Vectors can read the copies, `[u, v, c]` and `[d, m]`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from opforge import ir
from opforge.analysis.accesses import has_loop, loads, sites, stores
from opforge.analysis.dataflow import Dataflow
from opforge.ir.intrinsics import SAME_BITS
from opforge.ir.remarks import names, remark
from opforge.opt.slicing import clone

# The axes of the stage that an operand must ignore, for its copy to cost little.
_IGNORED_AXES = 3
# Along a row of this length at most, adding up the lanes takes longer than the terms.
_SHORT_ROW = 32
# A copy is worth making if it is read this often.
_MIN_READS = 4


def transpose_weights(
    stage: ir.Stage, free_layouts: frozenset[str]
) -> list[ir.Statement]:
    """`free_layouts` names the tensors that may well be channels-last."""
    is_free = any(store.buffer.name in free_layouts for store in stores(stage))
    if not (is_free and stage.schedule and stage.schedule.vector_axes):
        return [stage]
    flow, (dense, *others) = Dataflow(stage), stage.schedule.vector_axes
    axes: dict[ir.Buffer, set[int | None]] = {}
    for load in (load for load in loads(stage) if load.buffer.is_read_only):
        used = flow.sources(*load.subscripts)
        # An axis also moves a load through where its loop starts, as in a pool.
        starts = (flow.ranges[index].start for index in used & flow.ranges.keys())
        ignored = set(stage.indices) - used - flow.sources(*starts)
        is_small = dense in ignored and len(ignored) >= _IGNORED_AXES
        is_small &= not flow.is_data(*load.subscripts)
        # Those two may be coalesced, and the copy would part their axes.
        is_small &= all(two != stage.indices[-2:] for two in pairwise(load.subscripts))
        along = (at for at, s in enumerate(load.subscripts[:-1]) if s in others)
        axes.setdefault(load.buffer, set()).add(next(along, None) if is_small else None)
    moved = {b: at for b, (at, *more) in axes.items() if at is not None and not more}
    return _transposed(stage, moved) if moved else [stage]


def transpose_contracted(stage: ir.Stage) -> list[ir.Statement]:
    """Takes the lanes off the short rows of a contraction.

    The row's length alone decides that. The other sizes decide only whether to copy,
    which changes no sum. See Note [The order of a sum].
    """
    schedule, flow = stage.schedule, Dataflow(stage)
    assert schedule
    rows = [s for s in ir.find(ir.For, stage) if s.index in schedule.row_loops]
    is_plain = all(s.combine and not has_loop(*s.body.statements) for s in rows)
    if schedule.has_barriers or not (schedule.vector_axes and rows and is_plain):
        return [stage]
    lanes, operands = schedule.vector_axes[0], loads(*rows)
    moved: dict[ir.Buffer, int] = {}
    is_reread: list[ir.Expr] = []
    for site in (site for site in sites(stage) if site.access in operands):
        buffer, at = site.access.buffer, site.access.subscripts
        ignored = [r for r in site.ranges if r.index not in flow.sources(*at)]
        is_fixed = all(flow.is_fixed(r.index) for r in site.ranges)
        if not (ignored and is_fixed and buffer.is_read_only) or flow.is_data(*at):
            return [stage]
        if lanes in flow.sources(*at):
            if lanes not in at[:-1] or at[-1] not in schedule.row_loops:
                return [stage]
            moved[buffer] = at.index(lanes)
            is_reread.append(ir.product(map(ir.trip_count, ignored)) >= _MIN_READS)
            # A coalesced index runs on past its axis, which the copy takes elsewhere.
            stop, size = flow.ranges[lanes].stop, buffer.shape[moved[buffer]]
            is_reread += [] if stop is size else [stop <= size]
    if not moved:
        return [stage]

    is_long, takes_rows = schedule.inner_length > _SHORT_ROW, schedule.takes_rows
    takes_rows = takes_rows and takes_rows & is_long
    copies = ~(takes_rows or is_long) & ir.every(is_reread)
    own = {index: replace(index) for index in stage.indices}
    guides = tuple(
        ir.LayoutGuide(guide.buffer, {own[i]: axis for i, axis in guide.axes.items()})
        for guide in schedule.guides
        if guide.buffer not in moved
    )
    columns = replace(
        schedule,
        guides=guides,
        vector_axes=(own[lanes],),
        row_loops=frozenset(),
        takes_rows=None,
    )
    copy = ir.Stage(tuple(own.values()), stage.extents, clone(stage.body, own), columns)
    rest = replace(stage, schedule=replace(schedule, takes_rows=takes_rows))
    sides = ir.Block.of(*_transposed(copy, moved)), ir.Block.of(rest)
    return [ir.If(ir.Call(SAME_BITS, (copies,)), *sides, ())]


def _transposed(stage: ir.Stage, moved: Mapping[ir.Buffer, int]) -> list[ir.Statement]:
    """The stage after those that copy each of these operands, with this axis last."""
    assert stage.schedule
    lanes = stage.schedule.vector_axes
    remark(f"copies {names(moved)} with the axis of the lanes last")

    def turned(values: tuple[ir.Expr, ...], buffer: ir.Buffer) -> tuple[ir.Expr, ...]:
        at = moved[buffer]
        return *values[:at], *values[at + 1 :], values[at]

    copies = {
        b: ir.scratch(f"{b.name}_transposed", b.type, turned(b.shape, b)) for b in moved
    }
    ahead: list[ir.Statement] = []
    for buffer, copy in copies.items():
        every = ir.axes_over(buffer.shape)
        load = ir.Load.of(buffer, (axis.index for axis in every))
        body = ir.Block.of(
            load, ir.Store(copy, turned(load.subscripts, buffer), load.var)
        )
        ahead += ir.declare(copy), ir.Stage.over(every, body, ir.Schedule())

    def redirect(load: ir.Load) -> list[ir.Statement]:
        buffer, at = load.buffer, load.subscripts
        if buffer not in copies or at[moved[buffer]] not in lanes:
            return [load]
        return [replace(load, buffer=copies[buffer], subscripts=turned(at, buffer))]

    return [*ahead, replace(stage, body=ir.rewrite_each(ir.Load, stage.body, redirect))]
