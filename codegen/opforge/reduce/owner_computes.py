"""Keeps accumulations apart by running the loops that they collide along in order.

This is right for any kernel. It is also the CPU's schedule, where the terms stream
through the cache once and threads own disjoint elements: a slice of each row, and the
rows whose keys hash to them. So an element gets its terms in one order, on any threads.
Where plain stores collide, the last in that order wins.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from itertools import takewhile

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, stored_buffers, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.vector_axes import stride
from opforge.ir.intrinsics import OWNER, SHARES
from opforge.ir.remarks import Slowdown, names, remark
from opforge.loops.reorder import serialize
from opforge.loops.split import split
from opforge.opt.slicing import clone_stage, split_invariant
from opforge.reduce.expanded_indices import expand
from opforge.spec.dtypes import DType

# A thread's slice of a row is a multiple of this many elements. With short ones, each
# core's prefetcher keeps taking the next lines away from the other.
_SLICE = 512
# Below this length, skipping another thread's row costs as much as adding it.
_SHORT_ROW = 16
_IMAGE_RANK = 4


def colliding_indices(stage: ir.Stage) -> set[ir.Var]:
    return {index for store in stores(stage) for index in store.collides}


def serialize_collisions(stage: ir.Stage, *, is_slow: bool) -> ir.Stage:
    """The other axes remain the stage's own."""
    colliding = colliding_indices(stage)
    indices = ", ".join(sorted({index.name for index in colliding}))
    if buffers := names(s.buffer for s in stores(stage) if s.collides and s.combine):
        slowdown = Slowdown(
            f"the terms of {buffers} may collide, so one thread takes every {indices}",
            "read the accumulated tensor in a later stage",
        )
        choice = f"accumulates into {buffers} with {indices} in order"
        remark(choice, slowdown if is_slow else None)
    if buffers := names(
        s.buffer for s in stores(stage) if s.collides and not s.combine
    ):
        slowdown = Slowdown(
            f"the elements of {buffers} that are stored cannot be listed ahead, so one "
            f"thread takes every {indices}",
            "loop over a grid of sizes, with an 'if' for what data leaves out, and "
            "read the tensor in a later stage",
        )
        choice = f"stores into {buffers} with {indices} in order, so that the last wins"
        remark(choice, slowdown if is_slow else None)
    return serialize(stage, colliding)


def stream_rows(stage: ir.Stage, free_layouts: frozenset[str]) -> list[ir.Statement]:
    """The loops nest as the author wrote them, so a row is added a vector at a time.

    Where one of `free_layouts` turns out to be channels-last, its channels are the row.
    """
    if not (found := _dense_channels(stage, free_layouts)):
        return _stream_rows(stage)
    channel, is_dense = found
    axes = sorted(ir.ranges(stage), key=lambda axis: axis.index is channel)
    turned = clone_stage(ir.Stage.over(axes, stage.body))
    sides = (ir.Block.of(*_stream_rows(each)) for each in (turned, stage))
    return [ir.If(is_dense, next(sides), next(sides), ())]


def _dense_channels(
    stage: ir.Stage, free_layouts: frozenset[str]
) -> tuple[ir.Var, ir.Expr] | None:
    """The index of a windowed sum's channels, and whether they are the dense axis."""
    if len(stores(stage)) != 1 or not colliding_indices(stage):
        return None
    [store] = stores(stage)
    at, is_free = store.subscripts, store.buffer.name in free_layouts
    if not is_free or len(at) < _IMAGE_RANK or Dataflow(stage).is_data(*at):
        return None
    channels = next((r for r in ir.ranges(stage)[:-1] if r.index is at[1]), None)
    if not channels or channels.index in store.collides:
        return None
    is_dense = ir.equal(stride(store.buffer, 1), ir.ONE) & (channels.stop > 1)
    return channels.index, is_dense


def _stream_rows(stage: ir.Stage) -> list[ir.Statement]:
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
        row_stride=row_stride(stage, free[-1].index),
        repeats=repeats,
    )
    shared = replace(serialize(shared, colliding_indices(stage)), schedule=schedule)
    return ir.Block.of(*host.statements, shared)


def _row_key(stage: ir.Stage, ahead: list[ir.Statement]) -> ir.Expr | None:
    """A subscript from data that is known ahead of the row, to pick its thread."""
    flow, (store, *others) = Dataflow(stage), stores(stage)
    if not stored_buffers(stage).isdisjoint(loaded_buffers(stage)):
        return None
    known = {var for statement in ahead for var in ir.defined(statement)}
    if any(each.combine for each in stores(stage)):
        keys = filter(flow.is_data, () if others else store.subscripts)
        return next((key for key in keys if key in known), None)

    def spelt_out(value: ir.Expr) -> ir.Expr:
        """A subscript may be computed under a condition, from what is known."""
        let = flow.definitions.get(value) if isinstance(value, ir.Var) else None
        if isinstance(let, ir.Let) and value not in known:
            return spelt_out(let.value)
        return ir.map_operands(value, spelt_out)

    def keys_of(each: ir.Store) -> list[Hashable]:
        return [ir.structural_key(spelt_out(s)) for s in each.subscripts]

    # All the stores into one tensor must have the key at the same axis.
    tensors: dict[ir.Buffer, list[list[Hashable]]] = {}
    for each in stores(stage):
        tensors.setdefault(each.buffer.root, []).append(keys_of(each))
    for key in map(spelt_out, filter(flow.is_data, store.subscripts)):
        is_known = flow.is_host(*(v for v in ir.variables(key) if v not in known))
        if is_known and all(
            {ir.structural_key(key)} in map(set, zip(*own, strict=True))
            for own in tensors.values()
        ):
            return ir.cast(key, DType.i64)
    return None


def row_stride(stage: ir.Stage, index: ir.Var) -> ir.Expr:
    for store in stores(stage):
        if index in store.subscripts and store.buffer.role is not ir.Role.SCRATCH:
            return stride(store.buffer, store.subscripts.index(index))
    return ir.ONE
