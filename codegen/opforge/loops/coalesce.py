"""Loop coalescing: walks an image's H rows of W elements as one row of H * W.

    for i in grid(H):       ->    for i in grid(1 if adjoins else H):
        for j in grid(W):             for j in grid(H * W if adjoins else W):
            ... x[i, j]                   ... x[i, j]

Short rows would leave most lanes idle. Only the call can tell whether each row starts
where the last one ends, so the host picks the bounds and the body stays as it is: `j`
runs on past its axis, into the rows that follow it in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import accesses, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.loop_nests import separable_nest
from opforge.analysis.vector_axes import stride
from opforge.ir.intrinsics import ADJOINS
from opforge.ir.remarks import names, remark


def coalesce_loops(stage: ir.Stage) -> list[ir.Statement]:
    """Coalesces each nest in a stage, and the stage's own axes if it has three."""
    if stage.schedule or any(store.collides for store in stores(stage)):
        return [stage]
    host, flow = ir.Builder(), Dataflow(stage)

    def visit(block: ir.Block) -> ir.Block:
        return ir.Block.of(*map(change, block.statements), yields=block.yields)

    def change(statement: ir.Statement) -> ir.Statement:
        if not isinstance(statement, ir.For):
            return ir.map_blocks(statement, visit)
        nest = separable_nest(statement, flow) or (statement,)
        stops = _coalesced(host, [loop.range for loop in nest], statement.body)
        inner = replace(nest[-1], stop=stops[-1], body=visit(nest[-1].body))
        for loop, stop in zip(nest[-2::-1], stops[-2::-1], strict=True):
            statements = (*loop.body.statements[:-1], inner)
            inner = replace(
                loop, stop=stop, body=ir.Block(statements, loop.body.yields)
            )
        return inner

    extents = stage.extents
    if len(extents) > 2:
        extents = tuple(_coalesced(host, ir.ranges(stage), stage.body))
    stage = replace(stage, extents=extents, body=visit(stage.body))
    return [*host.statements, stage]


def _coalesced(
    host: ir.Builder, loops: Sequence[ir.Range], body: ir.Block
) -> list[ir.Expr]:
    """New ends for the loops. The innermost takes over from those that it adjoins."""
    stops, row = [loop.stop for loop in loops], loops[-1]
    joins: ir.Expr = ir.TRUE
    joined = [row.index]
    for at in reversed(range(len(loops) - 1)):
        outer = loops[at]
        if not (adjoins := _adjoins(outer, loops[at + 1], body)):
            break
        joins = host.bind(joins & adjoins, f"joins_{outer.index.name}")
        stops[at] = host.bind(
            ir.select(joins, ir.minimum(outer.stop, 1), outer.stop),
            f"{outer.index.name}_count",
        )
        stops[-1] *= ir.select(joins, ir.trip_count(outer), ir.ONE)
        joined.insert(0, outer.index)
    if len(joined) > 1:
        remark(f"runs {names(joined)} as one loop, where the strides allow")
        stops[-1] = host.bind(stops[-1], f"{row.index.name}_count")
    return stops


def _adjoins(outer: ir.Range, inner: ir.Range, body: ir.Block) -> ir.Expr | None:
    """The test for the host. None unless the indices only subscript adjacent axes."""
    both = outer.index, inner.index
    places = [
        (access, axis)
        for access in accesses(*body.statements)
        for axis in range(1, len(access.subscripts))
        if access.subscripts[axis - 1 : axis + 1] == both
    ]
    uses = sum(var in both for var in ir.variables(*ir.all_expressions(body)))
    is_from_zero = ir.is_number(outer.start, 0) and ir.is_number(inner.start, 0)
    if not (places and uses == 2 * len(places) and is_from_zero):
        return None
    pairs = [(access.buffer, axis) for access, axis in places]
    # A point that fails on a GPU loads its store's starting value, at the same place.
    pairs += (
        (access.spare, axis)
        for access, axis in places
        if isinstance(access, ir.Store) and isinstance(access.spare, ir.Buffer)
    )
    if any(b.base or b.role is ir.Role.SCRATCH or b.groups[at] for b, at in pairs):
        return None
    tests: list[ir.Expr] = []
    for buffer, axis in dict.fromkeys(pairs):
        # The kernel may be given a contiguous copy, in which only whole rows adjoin.
        if buffer.shape[axis] is not inner.stop:
            tests.append(ir.equal(buffer.shape[axis], inner.stop))
        strides = stride(buffer, axis - 1), stride(buffer, axis)
        tests.append(ir.Call(ADJOINS, (*strides, inner.stop)))
    return ir.every(tests)
