"""Finds the loops of a stage that are worth vectorizing.

Which of them has unit stride is known only at the call, so each gets a version, and
the launcher picks by the strides of the tensors that the schedule names as guides.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice

from opforge import ir
from opforge.analysis.accesses import Dependence, Range, Site, sites
from opforge.analysis.dependence import never_meet
from opforge.analysis.symbolic_int import Algebra
from opforge.ir import builder as build
from opforge.ir import builtins, trip_counts
from opforge.ir import index_math as at
from opforge.spec.dtypes import DType

# In a channels-last tensor, this axis has unit stride.
_CHANNEL_AXIS = 1


def scheduled_stage(
    loops: Sequence[Range],
    statements: Iterable[ir.Statement],
    schedule: ir.Schedule | None = None,
) -> ir.Stage:
    """A stage whose maker has chosen its schedule, which lacks only layout guides."""
    indices, extents = tuple(r.index for r in loops), tuple(r.stop for r in loops)
    body = ir.Block(tuple(statements))
    return ir.Stage(indices, extents, body, schedule or ir.Schedule())


def choose_schedule(
    algebra: Algebra, stage: ir.Stage, free_layouts: frozenset[str]
) -> ir.Schedule:
    """`free_layouts` names the tensors that may well be channels-last."""
    dependence, found = Dependence(stage), list(sites(ir.Block((stage,))))
    data = [site for site in found if _is_data(site.access)]

    def traffic(site: Site) -> tuple[int, bool]:
        used = dependence.sources(*site.access.subscripts) & dependence.ranges.keys()
        return len(used), isinstance(site.access, ir.Store)

    written = [site for site in data if isinstance(site.access, ir.Store)]
    leading = [max(some, key=traffic) for some in (data, written) if some]
    guides = tuple(_guide(dependence, stage, site) for site in dict.fromkeys(leading))
    if stage.schedule:
        return replace(stage.schedule, guides=guides)
    is_shareable = _is_shareable(algebra, found)
    rows = list(_rows(dependence, stage.body, data)) if is_shareable else []
    dense = _dense(guides[-1], free_layouts) if guides else ()
    channels = (channel(dependence, stage, site.access.subscripts) for site in found)
    inner = [s for s in ir.walk(stage.body) if isinstance(s, ir.For)]
    lengths = [_length(dependence, stage, loop, data) for loop in rows or inner]
    strides = [
        stride(*pair) for loop in rows for pair in _moved(dependence, loop, data)
    ]
    inner_length, row_stride = (
        reduce(at.larger, _distinct(algebra, some) or [at.ONE])
        for some in (lengths, strides)
    )
    return ir.Schedule(
        guides,
        tuple(dict.fromkeys((*dense, *islice(filter(None, channels), 1)))),
        frozenset(loop.index for loop in rows),
        is_shareable,
        inner_length=inner_length,
        row_stride=row_stride,
    )


def _is_data(access: ir.Access) -> bool:
    """A schedule's own tensors count only where the terms themselves go there."""
    is_atomic = isinstance(access, ir.Store) and access.is_atomic
    return is_atomic or access.buffer.role is not ir.Role.SCRATCH


def _distinct(algebra: Algebra, values: list[ir.Expr]) -> list[ir.Expr]:
    return list({algebra.value(value): value for value in values}.values())


def _guide(dependence: Dependence, stage: ir.Stage, site: Site) -> ir.LayoutGuide:
    axes: dict[ir.Var, int] = {}
    alone: dict[ir.Var, int] = {}
    for axis, subscript in enumerate(site.access.subscripts):
        if dependence.is_sampled(subscript):
            continue
        used = dependence.sources(subscript)
        inner = [dependence.ranges[var] for var in used if var in dependence.ranges]
        used |= dependence.sources(*(loop.start for loop in inner))
        moving = [index for index in stage.indices if index in used]
        axes |= dict.fromkeys(moving, axis)
        alone |= dict.fromkeys(moving, axis) if len(moving) == 1 else {}
    # A sorted term's number reaches every axis, but only moves along that of the keys.
    return ir.LayoutGuide(site.access.buffer, axes | alone)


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
    return tuple(dict.fromkeys(found))


def channel(
    dependence: Dependence, stage: ir.Stage, element: tuple[ir.Expr, ...]
) -> ir.Var | None:
    """An axis along which lanes would share the arithmetic of a sampled position."""
    if not (sampled := list(filter(dependence.is_sampled, element))):
        return None
    deciding = dependence.sources(*sampled)
    free = (i for i in reversed(stage.indices) if i in element and i not in deciding)
    return next(free, None)


def _is_shareable(algebra: Algebra, found: list[Site]) -> bool:
    for root in {s.access.buffer.root for s in found if isinstance(s.access, ir.Store)}:
        own = [site for site in found if site.access.buffer.root is root]
        if any(isinstance(s.access, ir.Load) for s in own) or not never_meet(
            algebra, own
        ):
            return False
    return True


def _moved(
    dependence: Dependence, loop: ir.For, data: list[Site]
) -> list[tuple[ir.Buffer, int]]:
    """The axes that a loop walks along, but for those that data picks a place on."""
    return [
        (site.access.buffer, axis)
        for site in data
        for axis, subscript in enumerate(site.access.subscripts)
        if loop.index in dependence.sources(subscript)
        and (dependence.is_fixed(loop.index) or not dependence.is_sampled(subscript))
        and not any(
            isinstance(load := dependence.definitions[var], ir.Load)
            and loop.index in dependence.sources(*load.subscripts)
            for var in dependence.sources(subscript)
        )
    ]


def _rows(
    dependence: Dependence, block: ir.Block, data: list[Site]
) -> Iterator[ir.For]:
    """In each nest of parallel loops, the one that walks nearest to a last axis."""

    def depth(loop: ir.For) -> int:
        return min(len(b.shape) - axis for b, axis in _moved(dependence, loop, data))

    for statement in block.statements:
        inner = [
            loop for b in ir.blocks(statement) for loop in _rows(dependence, b, data)
        ]
        if (
            isinstance(statement, ir.For)
            and statement.order is ir.Order.ANY
            and _moved(dependence, statement, data)
            and all(depth(statement) < depth(loop) for loop in inner)
        ):
            inner = [statement]
        yield from inner


def _length(
    dependence: Dependence, stage: ir.Stage, loop: ir.For, data: list[Site]
) -> ir.Expr:
    """A trip count. If data decides, a guess: the points share out what it walks."""
    if dependence.is_fixed(loop.index):
        return trip_counts.trip_count(loop.start, loop.stop)
    for buffer, axis in _moved(dependence, loop, data):
        sharers = dependence.sources(loop.start)
        extents = (
            e for i, e in zip(stage.indices, stage.extents, strict=True) if i in sharers
        )
        return build.call(
            builtins.FLOOR_DIVIDE, buffer.shape[axis], at.product(extents)
        )
    return at.ONE


def stride(buffer: ir.Buffer, axis: int) -> ir.Expr:
    return ir.Read(
        buffer.slot, f"{buffer.name}_stride", DType.i64, ir.Field.STRIDE, axis
    )
