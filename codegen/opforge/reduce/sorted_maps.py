"""Inverts maps from positions to elements by one sort of all their keys.

That suits a map which turns back on itself, as one with several taps or a reflection
does. `ir.Invert` is quicker for one that only rises, and on a GPU far slower otherwise.
"""

from __future__ import annotations

from opforge import ir
from opforge.reduce.paths import Layer
from opforge.spec.dtypes import DType


class SortedMaps:
    """Each map has a stretch of the entries, and a stretch of the keys' values."""

    def __init__(self) -> None:
        count, elements = ir.index("entries"), ir.index("elements")
        self._count, self._elements, self._entry = count, elements, ir.index("entry")
        self._keys = ir.scratch("targets", DType.i64, [count], elements)
        self._order = ir.scratch("sources", DType.i64, [count], count)
        self._starts = ir.scratch("source_starts", DType.i64, [elements], count)
        self._stops = ir.scratch("source_stops", DType.i64, [elements], count)
        self._listing: list[ir.Statement] = []
        self._first_entry: ir.Expr = ir.ZERO
        self._first_key: ir.Expr = ir.ZERO

    def add(
        self, points: ir.Range, key: ir.Block, size: ir.Expr, element: ir.Expr
    ) -> tuple[list[Layer], ir.Var]:
        """A loop over the points whose key is `element`, and its point.

        The points count from zero. A key that is not below `size` is no element's.
        """
        entry, first, name = self._entry, self._first_entry, points.index.name
        [value], own = key.yields, self._first_key + element
        keyed = ir.Store(self._keys, (entry,), self._first_key + value)
        self._listing += ir.when(
            ir.in_range(entry, first, first + points.stop),
            ir.Let(points.index, entry - first),
            ir.Store(self._order, (entry,), points.index),
            *key.statements,
            *ir.when(ir.in_range(value, ir.ZERO, size), keyed),
        )
        self._first_entry += points.stop
        self._first_key += size

        start = ir.Load.of(self._starts, [own], f"{name}_start")
        stop = ir.Load.of(self._stops, [own], f"{name}_stop")
        ranks = ir.Range(ir.index(f"{name}_rank"), start.var, stop.var)
        point = ir.Load.of(self._order, [ranks.index], f"{name}_position")
        return [start, stop, ranks, point], point.var

    def launches(self) -> list[ir.Statement]:
        if not self._listing:
            return []
        tables = self._keys, self._order, self._starts, self._stops
        body = ir.Block.of(
            ir.Store(self._keys, (self._entry,), self._elements),
            ir.Store(self._order, (self._entry,), ir.ZERO),
            *self._listing,
        )
        return [
            ir.Let(self._elements, self._first_key),
            # With fewer entries than elements, the runs would not go by element.
            ir.Let(self._count, ir.maximum(self._first_entry, self._elements)),
            *map(ir.declare, tables),
            ir.Stage((self._entry,), (self._count,), body, ir.Schedule()),
            ir.Routine("sort_runs", tables, (self._elements,)),
        ]
