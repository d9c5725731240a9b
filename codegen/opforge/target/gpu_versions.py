"""Chooses the versions that a stage has on a GPU.

Neighbouring threads follow the dense axis whatever the version. So a thread's own lanes
are there only to move whole packets and to share work. Lanes that part ways do neither,
and are better off along another axis, or as threads of their own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from opforge import ir
from opforge.analysis.accesses import has_loop, loads, sites, stores
from opforge.analysis.cost import block_cost
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.uniformity import Uniformity
from opforge.ir import VersionKind
from opforge.ir.lanes import is_ramp, is_vector_loop
from opforge.ir.remarks import Slowdown, remark
from opforge.target.vectorize import along, describe_versions

# From this cost on, a row's arithmetic takes longer than its loads.
_HEAVY_ROW = 60
# Lanes that each carry so many values, or cost so much, run out of registers.
_CROWDED, _HEAVY_LANE = 8, 300
# With so many carried values, there is room for a few lanes only.
_BUSY, _FEW_LANES = 4, 4
# Lanes that share work of this cost, and have few loads, are best when they are many.
_WORTH_SHARING, _FEW_LOADS, _MANY_LANES = 24, 3, 8

_ONE_THREAD = Slowdown(
    "a loop that is in no grid runs on one thread", "write it as a reduction or a grid"
)


def vectorize_axes_on_gpu(stage: ir.Stage) -> list[ir.Statement]:
    """`drop_unfit_versions` follows, once register tiles have been made from these."""
    assert stage.schedule
    scalar, axes = stage.versions[-1], stage.schedule.vector_axes
    added = [along(scalar, index) for index in axes if not _has_one_lane(stage)]
    fit = list(filter(_is_fit, added))
    is_unfit = len(fit) < len(added)
    if is_unfit and not any(version.is_regular for version in fit):
        added += islice(_sharing_versions(stage), 1)
    if is_unfit or _often_has_no_lanes(stage):
        added.append(replace(scalar, kind=VersionKind.POINTS))
    return [replace(stage, versions=(*added, *stage.versions))]


def _sharing_versions(stage: ir.Stage) -> Iterator[ir.Version]:
    """Along other axes, such as the channels of a pooling, from the innermost."""
    assert stage.schedule
    guided = stage.schedule.guides[-1].axes if stage.schedule.guides else {}
    for index in reversed(stage.indices):
        if index in guided and index not in stage.schedule.vector_axes:
            version = along(stage.versions[-1], index)
            if version.is_regular and _is_fit(version) and _shares(version):
                yield version


def _often_has_no_lanes(stage: ir.Stage) -> bool:
    """Loops over few points, atomics on short rows and listings of keys do without."""
    assert stage.schedule
    if stage.schedule.is_listing:
        return len(stage.indices) > 1
    is_slow = has_loop(stage) or any(store.is_atomic for store in stores(stage))
    return is_slow and bool(stage.schedule.vector_axes) and not stage.schedule.row_loops


def drop_unfit_versions(stage: ir.Stage) -> list[ir.Statement]:
    """And their tiles, but for those that have no lanes."""
    schedule = stage.schedule
    assert schedule
    plain = (v for v in stage.versions if v.axis is not None and not v.is_tile)
    unfit = {version.axis for version in plain if not _is_fit(version)}
    kept = (version for version in stage.versions if version.axis not in unfit)
    stage = replace(stage, versions=tuple(kept))
    is_serial = not stage.indices and not schedule.row_loops and has_loop(stage)
    # Where terms collide, `strategy` has said why they are taken in order.
    is_slow = is_serial and not any(s.collides for s in stores(stage))
    remark(describe_versions(stage, "lanes"), _ONE_THREAD if is_slow else None)
    return [stage]


def count_lanes(stage: ir.Stage) -> int | None:
    """Those of a thread, unless the runtime can tell from the stage's cost."""
    if _has_one_lane(stage):
        return 1
    own = [version for version in stage.versions if version.vectors]
    if not own or any(version.axis is None for version in own):
        return None
    if max(map(_carried_vectors, own)) >= _BUSY:
        return _FEW_LANES
    is_broad = (
        v.is_regular
        and not v.is_tile
        and _shares(v)
        and sum(s.var in v.vectors for s in loads(*v.body.statements)) <= _FEW_LOADS
        for v in own
    )
    return _MANY_LANES if has_loop(stage) and all(is_broad) else None


def _has_one_lane(stage: ir.Stage) -> bool:
    """Between barriers, a team waits for its slowest thread, so each does little."""
    assert stage.schedule
    if stage.schedule.sweeps:
        return stage.schedule.sweeps.has_one_lane
    rows = (s for s in ir.find(ir.For, stage) if s.index in stage.schedule.row_loops)
    is_heavy = any(block_cost(loop.body) >= _HEAVY_ROW for loop in rows)
    return stage.schedule.has_barriers and is_heavy


def _is_fit(version: ir.Version) -> bool:
    own, _ = _costs(version)
    is_light = _carried_vectors(version) < _CROWDED and own < _HEAVY_LANE
    return is_light and not _diverges(version)


def _diverges(version: ir.Version) -> bool:
    """Whether lanes differ in their trip counts, or in several of their loads.

    Masks cost little on the taps of one row, whose lanes are neighbours.
    """
    varies, body = Uniformity(version.body, ()).varies, version.body.statements
    ends = [end for loop in ir.find(ir.For, *body) for end in (loop.start, loop.stop)]
    ends += (loop.test.yields[0] for loop in ir.find(ir.Loop, *body))
    flow, masked = Dataflow(*body), 0
    for site in sites(*body):
        if isinstance(site.access, ir.Load) and any(map(varies, site.conditions)):
            walking = flow.sources(*site.access.subscripts)
            inner = (s for s in site.loops if not is_vector_loop(s))
            depth = sum(type(s) is not ir.For or s.index in walking for s in inner)
            moving = filter(varies, site.access.subscripts)
            is_tap = depth < 2 and all(map(_is_unit_ramp, moving))
            masked += 0 if is_tap else 1 + depth
    return masked > 1 or any(map(varies, ends))


def _is_unit_ramp(subscript: ir.Expr) -> bool:
    return is_ramp(subscript) and ir.is_number(ir.operands(subscript)[1], 1)


def _shares(version: ir.Version) -> bool:
    return _costs(version)[1] >= _WORTH_SHARING


def _costs(version: ir.Version) -> tuple[int, int]:
    """The work that each lane does for itself, and that which they all share."""
    varies, own, shared = Uniformity(version.body, ()).varies, 0, 0
    for each in ir.walk(version.body):
        if isinstance(each, ir.Let | ir.Load):
            cost = block_cost(ir.Block.of(each))
            own, shared = (
                (own + cost, shared) if varies(each.var) else (own, shared + cost)
            )
    return own, shared


def _carried_vectors(version: ir.Version) -> int:
    varies = Uniformity(version.body, ()).varies
    loops = (s for s in ir.walk(version.body) if isinstance(s, ir.For | ir.Loop))
    return max((sum(map(varies, loop.carried)) for loop in loops), default=0)
