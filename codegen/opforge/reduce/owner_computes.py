"""Keeps accumulations apart by running the loops that they collide along in order.

This is right for any kernel. It is also the CPU's schedule, where the terms stream
through the cache once and threads own disjoint elements: a slice of each row, and the
rows whose keys hash to them. So an element gets its terms in one order, on any threads.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loads, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.vector_axes import stride
from opforge.ir import builtins
from opforge.ir.intrinsics import OWNER, SHARES
from opforge.ir.remarks import Slowdown, names, remark
from opforge.loops.reorder import serialize
from opforge.opt.slicing import clone, split_invariant
from opforge.reduce.expanded_versions import expansion

# A thread's slice of a row is a multiple of this many elements. With short ones, each
# core's prefetcher keeps taking the next lines away from the other.
_SLICE = 512
# Below this length, passing over another thread's row costs as much as adding it.
_SHORT_ROW = 16


def serialize_collisions(stage: ir.Stage) -> ir.Stage:
    """The other axes remain the stage's own."""
    return serialize(stage, {i for store in stores(stage) for i in store.collides})


def stream_rows(stage: ir.Stage) -> list[ir.Statement]:
    """The loops nest as the author wrote them, so a row is added a vector at a time."""
    colliding, body = _sequential(stage)
    loops = ir.ranges(stage)
    first = next((n for n, r in enumerate(loops) if r.index in colliding), len(loops))
    remark_on_order(stage, is_slow=False)
    if all(loop.index in colliding for loop in loops[first:]):
        return [serialize_collisions(stage)]
    remark("gives each thread cells of its own, unless a row has only one")
    launch = _Stream(stage, colliding, loops[:first], loops[first:]).statements(body)
    # A loop of one iteration for each term would double the time.
    lengths = (loop.stop for loop in loops[first:] if loop.index not in colliding)
    plain = clone(ir.Block((serialize_collisions(stage),))).statements[0]
    assert isinstance(plain, ir.Stage)
    terms = ir.product(loop.stop for loop in loops if loop.index in colliding)
    lean = ir.Stage.over(
        ir.ranges(plain),
        ir.Block.of(*plain.body.statements),
        ir.Schedule(repeats=terms),
    )
    has_rows = ir.product(lengths) > 1
    choice = ir.If(has_rows, ir.Block(tuple(launch)), ir.Block((lean,)), ())
    return ir.when(ir.every(extent > 0 for extent in stage.extents), choice)


def remark_on_order(stage: ir.Stage, *, is_slow: bool) -> None:
    """Says which of a stage's loops run in order, if any do."""
    if colliding := [store for store in stores(stage) if store.collides]:
        buffers = names(store.buffer for store in colliding)
        indices = ", ".join(sorted({i.name for s in colliding for i in s.collides}))
        slowdown = Slowdown(
            f"the terms of {buffers} may collide, so one thread takes every {indices}",
            "read the accumulated tensor in a later stage",
        )
        choice = f"accumulates into {buffers} with {indices} in order"
        remark(choice, slowdown if is_slow else None)


def _sequential(stage: ir.Stage) -> tuple[set[ir.Var], ir.Block]:
    colliding = {index for store in stores(stage) for index in store.collides}

    def change(statement: ir.Statement) -> list[ir.Statement]:
        if isinstance(statement, ir.For) and statement.index in colliding:
            return [replace(statement, order=ir.Order.SEQUENTIAL)]
        return [statement]

    return colliding, ir.rewrite(stage.body, change)


class _Stream:
    def __init__(
        self,
        stage: ir.Stage,
        colliding: set[ir.Var],
        outer: list[ir.Range],
        inner: list[ir.Range],
    ) -> None:
        self._stage, self._colliding = stage, colliding
        self._outer, self._inner = outer, inner
        self._host = ir.Builder(binds_reads=True)
        self._work = self._host.bind(ir.product(stage.extents), "terms")

    def statements(self, body: ir.Block) -> list[ir.Statement]:
        free = [loop for loop in self._inner if loop.index not in self._colliding]
        ahead, sliced, width = self._slice(free[0])
        loops = [sliced if loop is free[0] else loop for loop in self._inner]
        row, length = free[-1].index, width if len(free) == 1 else free[-1].stop
        if found := expansion(self._stage, row):
            flag = self._host.bind(found.is_expanded, "is_expanded")
            found, place = replace(found, is_expanded=flag), self._inner.index(free[-1])
            if place == len(loops) - 1:
                loops[place:] = found.loops(loops[place].start, loops[place].stop)
                body, row = found.applied(body), found.row
                length = ir.select(flag, length, ir.ONE)

        for loop in reversed(loops):
            body = self._loop(loop, body, length if loop.index is row else None)
        repeats = ir.product(r.stop for r in self._inner if r is not free[-1])
        if found:
            repeats = repeats * ir.select(flag, ir.ONE, width)
        schedule = ir.Schedule(
            row_loops=frozenset([row]),
            inner_length=length,
            row_stride=self._stride(free[-1].index),
            repeats=repeats,
        )
        stage = ir.Stage.over(
            self._outer, ir.Block.of(*(*ahead, *body.statements)), schedule
        )
        return [*self._host.statements, stage]

    def _shared(self, name: str, most: ir.Expr) -> ir.Range:
        """A new axis, along which threads divide the elements."""
        points = ir.product(loop.stop for loop in self._outer)
        count = self._host.bind(ir.Call(SHARES, (points, most, self._work)), "shares")
        self._outer.append(ir.Range(ir.index(name), ir.ZERO, count))
        return self._outer[-1]

    def _slice(self, loop: ir.Range) -> tuple[list[ir.Statement], ir.Range, ir.Expr]:
        """What finds a thread's part of a loop, that part, and its usual length."""
        # Only the last axis is likely to be dense, and so to need whole cache lines.
        step = ir.integer(_SLICE) if loop is self._inner[-1] else ir.ONE
        steps = self._host.bind(_ceil_divide(loop.stop, step), "steps")
        axis = self._shared("slice", steps)
        rounded = _ceil_divide(steps, axis.stop) * step
        width = self._host.bind(ir.minimum(rounded, loop.stop), "width")
        start, stop = ir.index("start"), ir.index("stop")
        ahead: list[ir.Statement] = [
            ir.Let(start, axis.index * width),
            ir.Let(stop, ir.minimum(start + width, loop.stop)),
        ]
        # Rounding can leave the last slices empty, and a slice must have an iteration.
        count = self._host.bind(_ceil_divide(loop.stop, width), "slices")
        self._outer[-1] = replace(axis, stop=count)
        return ahead, ir.Range(loop.index, start, stop), width

    def _loop(self, loop: ir.Range, body: ir.Block, length: ir.Expr | None) -> ir.Block:
        """`length` is given for the row."""
        order = ir.Order.SEQUENTIAL if loop.index in self._colliding else ir.Order.ANY
        if length is None:
            return ir.Block((ir.For(loop.index, loop.start, loop.stop, body, order),))
        ahead, rest = split_invariant(body, loop.index)
        row = ir.For(loop.index, loop.start, loop.stop, ir.Block.of(*rest), order)
        return ir.Block((*ahead, *ir.when(self._is_own(ahead, length), row)))

    def _is_own(self, ahead: list[ir.Statement], length: ir.Expr) -> ir.Expr:
        """Whether a row falls to this thread, if its key is known ahead of it."""
        store, *others = stores(self._stage)
        known = {var for statement in ahead for var in ir.defined(statement)}
        is_data = Dataflow(self._stage).is_data
        keys = [key for key in store.subscripts if key in known and is_data(key)]
        is_read = any(x.buffer.root is store.buffer.root for x in loads(self._stage))
        if others or is_read or not keys:
            return ir.TRUE
        is_short = length < _SHORT_ROW
        part = self._shared("part", ir.select(is_short, ir.ONE, self._work))
        return ir.equal(ir.Call(OWNER, (keys[0], part.stop)), part.index)

    def _stride(self, index: ir.Var) -> ir.Expr:
        strides = (
            stride(store.buffer, store.subscripts.index(index))
            for store in stores(self._stage)
            if index in store.subscripts and store.buffer.role is not ir.Role.SCRATCH
        )
        return next(strides, ir.ONE)


def _ceil_divide(count: ir.Expr, by: ir.Expr) -> ir.Expr:
    if ir.is_number(by, 1):
        return count
    return ir.call(builtins.FLOOR_DIVIDE, count - 1, by) + 1
