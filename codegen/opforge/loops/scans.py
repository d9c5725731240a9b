"""Runs a long scan in chunks, each of which is a point of its own.

    stage(chunk < chunks - 1, points): reduce the chunk to one update, and store that
    stage(chunk < chunks, points):     apply the updates of the chunks before it,
                                       and run the chunk from there

A value whose update reads another carried value takes one more stage of the first kind.
The chunks follow from the scan's length and stride, never from the number of points.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import (
    accesses,
    can_fail,
    has_loop,
    sites,
    stored_buffers,
)
from opforge.analysis.dataflow import Dataflow
from opforge.ir import builtins
from opforge.ir.intrinsics import SCAN_CHUNKS
from opforge.ir.remarks import remark
from opforge.loops.expansion import cut_body, is_repeatable
from opforge.loops.materialize import Table
from opforge.loops.reorder import collapse_grids
from opforge.loops.sequence import Anatomy, Cycle, dissect
from opforge.loops.split import ChunkedNest
from opforge.loops.updates import Update, apply_update
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone_stage

Change: TypeAlias = Callable[[ir.Stage], Iterable[ir.Statement]]

# No back end cuts a shorter scan.
_SHORT = 256
# From this length on, a chunk is a multiple of `_STEP`, so each starts as aligned as
# the first.
_LONG, _STEP = 4096, 128
# Each cycle that feeds another costs a pass over the data.
_MAX_DEPTH = 2


def map_single_launches(host: ir.Block, change: Change) -> ir.Block:
    """As `map_stages`, but for the stages in the host's loops, which stay."""

    def visit(each: ir.Statement) -> Iterable[ir.Statement]:
        if isinstance(each, ir.If):
            return [ir.map_blocks(each, lambda side: map_single_launches(side, change))]
        return change(each) if isinstance(each, ir.Stage) else [each]

    return ir.Block.of(
        *(n for s in host.statements for n in visit(s)), yields=host.yields
    )


def long_scans(stage: ir.Stage) -> dict[ir.Statement, Anatomy]:
    """Those at the top of its body that can run in chunks."""
    found: dict[ir.Statement, Anatomy] = {}
    for loop in stage.body.statements:
        if not isinstance(loop, ir.For) or not loop.is_scan or can_fail(loop):
            continue
        length = ir.trip_count(loop)
        is_short = isinstance(length, ir.Const) and length.value < _SHORT
        if (
            is_short
            or not Dataflow(stage).is_fixed(loop.index)
            or not (own := dissect(loop))
        ):
            continue
        if all(cycle.update and cycle.depth <= _MAX_DEPTH for cycle in own.cycles):
            found[loop] = own
    return found


def _parts(stage: ir.Stage) -> list[list[ir.Statement]]:
    """A scan's part has ahead of it only what each chunk can do again.

    What follows the scan runs in its last chunk, while the others may still be running.
    """
    scans, written = long_scans(stage), stored_buffers(stage)
    parts: list[list[ir.Statement]] = [[]]
    scan = None
    for each in stage.body.statements:
        if each in scans:
            is_cut = not all(is_repeatable(s, written) for s in parts[-1])
        else:
            used = {access.buffer.root for access in accesses(each)} & written
            shared = (a.buffer.root in used for a in accesses(*filter(None, [scan])))
            is_cut = bool(scan) and (has_loop(each) or any(shared))
        scan = each if each in scans else None if is_cut else scan
        parts += [[] for _ in range(is_cut)]
        parts[-1].append(each)
    return parts


def isolate_scans(stage: ir.Stage) -> list[ir.Statement]:
    """Gives each long scan a stage of its own."""
    parts, written = _parts(stage), stored_buffers(stage)
    # A point that has failed would hand on no values, and the next stage must know.
    once = (s for s in stage.body.statements if not is_repeatable(s, written))
    if len(parts) == 1 or can_fail(*once):
        return [stage]
    tables: list[Table] = []

    def table(var: ir.Var) -> Table:
        tables.append(Table.over(ir.ranges(stage), f"{var.name}_between", var.type))
        return tables[-1]

    bodies = [
        eliminate_dead_code(ir.Block.of(*p)) for p in cut_body(parts, written, table)
    ]
    stages = (
        clone_stage(replace(stage, body=body)) for body in bodies if body.statements
    )
    launches = [launch for each in stages for launch in _collapsed(each)]
    return [*(ir.declare(each.buffer) for each in tables), *launches]


def _collapsed(stage: ir.Stage) -> list[ir.Statement]:
    """Each point would repeat the loads ahead of a grid, after others have stored."""
    every = list(sites(stage))
    is_overwritten = any(
        load.access.buffer.root is store.access.buffer.root
        and not set(store.loops) <= set(load.loops)
        for load in every
        for store in every
        if isinstance(load.access, ir.Load) and isinstance(store.access, ir.Store)
    )
    return [stage] if is_overwritten else collapse_grids(stage)


def split_scan(stage: ir.Stage) -> list[ir.Statement]:
    """Of a stage with a schedule, which its chunks take over."""
    scans = long_scans(stage)
    if len(scans) != 1 or len(_parts(stage)) > 1:
        return [stage]
    [(loop, anatomy)] = scans.items()
    remark(f"cuts a long scan over {anatomy.loop.index.name} into chunks")
    at, body = stage.body.statements.index(loop), stage.body.statements
    return _Chunks(stage, body[:at], anatomy, body[at + 1 :]).launches()


@dataclass
class _Chunks:
    stage: ir.Stage
    before: Sequence[ir.Statement]
    anatomy: Anatomy
    after: Sequence[ir.Statement]

    def __post_init__(self) -> None:
        assert self.stage.schedule
        self.schedule, self.loop = self.stage.schedule, self.anatomy.loop
        self.host = host = ir.Builder()
        self.is_swept = self.loop.index in self.schedule.row_loops
        is_dense = self.schedule.takes_rows if self.is_swept else None
        length = host.bind(ir.trip_count(self.loop), "length")
        given = length, ir.cast(is_dense or ir.FALSE, length.type)
        self.count = host.bind(ir.Call(SCAN_CHUNKS, given), "chunks")
        step = ir.select(
            (is_dense or ir.FALSE) & (length >= _LONG), ir.integer(_STEP), ir.ONE
        )
        steps = {self.loop.index: host.bind(step, "chunk_step")}
        self.nest = ChunkedNest(host, [self.loop], self.count, steps)
        self.chunk, self.earlier = ir.index("chunk"), ir.index("earlier")
        self.tables = {
            cycle: list(self._tables(cycle)) for cycle in self.anatomy.cycles
        }

    def _tables(self, cycle: Cycle) -> Iterator[ir.Buffer | None]:
        """For the term, the scale and the reset of each chunk but the last."""
        [var], update = cycle.variables, _update(cycle)
        shape = self.count - 1, *map(ir.trip_count, ir.ranges(self.stage))
        parts = {"terms": var, "scales": update.scale, "resets": update.resets}
        for name, part in parts.items():
            table = ir.scratch(f"{var.name}_{name}", part.type, shape) if part else None
            self.host.statements += [ir.declare(table)] if table else []
            yield table

    def launches(self) -> list[ir.Statement]:
        cycles = self.anatomy.cycles
        depths = sorted({cycle.depth for cycle in cycles})
        reducing = [
            self._stage(self.count - 1, *self._reduce(depth)) for depth in depths
        ]
        entering, initial = self._enter(cycles)
        *bounds, own = self._own_chunk(initial)
        after = (
            ir.when(ir.equal(self.chunk, self.count - 1), *self.after)
            if self.after
            else []
        )
        last = self._stage(self.count, *entering, *bounds, own, *after)
        return [*self.host.statements, *ir.when(self.count > 1, *reducing), last]

    def _own_chunk(self, initial: dict[ir.Var, ir.Expr]) -> list[ir.Statement]:
        *bounds, own = self.nest.chunk(self.chunk).statements
        assert isinstance(own, ir.For)
        return [
            *bounds,
            replace(own, initial=tuple(initial[var] for var in own.carried)),
        ]

    def _enter(
        self, cycles: Sequence[Cycle]
    ) -> tuple[list[ir.Statement], dict[ir.Var, ir.Expr]]:
        """What a chunk starts with: another scan, over the chunks before it."""
        body, element = ir.Builder(), (self.earlier, *self.stage.indices)
        entering = {v: replace(v) for cycle in cycles for v in cycle.variables}
        yields = []
        for cycle, old in zip(cycles, entering.values(), strict=True):
            loads = [ir.Load.of(t, element) if t else None for t in self.tables[cycle]]
            body.statements += filter(None, loads)
            term, scale, resets = (load.var if load else None for load in loads)
            assert term
            yields.append(apply_update(_update(cycle).way, old, term, scale, resets))
        first = tuple(ir.incoming(self.loop, var)[0] for var in entering)
        block = ir.Block.of(*body.statements, yields=yields)
        loop = ir.For(self.earlier, ir.ZERO, self.chunk, block, is_scan=True)
        return [replace(loop, carried=tuple(entering.values()), initial=first)], {
            **entering
        }

    def _reduce(self, depth: int) -> list[ir.Statement]:
        """A chunk's term is what it makes of the identity."""
        cycles = self.anatomy.cycles
        entering, initial = self._enter(
            [cycle for cycle in cycles if cycle.depth < depth]
        )
        unknown = {
            c.variables[0]: _update(c).identity for c in cycles if c.depth >= depth
        }
        *bounds, own = self._own_chunk(initial | unknown)
        assert isinstance(own, ir.For)
        body, kept = [*ir.without(ir.Store, *own.body.statements)], []
        totals: dict[ir.Var, tuple[ir.Expr, ir.Expr]] = {}
        for cycle in (cycle for cycle in cycles if cycle.depth == depth):
            update, (terms, *others) = _update(cycle), self.tables[cycle]
            body += update.factors
            kept.append((terms, cycle.variables[0]))
            ways, parts = (builtins.MULTIPLY, builtins.MAX), (
                update.scale,
                update.resets,
            )
            for table, way, part in zip(others, ways, parts, strict=True):
                if table and part:
                    kept.append((table, total := ir.Var(table.name[:-1], part.type)))
                    totals[total] = ir.identity(way, part.type), ir.Call(
                        way, (total, part)
                    )
        yields = *own.body.yields, *(new for _, new in totals.values())
        own = replace(
            own,
            body=ir.Block.of(*body, yields=yields),
            carried=(*own.carried, *totals),
            initial=(*own.initial, *(first for first, _ in totals.values())),
        )
        element = self.chunk, *self.stage.indices
        stores = (ir.Store(table, element, value) for table, value in kept if table)
        return [*entering, *bounds, own, *stores]

    def _stage(self, count: ir.Expr, *statements: ir.Statement) -> ir.Stage:
        """Its variables are its own, so the schedule must follow them."""
        axes = [ir.Range(self.chunk, ir.ZERO, count), *ir.ranges(self.stage)]
        body = eliminate_dead_code(ir.Block.of(*self.before, *statements))
        new = clone_stage(old := ir.Stage.over(axes, body))
        twins = dict(zip(ir.definitions(old), ir.definitions(new), strict=True))
        rows = self.schedule.row_loops | ({self.earlier} if self.is_swept else set())
        length = self.schedule.inner_length
        is_cut = self.is_swept or not rows
        schedule = replace(
            self.schedule,
            guides=(),
            vector_axes=tuple(twins[axis] for axis in self.schedule.vector_axes),
            row_loops=frozenset(twins[index] for index in rows if index in twins),
            is_shareable=False,
            is_split=True,
            inner_length=length // self.count if is_cut else length,
        )
        return replace(new, schedule=schedule)


def _update(cycle: Cycle) -> Update:
    assert cycle.update
    return cycle.update
