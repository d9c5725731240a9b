"""Creates the versions of each stage, and vectorizes their loops.

Which axis has unit stride is known only at the call, so each candidate gets a version,
and the launcher picks one. See Note [Versions of a stage].
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import accesses, stores
from opforge.analysis.cost import block_cost
from opforge.analysis.uniformity import Uniformity
from opforge.ir import VersionKind
from opforge.ir.intrinsics import LEADS
from opforge.ir.lanes import is_ramp, is_vector_loop
from opforge.ir.remarks import names, remark
from opforge.loops.unroll_and_jam import COPIES, can_jam, unroll_and_jam
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import split_invariant
from opforge.target.ramps import insert_ramps

# Copies of a larger body would take long to compile, and run out of registers.
_MAX_JAMMED_COST = 120


def create_versions(stage: ir.Stage) -> list[ir.Statement]:
    """Gives a stage its scalar version, and one over rows if it has row loops."""
    assert stage.schedule
    row_loops = stage.schedule.row_loops

    def mark(loop: ir.For) -> list[ir.Statement]:
        return [
            replace(loop, order=ir.Order.LANES) if loop.index in row_loops else loop
        ]

    kind = VersionKind.BINNED if stage.schedule.is_binned else VersionKind.SCALAR
    kind = VersionKind.ORDERED if stage.schedule.ordered_axes else kind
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
    found = (along(stage.versions[-1], i) for i in stage.schedule.vector_axes)
    added = (v if v.is_regular else _jam(stage, v) for v in found)
    stage = replace(stage, versions=(*added, *stage.versions))
    remark(describe_versions(stage, "vectors"))
    return [stage]


def describe_versions(stage: ir.Stage, lanes: str) -> str:
    """For example, "writes result over (a, z); vectors along z or n"."""
    assert stage.schedule
    written = [store.buffer for store in stores(stage)]
    own = [buffer for buffer in written if buffer.role is not ir.Role.SCRATCH]
    action = f"writes {names(own) or 'its workspace'}"
    grid = f"over ({', '.join(i.name for i in stage.indices)})"
    axes = [v.indices[v.axis].name for v in stage.versions if v.axis is not None]
    axes += sorted(index.name for index in stage.schedule.row_loops)
    how = f"{lanes} along {' or '.join(dict.fromkeys(axes))}"
    return (
        f"{action if written else 'checks the data'} "
        f"{grid if stage.indices else 'at one point'}; "
        f"{how if axes else 'an element at a time'}"
    )


def along(scalar: ir.Version, index: ir.Var) -> ir.Version:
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
            return along(jammed, stage.indices[version.axis])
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
