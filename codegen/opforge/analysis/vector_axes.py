"""Finds the loops of a stage that are worth vectorizing.

Which of them has unit stride is known only at the call, so each gets a version, and
the launcher picks by the strides of the tensors that the schedule names as guides.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import islice

from opforge import ir
from opforge.analysis.accesses import (
    Site,
    accesses,
    loaded_buffers,
    loads,
    sites,
    stored_buffers,
    stores,
)
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.dependence import never_meet
from opforge.analysis.loop_nests import walk_with_nests
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import trip_counts
from opforge.ir.builtins import Target
from opforge.spec.dtypes import DType

# In a channels-last tensor, this axis has unit stride.
_CHANNEL_AXIS = 1
_IMAGE_RANK = 4
# A row that is shorter than this would leave most lanes idle.
_SHORT_ROW = 8


def choose_schedule(
    ints: SymbolicInts,
    stage: ir.Stage,
    free_layouts: frozenset[str],
    target: Target = Target.SIMD,
) -> ir.Schedule:
    """`free_layouts` names the tensors that may well be channels-last.

    Two kinds of schedule depend on the target. With barriers, a GPU gives its rows to
    teams whatever their strides, and a CPU judges them by the densest tensor that they
    walk. With no tensor to guide it, a CPU's lanes follow the stage's tape.
    """
    traffic = _Traffic(stage)
    guides = traffic.guides()
    if stage.schedule:
        keeps_order = stage.schedule.is_listing or stage.schedule.ordered_axes
        return replace(stage.schedule, guides=() if keeps_order else guides)

    def largest(values: Iterable[ir.Expr]) -> ir.Expr:
        distinct = {ints.value(value): value for value in values}
        return reduce(ir.maximum, distinct.values()) if distinct else ir.ONE

    is_shareable = _is_shareable(ints, stage)
    rows = list(traffic.rows(stage.body))
    waits = not is_shareable and not _updates_own_elements(ints, stage, rows)
    if waits and any(store.is_atomic for store in stores(stage)):
        rows = []
    elif waits and target is Target.CUDA:
        rows = list(traffic.rows(stage.body, prefers_grids=True))
    axes = [*_dense(guides[-1], free_layouts)] if guides else []
    if not guides and target is Target.SIMD:
        axes += _taped_axis(stage)
    channels = (channel(traffic.flow, stage, a.subscripts) for a in accesses(stage))
    axes += islice(filter(None, channels), 1)
    axes += traffic.image_channels(rows)
    row_stride = largest(stride(*pair) for r in rows for pair in traffic.walked(r))
    if waits and rows and target is Target.SIMD:
        row_stride = traffic.nearest_stride(rows)
    schedule = ir.Schedule(
        guides,
        tuple(dict.fromkeys(axes)),
        frozenset(loop.index for loop in rows),
        is_shareable=is_shareable,
        has_barriers=waits and bool(rows),
        inner_length=largest(map(traffic.length, rows or ir.find(ir.For, stage))),
        row_stride=row_stride,
        repeats=largest(traffic.repeats(rows)),
    )
    return replace(schedule, takes_rows=_takes_rows(traffic, schedule, rows))


def _takes_rows(
    traffic: _Traffic, schedule: ir.Schedule, rows: list[ir.For]
) -> ir.Expr | None:
    """Decides by the rows alone if they round. See Note [The order of a sum].

    The length of a segment is guessed from the number of points, so nothing would gain.
    """
    is_ragged = any(traffic.flow.is_data(loop.start) for loop in rows)
    if is_ragged or not any(map(rounds_by_order, rows)):
        return None
    length = schedule.inner_length
    takes = length >= _SHORT_ROW
    if schedule.has_barriers:
        return takes & (traffic.nearest_stride(rows) < _SHORT_ROW)
    if not schedule.vector_axes:
        return takes
    for extent in traffic.sliding_extents(rows, schedule.vector_axes):
        takes &= (length >= 2 * _SHORT_ROW) | (extent < length)
    picked = traffic.picked_rows(rows, schedule.vector_axes)
    strides = schedule.row_stride, *(stride(*pair) for pair in dict.fromkeys(picked))
    return takes & ir.every(each < 2 for each in strides)


def rounds_by_order(loop: ir.For) -> bool:
    """Even the greatest of some floats does, since it may be either zero."""
    return bool(loop.combine) and any(total.type.is_float for total in loop.carried)


class _Traffic:
    """How a stage's indices move through memory."""

    def __init__(self, stage: ir.Stage) -> None:
        self._stage, self.flow = stage, Dataflow(stage)
        # A schedule's own tensors count only where the terms themselves go there.
        self._data = [
            a
            for a in accesses(stage)
            if a.buffer.role is not ir.Role.SCRATCH or getattr(a, "is_atomic", False)
        ]

    def guides(self) -> tuple[ir.LayoutGuide, ...]:
        written: list[ir.Access] = [a for a in self._data if isinstance(a, ir.Store)]
        # Where a stage fills only tables, lanes should run along their last axes.
        tables = [] if written or self._stage.schedule else stores(self._stage)
        ends = {at for store in tables for at in store.subscripts[-1:]}

        def volume(access: ir.Access) -> tuple[int, bool, bool, bool]:
            """Indices would give their values' lanes twice the width."""
            used = self.flow.sources(*access.subscripts) & self.flow.ranges.keys()
            has_values = access.buffer.type is not DType.i64
            is_store = isinstance(access, ir.Store)
            return len(used), has_values, is_store, not used.isdisjoint(ends)

        leading = [max(some, key=volume) for some in (self._data, written) if some]
        return tuple(map(self._guide, dict.fromkeys(leading)))

    def _guide(self, access: ir.Access) -> ir.LayoutGuide:
        flow = self.flow
        axes: dict[ir.Var, int] = {}
        alone: dict[ir.Var, int] = {}
        for axis, subscript in enumerate(access.subscripts):
            if flow.is_sampled(subscript):
                continue
            used = flow.sources(subscript)
            used |= flow.sources(
                *(flow.ranges[v].start for v in used & flow.ranges.keys())
            )
            moving = [index for index in self._stage.indices if index in used]
            axes |= dict.fromkeys(moving, axis)
            # In `t[b, index[b, e]] += ...`, a step of `b` is a step to another row.
            is_picked = getattr(access, "collides", None) and flow.is_data(subscript)
            if len(moving) == 1 and not (is_picked and moving[0] in alone):
                alone[moving[0]] = axis
        # A sorted term's number reaches every axis, but moves only along the keys'.
        return ir.LayoutGuide(access.buffer, axes | alone)

    def walked(self, loop: ir.For) -> list[tuple[ir.Buffer, int]]:
        """The axes that a loop walks along, but for those where data picks a place."""
        flow, index = self.flow, loop.index
        return [
            (access.buffer, axis)
            for access in self._data
            for axis, subscript in enumerate(access.subscripts)
            if index in flow.sources(subscript)
            and (flow.is_fixed(index) or not flow.is_sampled(subscript))
            and not any(
                isinstance(flow.definitions[var], ir.Load)
                and index in flow.sources(var)
                for var in flow.sources(subscript)
            )
        ]

    def nearest_stride(self, rows: list[ir.For]) -> ir.Expr:
        walked = dict.fromkeys(pair for loop in rows for pair in self.walked(loop))
        return reduce(ir.minimum, (stride(*pair) for pair in walked))

    def rows(self, block: ir.Block, prefers_grids: bool = False) -> Iterator[ir.For]:
        """In each nest of parallel loops, the one that walks nearest to a last axis.

        With `prefers_grids`, a grid goes before the reductions in it, for each of which
        a team would have to meet.
        """

        def depth(loop: ir.For) -> tuple[int, int]:
            depths = [len(buffer.shape) - axis for buffer, axis in self.walked(loop)]
            return min(depths), max(depths)

        def is_better(outer: ir.For, inner: ir.For) -> bool:
            is_preferred = prefers_grids and outer.is_grid and not inner.is_grid
            return is_preferred or depth(outer) < depth(inner)

        for outer in block.statements:
            inner = [s for b in ir.blocks(outer) for s in self.rows(b, prefers_grids)]
            if (
                isinstance(outer, ir.For)
                and outer.order is ir.Order.ANY
                and self.walked(outer)
                and all(is_better(outer, loop) for loop in inner)
            ):
                inner = [outer]
            yield from inner

    def image_channels(self, rows: list[ir.For]) -> Iterator[ir.Var]:
        """The dense axis of channels-last images whose pixels are reduced."""
        for loop in (loop for loop in rows if loop.combine):
            for load in (s for s in loads(loop) if len(s.subscripts) >= _IMAGE_RANK):
                at = load.subscripts[_CHANNEL_AXIS]
                walks = loop.index in self.flow.sources(load.subscripts[-1])
                if walks and isinstance(at, ir.Var) and at in self._stage.indices:
                    yield at

    def sliding_extents(
        self, rows: list[ir.For], axes: Collection[ir.Var]
    ) -> list[ir.Expr]:
        """The lengths of the axes that slide a row loop's window. They are as dense."""
        moving = (self.flow.sources(s) for a in self._data for s in a.subscripts)
        shared = [used for used in moving if any(r.index in used for r in rows)]
        sliding = (axis for axis in axes if any(axis in used for used in shared))
        return [self.flow.ranges[axis].stop for axis in sliding]

    def picked_rows(
        self, rows: list[ir.For], axes: Collection[ir.Var]
    ) -> Iterator[tuple[ir.Buffer, int]]:
        """The first axis of `table[ids[j], d]`, for a row loop `j` and an axis `d`."""
        for loop in rows:
            for load in loads(loop):
                for at, subscript in enumerate(load.subscripts):
                    if (
                        load in self._data
                        and loop.index in self.flow.sources(subscript)
                        and self.flow.is_data(subscript)
                        and not self.flow.sources(
                            *load.subscripts[at + 1 :]
                        ).isdisjoint(axes)
                    ):
                        yield load.buffer, at

    def repeats(self, rows: list[ir.For]) -> Iterator[ir.Expr]:
        """How often a point runs each row loop."""
        for statement, nest in walk_with_nests(self._stage.body):
            if statement in rows:
                yield ir.product(self.length(s) for s in nest if isinstance(s, ir.For))

    def length(self, loop: ir.For) -> ir.Expr:
        """A trip count. If data decides, a guess: the points divide what it walks."""
        if self.flow.is_fixed(loop.index):
            return trip_counts.trip_count(loop.start, loop.stop)
        plain = [
            (access.buffer, access.subscripts.index(loop.index))
            for access in self._data
            if loop.index in access.subscripts
        ]
        for buffer, axis in plain or self.walked(loop):
            sharers = self.flow.sources(loop.start)
            axes = (r for r in ir.ranges(self._stage) if r.index in sharers)
            return buffer.shape[axis] // ir.product(r.stop for r in axes)
        return ir.ONE


def _dense(guide: ir.LayoutGuide, free_layouts: frozenset[str]) -> tuple[ir.Var, ...]:
    """The last axis that an index moves along, and those that empty groups uncover."""
    movers, buffer = {axis: index for index, axis in guide.axes.items()}, guide.buffer
    found = []
    for axis in sorted(movers, reverse=True):
        found.append(movers[axis])
        if not buffer.groups[axis]:
            break
    if buffer.name in free_layouts and _CHANNEL_AXIS in movers:
        found.append(movers[_CHANNEL_AXIS])
    return tuple(found)


def _taped_axis(stage: ir.Stage) -> Iterator[ir.Var]:
    """A loop that goes on from a checkpoint, or back, may touch only its tape."""
    loops = (s for s in ir.find(ir.For, stage) if s.carried and not s.combine)
    ends = {at for access in accesses(*loops) for at in access.subscripts[-1:]}
    written = {at for store in stores(stage) for at in store.subscripts[-1:]}
    return (index for index in stage.indices[-1:] if index in ends & written)


def channel(
    flow: Dataflow, stage: ir.Stage, element: tuple[ir.Expr, ...]
) -> ir.Var | None:
    """An axis along which lanes would share the arithmetic of a sampled position."""
    if not (sampled := list(filter(flow.is_sampled, element))):
        return None
    deciding = flow.sources(*sampled)
    free = (i for i in reversed(stage.indices) if i in element and i not in deciding)
    return next(free, None)


def _is_shareable(ints: SymbolicInts, stage: ir.Stage) -> bool:
    written: dict[ir.Buffer, list[Site]] = defaultdict(list)
    for site in (s for s in sites(stage) if isinstance(s.access, ir.Store)):
        written[site.access.buffer.root].append(site)
    is_read = not loaded_buffers(stage).isdisjoint(written)
    return not is_read and all(never_meet(ints, own) for own in written.values())


def _updates_own_elements(
    ints: SymbolicInts, stage: ir.Stage, rows: list[ir.For]
) -> bool:
    """Whether the stage can share its rows, though it reads arguments that it writes.

    Row loops over one range give each thread the same indices. So a thread sees its
    own stores, and no other's, if all reach one row of a tensor by that index alone.
    """
    own: dict[ir.Buffer, list[Site]] = defaultdict(list)
    for site in sites(stage):
        own[site.access.buffer.root].append(site)

    def place(site: Site) -> tuple[object, ...] | None:
        at, loops = site.access.subscripts, site.loops
        row = next((loop for loop in rows if loops == (loop,)), None)
        if not row or row.index not in at:
            return None
        others = [None if each is row.index else ints.value(each) for each in at]
        return site.access.buffer, ints.value(row.start), ints.value(row.stop), *others

    read = loaded_buffers(stage)
    for root in stored_buffers(stage):
        if root not in read:
            is_apart = never_meet(ints, own[root])
        else:
            places = set(map(place, own[root])) if root.is_written else {None}
            is_apart = len(places) == 1 and None not in places
        if not is_apart:
            return False
    return not any(store.collides or store.is_atomic for store in stores(stage))


def stride(buffer: ir.Buffer, axis: int) -> ir.Expr:
    name = f"{buffer.name}_stride"
    return ir.Read(buffer.slot, name, DType.i64, ir.Field.STRIDE, axis)
