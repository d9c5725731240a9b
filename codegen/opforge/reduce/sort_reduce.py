"""Sums by sorting: the terms of each key become a run, which one thread adds up.

A long run must not be one thread's work. So each aligned block of 32 sorted terms that
lies within one run is summed first, then each such block of 32 blocks, and so on. A
run then has at most 62 things to add at each level. The order depends on the keys
alone, and each element is updated once, so halves round once without a float32 copy.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.ir.intrinsics import LEVELS, REST, TIMES
from opforge.opt.dce import eliminate_dead_stores
from opforge.opt.slicing import clone
from opforge.reduce.paths import Guard, Layer, follow, reduce_over
from opforge.reduce.preimage import Preimage
from opforge.reduce.rematerialize import Terms
from opforge.reduce.replacement import Replacement
from opforge.reduce.sort_keys import SortKey
from opforge.spec.dtypes import DType

# It is kBlockBits in runtime/cuda/nest.cpp.
_BITS = 5
_BLOCK = 1 << _BITS


def sort_and_reduce(
    stage: ir.Stage, store: ir.Store, key: SortKey
) -> Replacement | None:
    terms, position = Terms(stage), ir.index("position")
    indices = ir.delinearize(position, key.loops, TIMES, REST)
    solved = {*indices, *(row.index for row in key.rows)}
    point = Preimage([*map(ir.Let, indices, indices.values())], solved)
    # A position that has a key has passed the tests on the way to it.
    passed = {layer for layer in key.prefix if isinstance(layer, ir.Check | Guard)}
    term = terms.total(store, [s for s in key.path if s not in passed], point)
    if spills := terms.spills(*term.statements):
        # The checks must be made again, and they may need spills of their own.
        term = terms.total(store, key.path, point)
        spills = terms.spills(*term.statements)
    if spills is None or not all(spill.value.type.is_float for spill in spills):
        # A point that fails spills nothing, and a stray integer may be a subscript.
        return None
    launches = _SortedSum(store, key, position, term).launches()
    checks = [layer for layer in passed if isinstance(layer, ir.Check)]
    return Replacement({store: []}, after=launches, spills=spills, checks=checks)


class _SortedSum:
    def __init__(
        self, store: ir.Store, key: SortKey, position: ir.Var, term: ir.Block
    ) -> None:
        """`term` yields what the key's loops add in the iteration at `position`."""
        assert store.combine
        self.buffer, self.combine, self.key = store.buffer, store.combine, key
        self.position, self.term = position, term
        host = self.host = ir.Builder()
        lengths = map(ir.trip_count, key.loops)
        count = self.count = host.bind(ir.product(lengths), "terms")
        self.elements = host.bind(ir.product(a.size for a in key.axes), "elements")
        self.levels = host.bind(ir.Call(LEVELS, (count,)), "levels")
        self.runs = host.bind(ir.minimum(count, self.elements), "runs")
        self.keys = ir.scratch("keys", DType.i64, [count], self.elements)
        self.order = ir.scratch("order", DType.i64, [count], count)
        self.starts = ir.scratch("run_starts", DType.i64, [self.runs], count)
        self.stops = ir.scratch("run_stops", DType.i64, [self.runs], count)
        shape = count >> _BITS, *map(ir.trip_count, key.rows)
        self.sums = ir.scratch("block_sums", store.buffer.type, shape)

    def launches(self) -> list[ir.Statement]:
        tables = self.keys, self.order, self.starts, self.stops
        upper = ir.Range(ir.index("level"), ir.ONE, self.levels)
        return [
            *self.host.statements,
            *map(ir.declare, (*tables, self.sums)),
            self._list_keys(),
            ir.Routine("sort_runs", tables, (self.elements,)),
            *ir.when(self.levels > 0, self._sum_blocks(ir.ZERO)),
            upper.loop(self._sum_blocks(upper.index)),
            self._sum_runs(),
        ]

    def _list_keys(self) -> ir.Stage:
        """An iteration that never reaches the store has a key past the last element."""
        loops, axes, position = self.key.loops, self.key.axes, self.position
        grid = [ir.Range(replace(r.index), ir.ZERO, ir.trip_count(r)) for r in loops]
        pairs = zip(loops, grid, strict=True)
        number = ir.linearize((r.index for r in grid), (r.stop for r in grid))
        key = ir.linearize((axis.key for axis in axes), (axis.size for axis in axes))
        inside = (ir.in_range(a.key, ir.ZERO, a.size) for a in axes if not a.row)
        path = [layer for layer in self.key.prefix if layer not in loops]
        keyed = ir.when(ir.every(inside), ir.Store(self.keys, (position,), key))
        body = ir.Block.of(
            ir.Let(position, number),
            ir.Store(self.order, (position,), position),
            ir.Store(self.keys, (position,), self.elements),
            *(ir.Let(loop.index, loop.start + axis.index) for loop, axis in pairs),
            *follow(path, *keyed),
        )
        # What only holds checks inside must go too, since it may need other indices.
        body = eliminate_dead_stores(body, [self.keys, self.order])
        return ir.Stage.over(grid, clone(body), ir.Schedule())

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
        first = ir.Load.of(self.keys, [start], "first_key")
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

        key = ir.Load.of(self.keys, [start], "key")
        total = ir.call(self.combine, *terms.yields, *blocks.yields)
        update = ir.Store(self.buffer, self._element(key.var), total, self.combine)
        body = ir.Block.of(
            ir.Load(start, self.starts, (run,)),
            ir.Load(stop, self.stops, (run,)),
            *ir.when(start < stop, key, *terms.statements, *blocks.statements, update),
        )
        return self._over_rows(ir.Range(run, ir.ZERO, self.runs), body, vectorize=True)

    def _element(self, key: ir.Expr) -> tuple[ir.Expr, ...]:
        axes = ir.axes_over([axis.size for axis in self.key.axes])
        keyed = [part for part in axes if part.stop is not ir.ONE]
        parts = ir.delinearize(key, keyed, TIMES, REST)
        return tuple(
            parts.get(part.index, ir.ZERO) + (axis.row.index if axis.row else ir.ZERO)
            for part, axis in zip(axes, self.key.axes, strict=True)
        )

    def _over_rows(self, axis: ir.Range, body: ir.Block, vectorize: bool) -> ir.Stage:
        own = {row.index: replace(row.index) for row in self.key.rows}
        rows = [replace(row, index=own[row.index]) for row in self.key.rows]
        is_dense = vectorize and any(last.row for last in self.key.axes[-1:])
        schedule = ir.Schedule(vector_axes=(rows[-1].index,) if is_dense else ())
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
