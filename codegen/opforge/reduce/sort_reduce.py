"""Sums by sorting: the terms of each key become a run, which one thread adds up.

A long run must not be one thread's work. So each aligned block of 32 sorted terms that
lies within one run is summed first, then each such block of 32 blocks, and so on. A
run then has at most 62 things to add at each level. The order depends on the keys
alone, and each element is updated once, so halves round once without a float32 copy.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import loaded_buffers
from opforge.analysis.cost import block_cost
from opforge.analysis.dataflow import Dataflow
from opforge.ir.intrinsics import LEVELS, REST, TIMES
from opforge.opt.slicing import clone
from opforge.reduce.paths import Guard, Layer, reduce_over
from opforge.reduce.preimage import Preimage
from opforge.reduce.rematerialize import Terms
from opforge.reduce.replacement import Replacement
from opforge.reduce.sort_keys import SortKey
from opforge.reduce.sorted_keys import SortedKeys, Sorts

# It is kBlockBits in runtime/cuda/nest.cpp.
_BITS = 5
_BLOCK = 1 << _BITS
# What a row's terms share is kept beside its key if that spares them this much.
_WORTH_KEEPING = 48


@dataclass(frozen=True)
class SortedTerms:
    """A store whose terms can be computed again from their sorted positions."""

    store: ir.Store
    key: SortKey
    position: ir.Var
    run_key: ir.Var
    term: ir.Block
    """Yields what the key's loops add in the iteration at `position`."""
    kept: list[ir.Store]
    """The values that it loads, such as a tap's weights, as they are listed."""
    spills: list[ir.Store]
    checks: list[ir.Check]

    @staticmethod
    def of(stage: ir.Stage, store: ir.Store, key: SortKey) -> SortedTerms | None:
        terms, position, run_key = Terms(stage), ir.index("position"), ir.index("key")
        indices = ir.delinearize(position, key.loops, TIMES, REST)
        solved = {*indices, *(row.index for row in key.rows)}
        point = Preimage([*map(ir.Let, indices, indices.values())], solved)
        # A run knows its key, so its terms need not read their index again.
        for axis, part in zip(key.axes, _parts(key, run_key), strict=True):
            if isinstance(axis.key, ir.Var) and axis.key.type is part.type:
                point.known |= {} if axis.key in solved else {axis.key: part}
        # A position that has a key has passed the tests on the way to it.
        passed = {layer for layer in key.prefix if isinstance(layer, ir.Check | Guard)}
        path = [layer for layer in key.path if layer not in passed]
        term, kept = terms.total(store, path, point), []
        if key.rows and (shared := _shared(terms.flow, key, position)):
            known = point.known | {var: load.var for var, load in shared.items()}
            loading = Preimage([*point.layers, *shared.values()], solved, known=known)
            short = terms.total(store, path, loading)
            if block_cost(term, 1) - block_cost(short, 1) >= _WORTH_KEEPING:
                term, read = short, loaded_buffers(*short.statements)
                kept = [
                    ir.Store(load.buffer, load.subscripts, var)
                    for var, load in shared.items()
                    if load.buffer in read
                ]
        if spills := terms.spills(*term.statements):
            # The checks must be made again, and they may need spills of their own.
            term, kept = terms.total(store, key.path, point), []
            spills = terms.spills(*term.statements)
        if spills is None or not all(spill.value.type.is_float for spill in spills):
            # A point that fails spills nothing, and a stray integer may be a subscript.
            return None
        checks = [layer for layer in passed if isinstance(layer, ir.Check)]
        return SortedTerms(store, key, position, run_key, term, kept, spills, checks)

    def replacement(
        self, sorts: Sorts, host: ir.Builder, stage: ir.Stage, is_reached: ir.Expr
    ) -> Replacement:
        """See `Sorts.provide`."""
        given = self.key, self.position, self.kept
        tables, sorting = sorts.provide(host, stage, *given, is_reached)
        launches = *sorting, *_SortedSum(self, tables).launches()
        return Replacement({self.store: []}, (), launches, self.spills, self.checks)


def _parts(key: SortKey, value: ir.Expr) -> list[ir.Expr]:
    """Each axis's part of a key."""
    axes = ir.axes_over([axis.size for axis in key.axes])
    keyed = [part for part in axes if part.stop is not ir.ONE]
    parts = ir.delinearize(value, keyed, TIMES, REST)
    return [parts.get(part.index, ir.ZERO) for part in axes]


def _shared(flow: Dataflow, key: SortKey, position: ir.Var) -> dict[ir.Var, ir.Load]:
    """The floats that are known once the key is, each with a load from a table."""
    listed, found = {loop.index for loop in key.loops}, {}
    for layer in key.prefix:
        if isinstance(layer, ir.Load) and layer.buffer.is_read_only:
            is_listed = flow.sources(*layer.subscripts) <= listed
            listed.update([layer.var] * is_listed)
        for var in ir.defined(layer) if isinstance(layer, ir.Let | ir.If) else ():
            if var.type.is_float and flow.sources(var) <= listed:
                table = ir.scratch(f"{var.name}_listed", var.type, [key.count])
                found[var] = ir.Load.of(table, [position], var.name)
    return found


class _SortedSum:
    def __init__(self, terms: SortedTerms, tables: SortedKeys) -> None:
        store, key = terms.store, terms.key
        assert store.combine
        self.buffer, self.combine, self.key = store.buffer, store.combine, key
        self.position, self.run_key, self.term = (
            terms.position,
            terms.run_key,
            terms.term,
        )
        self.count, self.elements, self.runs = (
            tables.count,
            tables.elements,
            tables.runs,
        )
        self.keys, self.order, self.starts, self.stops = tables.tables
        self.levels = ir.index("levels")
        shape = self.count >> _BITS, *map(ir.trip_count, key.rows)
        self.sums = ir.scratch("block_sums", store.buffer.type, shape)

    def launches(self) -> list[ir.Statement]:
        upper = ir.Range(ir.index("level"), ir.ONE, self.levels)
        return [
            ir.Let(self.levels, ir.Call(LEVELS, (self.count,))),
            ir.declare(self.sums),
            *ir.when(self.levels > 0, self._sum_blocks(ir.ZERO)),
            upper.loop(self._sum_blocks(upper.index)),
            self._sum_runs(),
        ]

    def _sum_blocks(self, level: ir.Expr) -> ir.Stage:
        """Level 0 sums terms. Any other sums the level below."""
        block, item, start = map(ir.index, ("block", "item", "block_start"))
        items: list[Layer] = [ir.Range(item, ir.ZERO, ir.integer(_BLOCK))]
        if level is ir.ZERO:
            total = self._terms(items, start + item)
        else:
            total = self._blocks(items, block * _BLOCK + item, level - 1)
        kept = ir.Store(self.sums, self._slot(block, level), total.yields[0])
        height = level + 1
        first = ir.Load(self.run_key, self.keys, (start,))
        last = ir.Load.of(self.keys, [_descend(block + 1, height) - 1], "last_key")
        is_one_run = ir.equal(first.var, last.var) & (first.var < self.elements)
        summing = ir.when(is_one_run, *total.statements, kept)
        located = ir.Let(start, _descend(block, height))
        body = ir.Block.of(located, first, last, *summing)
        blocks = ir.Range(block, ir.ZERO, self.count >> height * _BITS)
        return self._over_rows(blocks, body, vectorize=level is ir.ZERO)

    def _sum_runs(self) -> ir.Stage:
        run, start, stop = map(ir.index, ("run", "run_start", "run_stop"))
        terms = self._terms(*_uncovered(start, stop, self.levels > 0))

        level, low, high = map(ir.index, ("level", "blocks_start", "blocks_stop"))
        is_long, height = stop - start > _BLOCK - 1, level + 1
        levels = (
            ir.Range(level, ir.ZERO, ir.select(is_long, self.levels, ir.ZERO)),
            ir.Let(low, -(-start >> height * _BITS)),
            ir.Let(high, stop >> height * _BITS),
        )
        items, block = _uncovered(low, high, height < self.levels)
        blocks = self._blocks([*levels, *items], block, level)

        key = ir.Load(self.run_key, self.keys, (start,))
        total = ir.call(self.combine, *terms.yields, *blocks.yields)
        update = ir.Store(self.buffer, self._element(key.var), total, self.combine)
        body = ir.Block.of(
            ir.Load(start, self.starts, (run,)),
            ir.Load(stop, self.stops, (run,)),
            *ir.when(start < stop, key, *terms.statements, *blocks.statements, update),
        )
        return self._over_rows(ir.Range(run, ir.ZERO, self.runs), body, vectorize=True)

    def _element(self, key: ir.Expr) -> tuple[ir.Expr, ...]:
        pairs = zip(_parts(self.key, key), self.key.axes, strict=True)
        return tuple(part + (a.row.index if a.row else ir.ZERO) for part, a in pairs)

    def _over_rows(self, axis: ir.Range, body: ir.Block, vectorize: bool) -> ir.Stage:
        own = {row.index: replace(row.index) for row in self.key.rows}
        rows = [replace(row, index=own[row.index]) for row in self.key.rows]
        # Lanes along a row share their run, even where the row is strided.
        schedule = ir.Schedule(
            vector_axes=(rows[-1].index,) if vectorize and rows else ()
        )
        return ir.Stage.over([axis, *rows], clone(body, own), schedule)

    def _terms(self, path: list[Layer], rank: ir.Expr) -> ir.Block:
        """The total of the terms at some sorted ranks."""
        term = ir.Load(self.position, self.order, (rank,)), *self.term.statements
        return reduce_over([*path, *term], self.term.yields[0], self.combine)

    def _blocks(self, path: list[Layer], block: ir.Expr, level: ir.Expr) -> ir.Block:
        """The total of some blocks of one level."""
        load = ir.Load.of(self.sums, self._slot(block, level), "block_sum")
        return reduce_over([*path, load], load.var, self.combine)

    def _slot(self, block: ir.Expr, level: ir.Expr) -> tuple[ir.Expr, ...]:
        """A block's sum overwrites that of its own first block."""
        return _descend(block, level), *(row.index for row in self.key.rows)


def _uncovered(
    start: ir.Expr, stop: ir.Expr, has_blocks: ir.Expr
) -> tuple[list[Layer], ir.Var]:
    """A loop over the items of a range that no whole block covers, and its item."""
    aligned, covered, step, item = map(ir.index, ("aligned", "covered", "step", "item"))
    in_blocks = ir.maximum(stop - stop % _BLOCK - aligned, 0)
    return [
        ir.Let(aligned, start + -start % _BLOCK),
        ir.Let(covered, ir.select(has_blocks, in_blocks, ir.ZERO)),
        ir.Range(step, start, stop - covered),
        ir.Let(item, step + ir.select(step < aligned, ir.ZERO, covered)),
    ], item


def _descend(block: ir.Expr, levels: ir.Expr) -> ir.Expr:
    """A block's first item, so many levels down."""
    return block * _BLOCK if ir.is_number(levels, 1) else block << levels * _BITS
