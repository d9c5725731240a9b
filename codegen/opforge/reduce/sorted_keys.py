"""Lists and sorts the keys of a sum, once for all the sums that have the same keys."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from opforge import ir
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir.remarks import remark
from opforge.opt.dce import eliminate_dead_stores
from opforge.opt.slicing import clone
from opforge.reduce.paths import condition, follow
from opforge.reduce.sort_keys import SortKey
from opforge.spec.dtypes import DType


class SortedKeys:
    """The tables of one sort. See `sort_runs` in runtime/core/inverse.h."""

    def __init__(self, host: ir.Builder, count: ir.Expr, elements: ir.Expr) -> None:
        count = self.count = host.bind(count, "terms")
        self.elements = host.bind(elements, "elements")
        self.runs = host.bind(ir.minimum(count, self.elements), "runs")
        self.keys = ir.scratch("keys", DType.i64, [count], self.elements)
        self.order = ir.scratch("order", DType.i64, [count], count)
        self.starts = ir.scratch("run_starts", DType.i64, [self.runs], count)
        self.stops = ir.scratch("run_stops", DType.i64, [self.runs], count)
        self.tables = self.keys, self.order, self.starts, self.stops

    def sort(
        self,
        key: SortKey,
        position: ir.Var,
        kept: Sequence[ir.Store] = (),
        bucket: Callable[[ir.Expr], ir.Expr] | None = None,
    ) -> list[ir.Statement]:
        """`kept` are stored beside each key. With `bucket`, that of the key is sorted.

        An iteration that never reaches the store has a key past the last element, or
        is in the first bucket.
        """
        loops, axes = key.loops, key.axes
        grid = [ir.Range(replace(r.index), ir.ZERO, ir.trip_count(r)) for r in loops]
        pairs = zip(loops, grid, strict=True)
        number = ir.linearize((r.index for r in grid), (r.stop for r in grid))
        value = ir.linearize((axis.key for axis in axes), (axis.size for axis in axes))
        keyed = ir.Store(self.keys, (position,), bucket(value) if bucket else value)
        inside = (ir.in_range(a.key, ir.ZERO, a.size) for a in axes if not a.row)
        path = [layer for layer in key.prefix if layer not in loops]
        body = ir.Block.of(
            ir.Let(position, number),
            ir.Store(self.order, (position,), position),
            ir.Store(self.keys, (position,), ir.ZERO if bucket else self.elements),
            *(ir.Let(loop.index, loop.start + axis.index) for loop, axis in pairs),
            *follow(path, *ir.when(ir.every(inside), keyed, *kept)),
        )
        # What only holds checks inside must go too, since it may need other indices.
        written = [self.keys, self.order, *(store.buffer for store in kept)]
        body = clone(eliminate_dead_stores(body, written))
        listing = ir.Stage.over(grid, body, ir.Schedule(is_listing=True))
        return [listing, ir.Routine("sort_runs", self.tables, (self.elements,))]


@dataclass(frozen=True)
class Sort:
    keys: SortedKeys
    signature: Hashable
    is_done: ir.Expr
    """Whether the host has come by it, since a call may take another strategy."""
    is_reached: ir.Expr
    """Whether it comes by the latest stage that uses it."""


@dataclass
class Sorts:
    """Follows the host's code in order, so that a sum can take over the latest sort.

    No earlier one will do, since each sort reuses the memory of the last.
    """

    ints: SymbolicInts
    latest: Sort | None = None
    _indices: list[ir.Var] = field(default_factory=list)
    _unused: dict[SortedKeys, list[ir.Declare]] = field(default_factory=dict)
    _local: dict[SortedKeys, list[ir.Declare]] = field(default_factory=dict)

    def provide(
        self,
        host: ir.Builder,
        stage: ir.Stage,
        key: SortKey,
        position: ir.Var,
        kept: Sequence[ir.Store],
        is_reached: ir.Expr,
    ) -> tuple[SortedKeys, list[ir.Statement]]:
        """The tables, and what must run first where `is_reached` holds.

        `host` takes what goes ahead of every choice among the stage's strategies.
        """
        signature = object() if kept else self._signature(host, stage, key)
        if (sort := self.latest) and sort.signature == signature:
            remark("takes the keys as an earlier sum has sorted them")
            self._unused[sort.keys] = self._local[sort.keys]
            if sort.is_reached is is_reached:
                return sort.keys, []
            self.latest = Sort(
                sort.keys, signature, sort.is_done | is_reached, is_reached
            )
            return sort.keys, ir.when(~sort.is_done, *sort.keys.sort(key, position))
        keys = SortedKeys(host, key.count, key.elements)
        # The tables are declared twice, until it is known how long they must last.
        self._unused[keys] = list(map(ir.declare, keys.tables))
        self._local[keys] = list(map(ir.declare, keys.tables))
        host.statements += self._unused[keys]
        self.latest = Sort(keys, signature, is_reached, is_reached)
        declared = *self._local[keys], *(ir.declare(store.buffer) for store in kept)
        return keys, [*declared, *keys.sort(key, position, kept)]

    def finish(self, host: ir.Block) -> ir.Block:
        unused = {declared for each in self._unused.values() for declared in each}
        return (
            ir.rewrite(host, lambda s: [] if s in unused else [s]) if unused else host
        )

    def _signature(self, host: ir.Builder, stage: ir.Stage, key: SortKey) -> Hashable:
        """Equal where the same keys are listed after the same tests."""
        self._indices += (ir.index("index") for _ in key.loops[len(self._indices) :])
        pairs = zip(key.loops, self._indices, strict=False)
        definitions = {
            **self.ints.definitions,
            **ir.definitions(*host.statements, stage),
            **{loop.index: ir.Let(loop.index, index) for loop, index in pairs},
        }
        value = replace(self.ints, definitions=definitions).value
        # A stage is only reached if each of its axes has a point.
        entered = [*key.loops, *ir.ranges(stage)]
        tests = (s for s in key.prefix if s not in entered)
        tests = (s for s in tests if condition(s) is not ir.TRUE)
        return (
            tuple((value(loop.start), value(loop.stop)) for loop in key.loops),
            tuple((value(axis.key), value(axis.size)) for axis in key.axes),
            # The listing makes the checks too, so a branch cannot stand for one.
            tuple((isinstance(s, ir.Check), value(condition(s))) for s in tests),
        )
