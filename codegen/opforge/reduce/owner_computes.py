"""Keeps accumulations apart by running the loops that they collide along in order.

This is right for any kernel. It is also the CPU's schedule, where the terms stream
through the cache once and threads own disjoint elements: a slice of each row, and the
rows whose keys hash to them. So an element gets its terms in one order, on any threads.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.vector_axes import stride
from opforge.ir.intrinsics import OWNER, SHARES
from opforge.ir.remarks import Slowdown, names, remark
from opforge.loops.reorder import serialize
from opforge.loops.split import split
from opforge.opt.slicing import clone_stage, split_invariant
from opforge.reduce.expanded_indices import expand

# A thread's slice of a row is a multiple of this many elements. With short ones, each
# core's prefetcher keeps taking the next lines away from the other.
_SLICE = 512
# Below this length, skipping another thread's row costs as much as adding it.
_SHORT_ROW = 16


def colliding_indices(stage: ir.Stage) -> set[ir.Var]:
    return {index for store in stores(stage) for index in store.collides}


def serialize_collisions(stage: ir.Stage, *, is_slow: bool) -> ir.Stage:
    """The other axes remain the stage's own."""
    if colliding := colliding_indices(stage):
        buffers = names(store.buffer for store in stores(stage) if store.collides)
        indices = ", ".join(sorted({index.name for index in colliding}))
        slowdown = Slowdown(
            f"the terms of {buffers} may collide, so one thread takes every {indices}",
            "read the accumulated tensor in a later stage",
        )
        choice = f"accumulates into {buffers} with {indices} in order"
        remark(choice, slowdown if is_slow else None)
    return serialize(stage, colliding)


def stream_rows(stage: ir.Stage) -> list[ir.Statement]:
    """The loops nest as the author wrote them, so a row is added a vector at a time."""
    axes, colliding = ir.ranges(stage), colliding_indices(stage)
    if not colliding:
        return [stage]
    outer = list(takewhile(lambda axis: axis.index not in colliding, axes))
    free = [axis for axis in axes[len(outer) :] if axis.index not in colliding]
    plain = serialize_collisions(stage, is_slow=False)
    if not free:
        return [plain]
    remark("gives each thread elements of its own, unless a row has only one")
    terms = ir.product(axis.stop for axis in axes if axis.index in colliding)
    plain = replace(clone_stage(plain), schedule=ir.Schedule(repeats=terms))
    # A loop of one iteration for each term would double the time.
    has_rows = ir.product(axis.stop for axis in free) > 1
    choice = ir.If(has_rows, _share_rows(stage, outer, free), ir.Block.of(plain), ())
    return ir.when(ir.has_iterations(axes), choice)


def _share_rows(
    stage: ir.Stage, axes: list[ir.Range], free: list[ir.Range]
) -> ir.Block:
    """`axes` remain, and the others become loops. Those in `free` never collide."""
    host, point = ir.Builder(binds_reads=True), ir.Builder()
    loops, body = ir.ranges(stage)[len(axes) :], stage.body
    work = host.bind(ir.product(stage.extents), "terms")
    repeats = ir.product(loop.stop for loop in loops if loop != free[-1])

    def threads(most: ir.Expr, name: str) -> ir.Expr:
        points = ir.product(axis.stop for axis in axes)
        return host.bind(ir.Call(SHARES, (points, most, work)), name)

    # Only the last axis is likely to be dense, and so to need whole cache lines.
    cut, depth = free[0], loops.index(free[-1])
    step = ir.integer(_SLICE if cut == loops[-1] else 1)
    steps = host.bind(ir.ceil_divide(cut.stop, step), "steps")
    rounded = ir.ceil_divide(steps, threads(steps, "threads")) * step
    width = host.bind(ir.minimum(rounded, cut.stop), "slice_width")
    # Rounding can leave the last threads nothing, and a slice must have an iteration.
    slices = host.bind(ir.ceil_divide(cut.stop, width), "slices")
    axes = [*axes, ir.Range(ir.index("slice"), ir.ZERO, slices)]
    loops[loops.index(cut)] = split(point, cut, axes[-1].index, width)

    around, row, inside = loops[:depth], loops[depth], loops[depth + 1 :]
    length = width if cut == free[-1] else row.stop
    if not inside and (found := expand(host, stage, row)):
        around, row, body = [*around, found.keys], found.row, found.body
        length = ir.select(found.is_expanded, length, ir.ONE)
        repeats *= ir.select(found.is_expanded, ir.ONE, width)

    body = ir.Block(ir.nest(inside, *body.statements))
    ahead, rest = split_invariant(body, row.index)
    is_own: ir.Expr = ir.TRUE
    if key := _row_key(stage, ahead):
        owners = threads(ir.select(length < _SHORT_ROW, ir.ONE, work), "owners")
        axes.append(ir.Range(ir.index("owner"), ir.ZERO, owners))
        is_own = ir.equal(ir.Call(OWNER, (key, owners)), axes[-1].index)
    nest = ir.nest(around, *ahead, *ir.when(is_own, *ir.nest([row], *rest)))
    shared = ir.Stage.over(axes, ir.Block.of(*point.statements, *nest))
    schedule = ir.Schedule(
        row_loops=frozenset([row.index]),
        inner_length=length,
        row_stride=_stride(stage, free[-1].index),
        repeats=repeats,
    )
    shared = replace(serialize(shared, colliding_indices(stage)), schedule=schedule)
    return ir.Block.of(*host.statements, shared)


def _row_key(stage: ir.Stage, ahead: list[ir.Statement]) -> ir.Expr | None:
    """A subscript from data that is known ahead of the row, to pick its thread."""
    store, *others = stores(stage)
    if others or store.buffer.root in loaded_buffers(stage):
        return None
    known = {var for statement in ahead for var in ir.defined(statement)}
    keys = filter(Dataflow(stage).is_data, store.subscripts)
    return next((key for key in keys if key in known), None)


def _stride(stage: ir.Stage, index: ir.Var) -> ir.Expr:
    for store in stores(stage):
        if index in store.subscripts and store.buffer.role is not ir.Role.SCRATCH:
            return stride(store.buffer, store.subscripts.index(index))
    return ir.ONE
