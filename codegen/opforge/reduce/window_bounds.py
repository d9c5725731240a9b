"""Notes, for each item of an axis, the first and the last window that covers it.

An item then finds its windows without trying them all. Windows may overlap or come in
any order, so those between the two must still be tested.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.ir import builtins
from opforge.ir.builtins import Target
from opforge.spec.dtypes import DType


class WindowBounds:
    def __init__(self, windows: ir.Range, items: ir.Expr, target: Target) -> None:
        """The windows are numbered from zero."""
        self._windows, self._items, self._target = windows, items, target
        # A table with a limit has 32-bit entries, but no atomics.
        limit = windows.stop if target is Target.SIMD else None
        self._starts = ir.scratch("window_starts", DType.i64, [items], limit)
        self._stops = ir.scratch("window_stops", DType.i64, [items], limit)

    def mark(self, items: ir.Range) -> ir.For:
        """Notes that the current window covers these, where they are in range."""
        window, item = self._windows.index, (items.index,)
        start, stop = ir.maximum(items.start, 0), ir.minimum(items.stop, self._items)
        return ir.Range(items.index, start, stop).loop(
            ir.Store(self._starts, item, window, builtins.MIN, is_atomic=True),
            ir.Store(self._stops, item, window + 1, builtins.MAX, is_atomic=True),
            order=ir.Order.ANY,
        )

    def launches(self, body: ir.Block) -> list[ir.Statement]:
        """Fills the tables. `body` has the `mark` of one window."""
        rows = frozenset(loop.index for loop in ir.find(ir.For, *body.statements))
        length = self._items // self._windows.stop
        schedule = ir.Schedule(row_loops=rows, inner_length=length)
        item = ir.index("item")
        first = ir.Store(self._starts, (item,), self._windows.stop)
        last = ir.Store(self._stops, (item,), ir.ZERO)
        marking = ir.Stage.over([self._windows], body, schedule)
        if self._target is Target.SIMD:
            # It has no atomics, so one thread takes every window.
            body = ir.rewrite_each(
                ir.Store, body, lambda s: [replace(s, is_atomic=False)]
            )
            loop = self._windows.loop(*body.statements)
            marking = ir.Stage((), (), ir.Block.of(loop), ir.Schedule())
        return [
            *map(ir.declare, (self._starts, self._stops)),
            ir.Stage((item,), (self._items,), ir.Block.of(first, last)),
            marking,
        ]

    def load(self, item: ir.Expr) -> tuple[ir.Load, ir.Load]:
        start = ir.Load.of(self._starts, [item], "window_start")
        return start, ir.Load.of(self._stops, [item], "window_stop")
