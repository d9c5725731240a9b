"""Splits the long reductions of a few points into partial ones, for many threads.

The stage gains an axis of chunks, and runs once for each reduction: it leaves its
partial results, which a small stage combines in order. A last run does the stores. With
one chunk, only that last run takes place, and it computes every reduction itself. The
chunks depend on sizes and strides alone, never on the number of threads.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import Dependence
from opforge.ir import builder as build
from opforge.ir import builtins, trip_counts
from opforge.ir import index_math as at
from opforge.ir.index_math import ONE, ZERO
from opforge.ir.intrinsics import CHUNKS
from opforge.ir.remarks import remark
from opforge.spec.dtypes import DType

# A chunk of a row is a multiple of this many iterations, so each starts as aligned as
# the first.
_STEP = 64


def split_reductions(stage: ir.Stage) -> list[ir.Statement]:
    dependence = Dependence(stage)
    loops = [
        loop
        for loop in stage.body.statements
        if isinstance(loop, ir.For)
        and loop.order is ir.Order.ANY
        and dependence.is_fixed(loop.index)
        and not (isinstance(loop.stop, ir.Const) and loop.stop.value <= _STEP)
    ]
    reductions = [loop for loop in loops if loop.combine]
    assert stage.schedule
    if not reductions or not stage.schedule.is_shareable:
        return [stage]
    remark("cuts a few long reductions into chunks, added in order")
    return _RFactor(stage, stage.schedule, loops, reductions).statements()


@dataclass
class _RFactor:
    stage: ir.Stage
    schedule: ir.Schedule
    loops: list[ir.For]
    reductions: list[ir.For]

    def __post_init__(self) -> None:
        self.chunks, self.phase, self.chunk = (
            ir.Var(name, DType.i64) for name in ("chunks", "phase", "chunk")
        )
        self.is_split = at.less(ONE, self.chunks)
        self.last = at.integer(len(self.reductions))
        self.is_last = at.equal(self.phase, self.last)
        self.declared: list[ir.Declare] = []
        self.merges: list[ir.Statement] = []

    def statements(self) -> list[ir.Statement]:
        stage, schedule = self.stage, self.schedule
        length, stride = schedule.inner_length, schedule.row_stride
        longest = trip_counts.trip_count(
            self.reductions[0].start, self.reductions[0].stop
        )
        if self.reductions[0].index not in schedule.row_loops:
            stride = at.integer(2)
        count = ir.Call(CHUNKS, (at.product(stage.extents), longest, stride))
        has_grids = len(self.loops) > len(self.reductions)
        taken = (
            self.chunks if has_grids else build.select(self.is_last, ONE, self.chunks)
        )
        if self.reductions[0].index in schedule.row_loops or not schedule.row_loops:
            length = build.call(builtins.FLOOR_DIVIDE, length, self.chunks)
        shared = replace(
            stage,
            indices=(self.chunk, *stage.indices),
            extents=(taken, *stage.extents),
            body=ir.Block(tuple(self._body(stage.body.statements))),
            schedule=replace(schedule, inner_length=length, is_split=True),
        )
        phases = ir.For(
            self.phase,
            build.select(self.is_split, ZERO, self.last),
            at.add(self.last, ONE),
            ir.Block((shared, *self.merges)),
        )
        return [ir.Let(self.chunks, count), *self.declared, phases]

    def _body(self, statements: tuple[ir.Statement, ...]) -> list[ir.Statement]:
        done: list[ir.Statement] = []
        for position, statement in enumerate(statements):
            if not isinstance(statement, ir.For) or statement not in self.loops:
                done += ir.rewrite(ir.Block((statement,)), self._once).statements
            elif not statement.combine:
                done += self._part(statement, self.is_last)
            else:
                return done + self._reduction(statement, statements[position + 1 :])
        return done

    def _once(self, statement: ir.Statement) -> list[ir.Statement]:
        if not isinstance(statement, ir.Store):
            return [statement]
        return at.when(at.every([self.is_last, at.equal(self.chunk, ZERO)]), statement)

    def _part(self, loop: ir.For, runs: ir.Expr) -> list[ir.Statement]:
        """The chunk's share of a loop, which is empty unless it runs in this phase."""
        unit = at.integer(_STEP) if loop.index in self.schedule.row_loops else ONE
        step = at.multiply(self.chunks, unit)
        rounded_up = at.add(
            at.trip_count(loop.start, loop.stop), at.subtract(step, ONE)
        )
        steps = build.call(builtins.FLOOR_DIVIDE, rounded_up, step)
        share, start, stop = (
            ir.Var(name, DType.i64) for name in ("share", "start", "stop")
        )
        first = at.multiply(self.chunk, share)
        last = at.smaller(at.add(start, share), loop.stop)
        if not at.is_number(loop.start, 0):
            # The loop may end near the highest i64, so nothing may pass its end.
            first = at.smaller(first, at.trip_count(loop.start, loop.stop))
            last = at.add(start, at.smaller(share, at.trip_count(start, loop.stop)))
        return [
            ir.Let(share, build.select(runs, at.multiply(steps, unit), ZERO)),
            ir.Let(start, at.add(loop.start, first)),
            ir.Let(stop, last),
            replace(loop, start=start, stop=stop),
        ]

    def _reduction(
        self, loop: ir.For, rest: tuple[ir.Statement, ...]
    ) -> list[ir.Statement]:
        (total,), points = loop.carried, self.stage.indices
        number = at.integer(self.reductions.index(loop))
        is_own = at.equal(self.phase, number)
        size = build.select(self.is_split, self.chunks, ZERO)
        flat = [build.select(self.is_split, ONE, ZERO)]
        parts = at.scratch(
            f"{total.name}_parts", total.type, [*self.stage.extents, size]
        )
        whole = at.scratch(
            f"{total.name}_whole", total.type, [*flat, *self.stage.extents]
        )
        self.declared += [parts, whole]
        self.merges += at.when(is_own, self._merge(loop, parts.buffer, whole.buffer))

        own, merged = (
            ir.Var(f"{kind}_{total.name}", total.type) for kind in ("own", "merged")
        )
        runs = build.select(self.is_split, is_own, ir.TRUE)
        recalled = ir.Block(
            (ir.Load(merged, whole.buffer, (ZERO, *points)),), (merged,)
        )
        chosen = ir.If(self.is_split, recalled, ir.Block((), (own,)), (total,))
        kept = ir.Store(parts.buffer, (*points, self.chunk), own)
        later = ir.Block((chosen, *self._body(rest)))
        return [
            *self._part(replace(loop, carried=(own,)), runs),
            ir.If(is_own, ir.Block((kept,)), later, ()),
        ]

    def _merge(self, loop: ir.For, parts: ir.Buffer, whole: ir.Buffer) -> ir.Stage:
        points = tuple(ir.Var(index.name, index.type) for index in self.stage.indices)
        chunk = ir.Var("chunk", DType.i64)
        part, total = (ir.Var(name, parts.type) for name in ("part", "total"))
        body = ir.Block((ir.Load(part, parts, (*points, chunk)),), (part,))
        summed = replace(
            loop, index=chunk, start=ZERO, stop=self.chunks, body=body, carried=(total,)
        )
        statements = summed, ir.Store(whole, (ZERO, *points), total)
        schedule = ir.Schedule(
            row_loops=frozenset([chunk]), is_shareable=True, inner_length=self.chunks
        )
        return ir.Stage(points, self.stage.extents, ir.Block(statements), schedule)
