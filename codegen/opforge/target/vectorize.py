"""Creates the versions of each stage, and vectorizes their loops.

Which axis has unit stride is known only at the call, so each candidate gets a version,
and the launcher picks one. See Note [Versions of a stage].
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import accesses, has_loop, stores
from opforge.analysis.cost import block_cost
from opforge.analysis.uniformity import Uniformity
from opforge.ir import VersionKind
from opforge.ir.intrinsics import LEADS
from opforge.ir.lanes import is_ramp, is_vector_loop
from opforge.ir.remarks import Slowdown, names, remark
from opforge.loops.unroll_and_jam import COPIES, can_jam, unroll_and_jam
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import split_invariant
from opforge.target.ramps import insert_ramps

# Copies of a larger body would take long to compile, and run out of registers.
_MAX_JAMMED_COST = 120
# From this cost on, a row's arithmetic takes longer than its loads.
_HEAVY_ROW = 60

_ONE_THREAD = Slowdown(
    "a loop that is in no grid runs on one thread", "write it as a reduction or a grid"
)


def create_versions(stage: ir.Stage) -> list[ir.Statement]:
    """Gives a stage its scalar version, and one over rows if it has row loops."""
    assert stage.schedule
    row_loops = stage.schedule.row_loops

    def mark(loop: ir.For) -> list[ir.Statement]:
        return [
            replace(loop, order=ir.Order.LANES) if loop.index in row_loops else loop
        ]

    kind = VersionKind.BINNED if stage.schedule.is_binned else VersionKind.SCALAR
    versions = [ir.Version(kind, stage.indices, stage.extents, stage.body)]
    if row_loops:
        body = ir.rewrite_each(ir.For, stage.body, mark)
        versions.insert(0, replace(versions[0], kind=VersionKind.ROWS, body=body))
    return [replace(stage, versions=tuple(versions))]


def elect_leader(version: ir.Version) -> ir.Version:
    """Leaves the stores outside a team's shared loops to one of its threads."""

    def visit(block: ir.Block) -> ir.Block:
        return ir.Block(tuple(map(change, block.statements)), block.yields)

    def change(s: ir.Statement) -> ir.Statement:
        if isinstance(s, ir.Store):
            return replace(s, where=ir.Call(LEADS, (s.where,)))
        return s if is_vector_loop(s) else ir.map_blocks(s, visit)

    return replace(version, body=visit(version.body))


def vectorize_axes_on_cpu(stage: ir.Stage) -> list[ir.Statement]:
    """A version that gathers is also unrolled and jammed along another axis."""
    assert stage.schedule
    found = (_along(stage.versions[-1], i) for i in stage.schedule.vector_axes)
    added = (v if v.is_regular else _jam(stage, v) for v in found)
    stage = replace(stage, versions=(*added, *stage.versions))
    remark(_describe(stage, "vectors"))
    return [stage]


def has_one_lane(stage: ir.Stage) -> bool:
    """Between barriers, a team waits for its slowest thread, so each does little."""
    assert stage.schedule
    if stage.schedule.sweeps:
        return stage.schedule.sweeps.has_one_lane
    rows = (s for s in ir.find(ir.For, stage) if s.index in stage.schedule.row_loops)
    is_heavy = any(block_cost(loop.body) >= _HEAVY_ROW for loop in rows)
    return stage.schedule.has_barriers and is_heavy


def vectorize_axes_on_gpu(stage: ir.Stage) -> list[ir.Statement]:
    """Prefers the axes along which all lanes have the same trip counts."""
    assert stage.schedule
    scalar, axes = stage.versions[-1], stage.schedule.vector_axes
    added = [_along(scalar, index) for index in axes if not has_one_lane(stage)]
    if not all(map(_has_uniform_loops, added)):
        # Neighbouring threads follow the dense axis anyway. So a thread's own lanes can
        # take an axis along which they share their loops.
        others = [i for i in stage.schedule.guides[-1].axes if i not in axes]
        tried = added + [_along(scalar, index) for index in others[:2]]
        added = list(filter(_has_uniform_loops, tried)) or added
    is_serial = not stage.indices and not stage.schedule.row_loops and has_loop(stage)
    # Where terms collide, `strategy` has said why they are taken in order.
    is_slow = is_serial and not any(s.collides for s in stores(stage))
    stage = replace(stage, versions=(*added, *stage.versions))
    remark(_describe(stage, "lanes"), _ONE_THREAD if is_slow else None)
    return [stage]


def _describe(stage: ir.Stage, lanes: str) -> str:
    """For example, "writes result over (a, z); vectors along z or n"."""
    assert stage.schedule
    written = [store.buffer for store in stores(stage)]
    own = [buffer for buffer in written if buffer.role is not ir.Role.SCRATCH]
    action = f"writes {names(own) or 'its workspace'}"
    grid = f"over ({', '.join(i.name for i in stage.indices)})"
    along = [v.indices[v.axis].name for v in stage.versions if v.axis is not None]
    along += sorted(index.name for index in stage.schedule.row_loops)
    how = f"{lanes} along {' or '.join(dict.fromkeys(along))}"
    return (
        f"{action if written else 'checks the data'} "
        f"{grid if stage.indices else 'at one point'}; "
        f"{how if along else 'an element at a time'}"
    )


def _along(scalar: ir.Version, index: ir.Var) -> ir.Version:
    axis = scalar.indices.index(index)
    ahead, rest = split_invariant(scalar.body, index)
    whole = ir.Range(index, ir.ZERO, scalar.extents[axis])
    body = ir.Block.of(*ahead, whole.loop(*rest, order=ir.Order.LANES))
    return vectorize_loops(replace(scalar, kind=VersionKind.AXIS, axis=axis, body=body))


def _jam(stage: ir.Stage, version: ir.Version) -> ir.Version:
    scalar, loops = stage.versions[-1], list(enumerate(ir.ranges(stage)))
    assert version.axis is not None
    if block_cost(scalar.body, trip_count=1) > _MAX_JAMMED_COST:
        return version
    # In a contiguous tensor, an axis after the dense one has length 1.
    for axis, loop in [*reversed(loops[: version.axis]), *loops[version.axis + 1 :]]:
        if can_jam(scalar.body, loop):
            body = unroll_and_jam(scalar.body, loop)
            jammed = replace(scalar, body=body, jammed_axis=axis, jammed_points=COPIES)
            return _along(jammed, stage.indices[version.axis])
    return version


def vectorize_loops(version: ir.Version) -> ir.Version:
    """Gives the index of each `LANES` loop a value in each lane."""

    def change(loop: ir.For) -> list[ir.Statement]:
        return [insert_ramps(loop) if is_vector_loop(loop) else loop]

    body = eliminate_dead_code(ir.rewrite_each(ir.For, version.body, change))
    varies = Uniformity(body, ()).varies
    subscripts = (s for a in accesses(*body.statements) for s in a.subscripts)
    is_regular = all(is_ramp(s) or not varies(s) for s in subscripts)
    return replace(version, body=body, is_regular=is_regular)


def _has_uniform_loops(version: ir.Version) -> bool:
    varies = Uniformity(version.body, ()).varies
    loops = ir.find(ir.For, *version.body.statements)
    return not any(varies(loop.start) or varies(loop.stop) for loop in loops)
