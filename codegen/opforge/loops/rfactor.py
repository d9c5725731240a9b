"""rfactor: a reduction's chunks leave partial results, which a second stage merges.

Note [The order of a sum]
  A row must give the same bits alone as in any batch, and on any number of threads. So
  all that orders its terms follows from its own length and strides: its chunks, whether
  lanes run along it (`Schedule.takes_rows`), and the size of a GPU's team.

  The number of rows decides only who adds the chunks. Where rows are few, each chunk is
  a point, and a second stage adds up the partial results. Where they are many, a row's
  point takes its chunks in turn. Both add them in order. More than `_FEW` chunks always
  go to the second stage, which adds them with lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat

from opforge import ir
from opforge.analysis.accesses import loads
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.loop_nests import separable_nest
from opforge.ir.builtins import Builtin
from opforge.ir.intrinsics import CHUNKS, SPREADS_CHUNKS
from opforge.ir.remarks import remark
from opforge.loops.split import ChunkedNest

# A chunk of a row is a multiple of this many iterations, so each starts as aligned as
# the first.
_STEP = 64
_FEW = 32
# Each reduction under an `if` costs all points a phase, though few may reach it.
_MAX_GUARDED = 6
# More partial results than this are never stored, though sums then round otherwise.
_MAX_PARTS = 1 << 28


def merge_partials(
    axes: Sequence[ir.Range],
    chunks: ir.Range,
    partials: Sequence[ir.Load],
    ways: Sequence[Builtin],
    finish: Callable[..., Iterable[ir.Statement]],
    takes_rows: ir.Expr | None = None,
) -> ir.Stage:
    """A stage that reduces `partials` over the chunks. `finish` takes the totals."""
    totals = [ir.Var(f"merged_{load.var.name}", load.var.type) for load in partials]
    terms = ir.Block.of(*partials, yields=(load.var for load in partials))
    body = ir.Block.of(ir.reduction(chunks, terms, totals, *ways), *finish(*totals))
    along = ir.Schedule(
        row_loops=frozenset([chunks.index]),
        takes_rows=takes_rows,
        inner_length=chunks.stop,
    )
    is_dense = partials[0].subscripts[-1] is chunks.index
    return ir.Stage.over(axes, body, along if is_dense else None)


def split_reductions(stage: ir.Stage) -> list[ir.Statement]:
    """Spreads the long reductions of a few points over many threads.

    The stage gains an axis of chunks, and runs in a phase for each reduction, which
    leaves partial results. A last phase does the stores. If the chunks are not spread,
    only that phase takes place, and it computes every reduction itself.
    """
    flow, nests = Dataflow(stage), {}
    for loop in _outermost(stage.body):
        work = _iterations(loop, flow)
        is_short = isinstance(work, ir.Const) and work.value <= _STEP
        nest = separable_nest(loop, flow)
        if nest and not is_short and not _is_window(stage, nest, flow):
            nests[loop] = nest
    guarded = [s for s in nests if s.combine and s not in stage.body.statements]
    if len(guarded) > _MAX_GUARDED:
        nests = {loop: nest for loop, nest in nests.items() if loop not in guarded}
    reduces = any(loop.combine for loop in nests)
    # A plain row is long enough for a team, and is one of many.
    is_wide = any(
        len(nest) > 1 or loop not in stage.body.statements
        for loop, nest in nests.items()
    )
    if not (stage.schedule and stage.schedule.is_shareable and (reduces or is_wide)):
        return [stage]
    if reduces:
        remark("cuts a few long reductions into chunks, added in order")
    else:
        remark("cuts a few long grids into chunks")
    return _Phases(stage, stage.schedule, flow, nests).statements()


def _outermost(block: ir.Block) -> Iterator[ir.For]:
    for each in block.statements:
        if isinstance(each, ir.For):
            yield each
        elif isinstance(each, ir.If):
            yield from (loop for side in ir.blocks(each) for loop in _outermost(side))


def _is_window(stage: ir.Stage, nest: Sequence[ir.For], flow: Dataflow) -> bool:
    """Whether it walks a patch around the point's own element, as a stencil does."""
    points, own = set(stage.indices), {loop.index for loop in nest}
    for load in loads(nest[0]):
        used = [flow.sources(subscript) for subscript in load.subscripts]
        is_everywhere = len(used) > 2 and all(points & each for each in used)
        slides = [each for each in used if own & each and not flow.is_data(*each)]
        has_batch = not own & used[0] if used else False
        if is_everywhere and has_batch and len(slides) == len(own) > 1:
            return True
    return False


def _iterations(loop: ir.For, flow: Dataflow) -> ir.Expr:
    """Those of the longest nest that a loop heads, as far as the host knows them."""
    if not flow.is_fixed(loop.index):
        return ir.ONE
    inner = (_iterations(each, flow) for each in _outermost(loop.body))
    return ir.trip_count(loop) * ir.largest(inner)


@dataclass
class _Phases:
    stage: ir.Stage
    schedule: ir.Schedule
    flow: Dataflow
    nests: dict[ir.For, tuple[ir.For, ...]]
    """By their outermost loops."""

    def __post_init__(self) -> None:
        self.reductions = [loop for loop in self.nests if loop.combine]
        self.chunk, self.phase = ir.index("chunk"), ir.index("phase")
        self.last = ir.integer(len(self.reductions))
        self.is_last = ir.equal(self.phase, self.last) if self.reductions else ir.TRUE
        self.merges: list[ir.Statement] = []

        self.host = host = ir.Builder()
        measured, schedule = self.reductions or list(self.nests), self.schedule
        self.work = host.bind(
            ir.largest(_iterations(loop, self.flow) for loop in measured), "terms"
        )
        is_row = schedule.takes_rows or (schedule.row_stride < 2)
        self.is_row = host.bind(is_row if schedule.row_loops else ir.FALSE, "is_row")
        self.chunks, self.is_split = self._decide(measured)
        # If the chunks are not spread, the tables have no elements.
        many = ir.select(self.is_split, self.chunks, ir.ZERO)
        one = ir.select(self.is_split, ir.ONE, ir.ZERO)
        counts = list(map(ir.trip_count, ir.ranges(self.stage)))
        self.parts = self._tables("parts", [*counts, many])
        self.wholes = self._tables("whole", [one, *counts])

    def _decide(self, measured: list[ir.For]) -> tuple[ir.Expr, ir.Expr]:
        """The number of chunks, and whether each is a point of its own."""
        host, length = self.host, self.schedule.inner_length
        # An operand that has every index is as large as all the terms together.
        own = [self.flow.sources(*load.subscripts) for load in loads(*measured)]
        is_shared = not any(used >= set(self.stage.indices) for used in own)
        is_row = ir.cast(self.is_row, length.type)
        wanted = ir.Call(CHUNKS, (self.work, length, is_row, ir.integer(is_shared)))
        most = ir.largest(
            ir.product(map(ir.trip_count, self.nests[s])) for s in measured
        )
        chunks = host.bind(ir.minimum(wanted, ir.maximum(most, 1)), "chunks")
        points = host.bind(ir.product(self.stage.extents), "points")
        must = (chunks > _FEW) & (points <= ir.integer(_MAX_PARTS) // chunks)
        given = points, chunks, length, is_row, ir.integer(len(self.nests))
        spreads = (chunks > 1) & ir.Call(SPREADS_CHUNKS, given)
        return chunks, host.bind(must | spreads, "is_spread")

    def _tables(self, kind: str, shape: list[ir.Expr]) -> dict[ir.For, list[ir.Buffer]]:
        tables = {
            loop: [ir.scratch(f"{v.name}_{kind}", v.type, shape) for v in loop.carried]
            for loop in self.reductions
        }
        self.host.statements += (ir.declare(t) for own in tables.values() for t in own)
        return tables

    def statements(self) -> list[ir.Statement]:
        schedule, chunks = self.schedule, self.chunks
        pieces = self.host.bind(ir.select(self.is_split, chunks, ir.ONE), "pieces")
        whole = ir.maximum(schedule.inner_length, 1)
        cuts = ir.maximum(chunks // ir.maximum(self.work // whole, 1), 1)
        # It keeps the row's remainder, from which a GPU tells how rows are aligned.
        length = whole // (cuts * _STEP) * _STEP + whole % _STEP
        length = self.host.bind(ir.maximum(length, 1), "chunk_length")
        repeats = ir.maximum(self.work // length // pieces, 1)
        has_grids = len(self.nests) > len(self.reductions)
        taken = pieces if has_grids else ir.select(self.is_last, ir.ONE, pieces)
        chunked = ir.Stage.over(
            [ir.Range(self.chunk, ir.ZERO, taken), *ir.ranges(self.stage)],
            self._block(self.stage.body),
            replace(
                schedule,
                inner_length=length,
                repeats=repeats,
                is_split=True,
                chunks=chunks,
            ),
        )
        if not self.reductions:
            return [*self.host.statements, chunked]
        start = ir.select(self.is_split, ir.ZERO, self.last)
        phases = ir.Range(self.phase, start, self.last + 1).loop(chunked, *self.merges)
        return [*self.host.statements, phases]

    def _block(self, block: ir.Block) -> ir.Block:
        """What follows a reduction runs only in the phases after that one's."""
        is_leader = self.is_last & ir.equal(self.chunk, 0)
        done: list[ir.Statement] = []
        for at, each in enumerate(block.statements):
            inner = [s for s in _outermost(ir.Block.of(each)) if s in self.nests]
            recalled: list[ir.Statement] = []
            if not inner:
                own = ir.Block.of(each)
                own = ir.rewrite_each(ir.Store, own, lambda s: ir.when(is_leader, s))
                done += own.statements
            elif isinstance(each, ir.If):
                done.append(self._branch(each))
            elif inner[0].combine:
                done += self._reduction(inner[0], recalled)
            else:
                done += self._grid(inner[0])
            if phases := [self.reductions.index(s) for s in inner if s.combine]:
                rest = self._block(ir.Block(block.statements[at + 1 :], block.yields))
                rest = ir.Block((*recalled, *rest.statements), rest.yields)
                results = tuple(ir.Var("later", value.type) for value in block.yields)
                skipped = ir.Block.of(yields=(ir.Undefined(v.type) for v in results))
                done.append(ir.If(self.phase > phases[-1], rest, skipped, results))
                return ir.Block(tuple(done), results)
        return ir.Block(tuple(done), block.yields)

    def _branch(self, branch: ir.If) -> ir.If:
        """A point leaves identities for the reductions that it does not reach."""

        def side(own: ir.Block, other: ir.Block) -> ir.Block:
            missed = (loop for loop in _outermost(other) if loop in self.reductions)
            kept = [s for loop in missed for s in self._keep(loop, loop.initial)]
            own = self._block(own)
            return ir.Block((*kept, *own.statements), own.yields)

        a, b = branch.then, branch.otherwise
        return replace(branch, then=side(a, b), otherwise=side(b, a))

    def _chunked(self, loop: ir.For, chunks: ir.Expr) -> ChunkedNest:
        step = ir.select(self.is_row, ir.integer(_STEP), ir.ONE)
        steps = dict.fromkeys(self.schedule.row_loops, step)
        return ChunkedNest(self.host, self.nests[loop], chunks, steps)

    def _grid(self, loop: ir.For) -> list[ir.Statement]:
        pieces = ir.select(self.is_split, self.chunks, ir.ONE)
        nest = self._chunked(loop, self.host.bind(pieces, "pieces"))
        return ir.when(self.is_last, *nest.chunk(self.chunk).statements)

    def _reduction(
        self, loop: ir.For, recalled: list[ir.Statement]
    ) -> list[ir.Statement]:
        """Adds to `recalled` what gives the later phases its totals."""
        is_own = ir.equal(self.phase, self.reductions.index(loop))
        self.merges += ir.when(is_own, self._merge(loop))
        count = ir.select(
            self.is_split, ir.select(is_own, ir.ONE, ir.ZERO), self.chunks
        )
        parts = ir.Range(ir.index("part"), self.chunk, self.chunk + count)
        own, partial = (
            tuple(ir.Var(f"{kind}_{var.name}", var.type) for var in loop.carried)
            for kind in ("own", "part")
        )
        *ahead, nest = self._chunked(loop, self.chunks).chunk(parts.index).statements
        assert isinstance(nest, ir.For)
        terms = ir.Block.of(*ahead, replace(nest, carried=partial), yields=partial)
        in_turn = ir.reduction(parts, terms, own, *loop.combine)

        point: tuple[ir.Expr, ...] = ir.ZERO, *self.stage.indices
        merged = [ir.Load.of(whole, point) for whole in self.wholes[loop]]
        loaded = ir.Block.of(*merged, yields=(load.var for load in merged))
        recalled.append(ir.If(self.is_split, loaded, ir.Block((), own), loop.carried))
        return [replace(in_turn, order=ir.Order.SEQUENTIAL), *self._keep(loop, own)]

    def _keep(self, loop: ir.For, values: Sequence[ir.Expr]) -> list[ir.Statement]:
        place = repeat((*self.stage.indices, self.chunk))
        kept = map(ir.Store, self.parts[loop], place, values)
        return ir.when(ir.equal(self.phase, self.reductions.index(loop)), *kept)

    def _merge(self, loop: ir.For) -> ir.Stage:
        axes = [replace(r, index=replace(r.index)) for r in ir.ranges(self.stage)]
        point, chunk = [axis.index for axis in axes], ir.index("chunk")
        names = (var.name for var in loop.carried)
        place = repeat((*point, chunk))
        partials = list(map(ir.Load.of, self.parts[loop], place, names))

        def finish(*totals: ir.Var) -> Iterable[ir.Statement]:
            pairs = zip(self.wholes[loop], totals, strict=True)
            return (ir.Store(whole, (ir.ZERO, *point), total) for whole, total in pairs)

        chunks, is_long = ir.Range(chunk, ir.ZERO, self.chunks), self.chunks > _FEW
        return merge_partials(axes, chunks, partials, loop.combine, finish, is_long)
