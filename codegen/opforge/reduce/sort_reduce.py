"""Sums by sorting: the terms of each key become a run, which one thread adds up.

A long run must not be one thread's work. So each aligned block of 32 sorted terms that
lies within one run is summed first, then each such block of 32 blocks, and so on. A
run then has at most 62 things to add at each level. The order depends on the keys
alone, and each element is updated once, so halves round once without a float32 copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import Step
from opforge.analysis.dataflow import Dataflow
from opforge.ir import builtins
from opforge.ir.intrinsics import LEVELS, REST, TIMES
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone
from opforge.reduce.preimage import Layer, Preimage
from opforge.reduce.rematerialize import Terms
from opforge.reduce.sort_keys import SortKey, tests
from opforge.spec.dtypes import DType

# A block has 2**_BITS items. It is kBlockBits in runtime/cuda/nest.cpp.
_BITS = 5


@dataclass(frozen=True)
class SortedSum:
    ahead: tuple[ir.Statement, ...]
    """What the host does before the original stage."""
    summing: tuple[ir.Statement, ...]
    spills: tuple[ir.Store, ...]
    reported: frozenset[ir.Statement]
    """The checks that it makes for every point."""


def sort_and_reduce(stage: ir.Stage, keyed: SortKey) -> SortedSum | None:
    store = keyed.site.access
    assert isinstance(store, ir.Store) and store.combine
    terms = Terms(stage, Dataflow(stage), store.combine, store.buffer.type)
    position = ir.index("position")
    passed = {p for p in keyed.prefix if isinstance(p, ir.Check | Step)}
    preimage = Preimage(
        [
            ir.Let(*pair)
            for pair in ir.delinearize(position, keyed.loops, TIMES, REST).items()
        ],
        {loop.index for loop in (*keyed.loops, *keyed.rows)},
        settled=set(passed),
    )
    term = terms.total(keyed.site, preimage, store.value)
    if spills := terms.spills(*term.statements):
        # The checks must be made again, and they may need spills of their own.
        term = terms.total(keyed.site, replace(preimage, settled=set()), store.value)
        spills = terms.spills(*term.statements)
    if spills is None or not all(spill.value.type.is_float for spill in spills):
        # A point that fails spills nothing, and a stray integer may be a subscript.
        return None
    summing = _SortReduce(keyed, store, terms, position, term).statements()
    checks = frozenset(p for p in passed if isinstance(p, ir.Check))
    ahead = tuple(ir.declare(spill.buffer) for spill in spills)
    return SortedSum(ahead, tuple(summing), spills, checks)


def _var(name: str) -> ir.Var:
    return ir.index(name)


@dataclass
class _SortReduce:
    keyed: SortKey
    store: ir.Store
    terms: Terms
    position: ir.Var
    term: ir.Block
    """Yields what the key's loops add in the iteration numbered `position`."""

    def __post_init__(self) -> None:
        host = self.host = ir.Builder()
        trip_count = (ir.trip_count(loop) for loop in self.keyed.loops)
        self.count = host.bind(ir.product(trip_count), "terms")
        self.elements = host.bind(ir.product(a.size for a in self.keyed.axes), "cells")
        self.levels = host.bind(ir.Call(LEVELS, (self.count,)), "levels")
        self.runs = host.bind(ir.minimum(self.count, self.elements), "runs")
        row = (ir.trip_count(loop) for loop in self.keyed.rows)
        declared = (
            ir.scratch("keys", DType.i64, [self.count], self.elements),
            ir.scratch("order", DType.i64, [self.count], self.count),
            ir.scratch("firsts", DType.i64, [self.runs], self.count),
            ir.scratch("lasts", DType.i64, [self.runs], self.count),
            ir.scratch("blocks", self.store.buffer.type, [self.count >> _BITS, *row]),
        )
        host.statements += map(ir.declare, declared)
        self.keys, self.order, self.firsts, self.lasts, self.blocks = declared

    def statements(self) -> list[ir.Statement]:
        level, tables = _var("level"), (self.keys, self.order, self.firsts, self.lasts)
        upper = ir.Block((self._blocks(level),))
        return [
            *self.host.statements,
            self._list_keys(),
            ir.Routine("sort_runs", tables, (self.elements,)),
            *ir.when(self.levels > 0, self._blocks(None)),
            ir.For(level, ir.ONE, self.levels, upper),
            self._sum_runs(),
        ]

    def _list_keys(self) -> ir.Statement:
        """An iteration that never reaches the store has a key past the last element."""
        loops, axes = self.keyed.loops, self.keyed.axes
        own = [
            ir.Range(_var(loop.index.name), ir.ZERO, ir.trip_count(loop))
            for loop in loops
        ]
        place = _var("position")
        key = ir.linearize((axis.key for axis in axes), (axis.size for axis in axes))
        inside = (ir.in_range(a.key, ir.ZERO, a.size) for a in axes if not a.row)
        statements = ir.when(ir.every(inside), ir.Store(self.keys, (place,), key))
        for passage in reversed(self.keyed.prefix):
            if isinstance(passage, ir.Check):
                statements.insert(0, passage)
            elif not isinstance(passage, Step | ir.Range):
                statements[:0] = ir.without(ir.Store, *[passage])
            elif passage not in loops:
                statements = ir.when(ir.every(tests(passage)), *statements)
        body = (
            ir.Let(place, ir.linearize((r.index for r in own), (r.stop for r in own))),
            ir.Store(self.order, (place,), place),
            ir.Store(self.keys, (place,), self.elements),
            *(
                ir.Let(loop.index, loop.start + fresh.index)
                for loop, fresh in zip(loops, own, strict=True)
            ),
            *_needed(statements),
        )
        return ir.Stage.over(
            own,
            ir.Block.of(*clone(eliminate_dead_code(ir.Block(body))).statements),
            ir.Schedule(),
        )

    def _stage(
        self, axis: ir.Range, body: Sequence[ir.Statement], lanes: bool
    ) -> ir.Stage:
        """Over one axis and the rows."""
        rows = [ir.Range(_var(r.index.name), ir.ZERO, r.stop) for r in self.keyed.rows]
        renamed = zip(self.keyed.rows, rows, strict=True)
        block = clone(ir.Block(tuple(body)), {a.index: b.index for a, b in renamed})
        is_dense = lanes and any(last.row for last in self.keyed.axes[-1:])
        schedule = ir.Schedule(vector_axes=(rows[-1].index,) if is_dense else ())
        return ir.Stage.over([axis, *rows], ir.Block.of(*block.statements), schedule)

    def _terms(self, layers: list[Layer], rank: ir.Expr) -> ir.Block:
        """The total of the terms at some sorted ranks."""
        listed = ir.Load(self.position, self.order, (rank,))
        inner = [*layers, listed, *self.term.statements]
        return self.terms.nested(inner, self.term.yields[0])

    def _partials(self, layers: list[Layer], item: ir.Expr, level: ir.Expr) -> ir.Block:
        """A block's sum has overwritten that of its own first block."""
        part = ir.Var("part", self.blocks.type)
        load = ir.Load(part, self.blocks, self._slot(item, level))
        return self.terms.nested([*layers, load], part)

    def _slot(self, item: ir.Expr, level: ir.Expr) -> tuple[ir.Expr, ...]:
        return _scaled(item, level), *(loop.index for loop in self.keyed.rows)

    def _blocks(self, level: ir.Var | None) -> ir.Stage:
        """The lowest level, which is 0, sums terms. Any other sums the level below."""
        block, item, first = _var("block"), _var("item"), _var("first")
        low, high = _var("low_key"), _var("high_key")
        height = (level or ir.ZERO) + 1
        items: list[Layer] = [ir.Range(item, ir.ZERO, ir.integer(1 << _BITS))]
        if level:
            below = _scaled(block, ir.ONE) + item
            total = self._partials(items, below, level - 1)
        else:
            total = self._terms(items, first + item)
        kept = ir.Store(
            self.blocks, self._slot(block, level or ir.ZERO), total.yields[0]
        )
        last = _scaled(block + 1, height) - 1
        is_one_run = ir.every([ir.equal(low, high), low < self.elements])
        body = (
            ir.Let(first, _scaled(block, height)),
            ir.Load(low, self.keys, (first,)),
            ir.Load(high, self.keys, (last,)),
            *ir.when(is_one_run, *total.statements, kept),
        )
        count = _shrunk(self.count, height)
        return self._stage(ir.Range(block, ir.ZERO, count), body, lanes=not level)

    def _sum_runs(self) -> ir.Stage:
        run, first, last, key, level = map(
            _var, ("run", "first", "last", "key", "level")
        )
        direct = self._terms(*_ends(first, last, self.levels > 0))

        height, low, high = level + 1, _var("low"), _var("high")
        is_long = ir.integer((1 << _BITS) - 1) < last - first
        layers, item = _ends(low, high, height < self.levels)
        layers[:0] = [
            ir.Range(level, ir.ZERO, ir.select(is_long, self.levels, ir.ZERO)),
            ir.Let(low, _negated(_shrunk(_negated(first), height))),
            ir.Let(high, _shrunk(last, height)),
        ]
        blocks = self._partials(layers, item, level)

        axes = [(_var("cell"), axis) for axis in self.keyed.axes]
        keyed = [ir.Range(v, ir.ZERO, a.size) for v, a in axes if a.key is not ir.ZERO]
        parts = ir.delinearize(key, keyed, TIMES, REST)
        element = (
            parts.get(var, ir.ZERO) + (axis.row.index if axis.row else ir.ZERO)
            for var, axis in axes
        )
        total = self.terms.combined(direct.yields[0], blocks.yields[0])
        updated = (
            ir.Load(key, self.keys, (first,)),
            *direct.statements,
            *blocks.statements,
            ir.Store(self.store.buffer, tuple(element), total, self.store.combine),
        )
        body = (
            ir.Load(first, self.firsts, (run,)),
            ir.Load(last, self.lasts, (run,)),
            *ir.when(first < last, *updated),
        )
        return self._stage(ir.Range(run, ir.ZERO, self.runs), body, lanes=True)


def _needed(statements: list[ir.Statement]) -> list[ir.Statement]:
    """Drops what only holds checks inside, since that may need the other indices."""
    live: set[ir.Var] = set()

    def visit(inner: Sequence[ir.Statement]) -> list[ir.Statement]:
        kept: list[ir.Statement] = []
        for position, statement in reversed(list(enumerate(inner))):
            if position == len(inner) - 1 and isinstance(statement, ir.If):
                then = ir.Block(tuple(visit(statement.then.statements)))
                statement = replace(statement, then=then)
            elif not isinstance(statement, ir.Effect) and live.isdisjoint(
                ir.defined(statement)
            ):
                continue
            live.update(ir.free_variables(statement))
            kept.insert(0, statement)
        return kept

    return visit(statements)


def _ends(
    low: ir.Expr, high: ir.Expr, has_blocks: ir.Expr
) -> tuple[list[Layer], ir.Var]:
    """A loop over the items from `low` to `high` that no whole block covers."""
    begin, covered, step, item = map(_var, ("begin", "covered", "step", "item"))
    mask = ir.integer((1 << _BITS) - 1)
    end = high - ir.call(builtins.AND, high, mask)
    return [
        ir.Let(begin, low + ir.call(builtins.AND, _negated(low), mask)),
        ir.Let(
            covered,
            ir.select(has_blocks, ir.maximum(end - begin, ir.ZERO), ir.ZERO),
        ),
        ir.Range(step, low, high - covered),
        ir.Let(item, step + ir.select(step < begin, ir.ZERO, covered)),
    ], item


def _negated(value: ir.Expr) -> ir.Expr:
    return ir.call(builtins.NEGATE, value)


def _scaled(item: ir.Expr, levels: ir.Expr) -> ir.Expr:
    """Its first item, so many levels down."""
    if ir.is_number(levels, 0):
        return item
    if ir.is_number(levels, 1):
        return item * ir.integer(1 << _BITS)
    return ir.call(builtins.SHIFT_LEFT, item, levels * _BITS)


def _shrunk(item: ir.Expr, levels: ir.Expr) -> ir.Expr:
    return ir.call(builtins.SHIFT_RIGHT, item, levels * _BITS)
