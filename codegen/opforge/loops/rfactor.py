"""rfactor: a reduction's chunks leave partial results, which a second stage merges.

The chunks depend on sizes and strides alone, never on the number of threads, and are
merged in a fixed order. So the bits do not change from run to run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat

from opforge import ir
from opforge.analysis.dataflow import Dataflow
from opforge.ir import trip_counts
from opforge.ir.builtins import Builtin
from opforge.ir.intrinsics import CHUNKS
from opforge.ir.remarks import remark
from opforge.loops.split import chunk_size, split

# A chunk of a row is a multiple of this many iterations, so each starts as aligned as
# the first.
_STEP = 64


def merge_partials(
    axes: Sequence[ir.Range],
    chunks: ir.Range,
    partials: Sequence[ir.Load],
    ways: Sequence[Builtin],
    finish: Callable[..., Iterable[ir.Statement]],
) -> ir.Stage:
    """A stage that reduces `partials` over the chunks. `finish` takes the totals."""
    totals = [ir.Var(f"merged_{load.var.name}", load.var.type) for load in partials]
    terms = ir.Block.of(*partials, yields=(load.var for load in partials))
    body = ir.Block.of(ir.reduction(chunks, terms, totals, *ways), *finish(*totals))
    along = ir.Schedule(row_loops=frozenset([chunks.index]), inner_length=chunks.stop)
    is_dense = partials[0].subscripts[-1] is chunks.index
    return ir.Stage.over(axes, body, along if is_dense else None)


def split_reductions(stage: ir.Stage) -> list[ir.Statement]:
    """Spreads the long reductions of a few points over many threads.

    The stage gains an axis of chunks, and runs in a phase for each reduction, which
    leaves partial results. A last phase does the stores. With one chunk, only that
    phase takes place, and it computes every reduction itself.
    """
    flow = Dataflow(stage)
    loops = [
        loop
        for loop in stage.body.statements
        if isinstance(loop, ir.For) and loop.order is ir.Order.ANY
        if flow.is_fixed(loop.index)
        if not (isinstance(loop.stop, ir.Const) and loop.stop.value <= _STEP)
    ]
    reductions = [loop for loop in loops if loop.combine]
    if not (reductions and stage.schedule and stage.schedule.is_shareable):
        return [stage]
    remark("cuts a few long reductions into chunks, added in order")
    return _Phases(stage, stage.schedule, loops, reductions).statements()


@dataclass
class _Phases:
    stage: ir.Stage
    schedule: ir.Schedule
    loops: list[ir.For]
    reductions: list[ir.For]

    def __post_init__(self) -> None:
        self.chunk, self.chunks = ir.index("chunk"), ir.index("chunks")
        self.phase = ir.index("phase")
        self.last = ir.integer(len(self.reductions))
        self.is_split, self.is_last = self.chunks > 1, ir.equal(self.phase, self.last)
        self.tables: list[ir.Buffer] = []
        self.merges: list[ir.Statement] = []

    def statements(self) -> list[ir.Statement]:
        schedule, first, chunks = self.schedule, self.reductions[0], self.chunks
        length, is_row = schedule.inner_length, first.index in schedule.row_loops
        stride = schedule.row_stride if is_row else ir.integer(2)
        longest = trip_counts.trip_count(first.start, first.stop)
        count = ir.Call(CHUNKS, (ir.product(self.stage.extents), longest, stride))
        has_grids = len(self.loops) > len(self.reductions)
        taken = chunks if has_grids else ir.select(self.is_last, ir.ONE, chunks)
        length = length // chunks if is_row or not schedule.row_loops else length
        chunked = ir.Stage.over(
            [ir.Range(self.chunk, ir.ZERO, taken), *ir.ranges(self.stage)],
            ir.Block.of(*self._body(self.stage.body.statements)),
            replace(schedule, inner_length=length, is_split=True),
        )
        start = ir.select(self.is_split, ir.ZERO, self.last)
        phases = ir.Range(self.phase, start, self.last + 1).loop(chunked, *self.merges)
        return [ir.Let(chunks, count), *map(ir.declare, self.tables), phases]

    def _body(self, statements: tuple[ir.Statement, ...]) -> list[ir.Statement]:
        is_leader = self.is_last & ir.equal(self.chunk, 0)
        done: list[ir.Statement] = []
        for at, each in enumerate(statements):
            if not isinstance(each, ir.For) or each not in self.loops:
                own = ir.Block.of(each)
                own = ir.rewrite_each(ir.Store, own, lambda s: ir.when(is_leader, s))
                done += own.statements
            elif not each.combine:
                done += self._share(each, self.is_last)
            else:
                return done + self._reduction(each, statements[at + 1 :])
        return done

    def _share(self, loop: ir.For, runs: ir.Expr) -> list[ir.Statement]:
        """The chunk's part of a loop, which is empty unless it runs in this phase."""
        step = ir.integer(_STEP if loop.index in self.schedule.row_loops else 1)
        builder, size = ir.Builder(), chunk_size(loop.range, self.chunks, step)
        size = builder.bind(ir.select(runs, size, ir.ZERO), "share")
        own = split(builder, loop.range, self.chunk, size)
        return [*builder.statements, replace(loop, start=own.start, stop=own.stop)]

    def _reduction(
        self, loop: ir.For, rest: tuple[ir.Statement, ...]
    ) -> list[ir.Statement]:
        points, extents = self.stage.indices, self.stage.extents
        is_own = ir.equal(self.phase, self.reductions.index(loop))
        # With one chunk, the tables have no elements.
        many = ir.select(self.is_split, self.chunks, ir.ZERO)
        one = ir.select(self.is_split, ir.ONE, ir.ZERO)
        parts, wholes = (
            [ir.scratch(f"{var.name}_{kind}", var.type, shape) for var in loop.carried]
            for kind, shape in (("parts", [*extents, many]), ("whole", [one, *extents]))
        )
        self.tables += parts + wholes
        self.merges += ir.when(is_own, self._merge(loop, parts, wholes))

        own = tuple(ir.Var(f"own_{var.name}", var.type) for var in loop.carried)
        kept = map(ir.Store, parts, repeat((*points, self.chunk)), own)
        merged = [ir.Load.of(whole, (ir.ZERO, *points)) for whole in wholes]
        recalled = ir.Block.of(*merged, yields=(load.var for load in merged))
        chosen = ir.If(self.is_split, recalled, ir.Block((), own), loop.carried)
        later = ir.Block.of(chosen, *self._body(rest))
        share = self._share(replace(loop, carried=own), ~self.is_split | is_own)
        return [*share, ir.If(is_own, ir.Block.of(*kept), later, ())]

    def _merge(
        self, loop: ir.For, parts: list[ir.Buffer], wholes: list[ir.Buffer]
    ) -> ir.Stage:
        axes = [replace(r, index=replace(r.index)) for r in ir.ranges(self.stage)]
        point, chunk = [axis.index for axis in axes], ir.index("chunk")
        names = (var.name for var in loop.carried)
        partials = list(map(ir.Load.of, parts, repeat((*point, chunk)), names))

        def finish(*totals: ir.Var) -> Iterable[ir.Statement]:
            pairs = zip(wholes, totals, strict=True)
            return (ir.Store(whole, (ir.ZERO, *point), total) for whole, total in pairs)

        chunks = ir.Range(chunk, ir.ZERO, self.chunks)
        return merge_partials(axes, chunks, partials, loop.combine, finish)
