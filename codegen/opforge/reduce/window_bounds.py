"""Notes, for each item of an axis, the first and the last window that covers it.

An item then finds its windows without trying them all. Windows may overlap or come in
any order, so those between the two must still be tested. Only a GPU needs this.
"""

from __future__ import annotations

from dataclasses import dataclass

from opforge import ir
from opforge.ir import builtins
from opforge.lower import partition
from opforge.spec.dtypes import DType


@dataclass(frozen=True)
class WindowBounds:
    windows: ir.Expr
    firsts: ir.Buffer
    lasts: ir.Buffer
    """One past each item's last window."""

    @staticmethod
    def of(windows: ir.Expr, items: ir.Expr) -> WindowBounds:
        tables = (ir.scratch(name, DType.i64, [items]) for name in ("firsts", "lasts"))
        return WindowBounds(windows, *tables)

    def marking(self, window: ir.Expr, items: ir.Range) -> ir.For:
        """Leaves out the items that are out of range."""
        element = (items.index,)
        marks = (
            ir.Store(self.firsts, element, window, builtins.MIN, is_atomic=True),
            ir.Store(self.lasts, element, window + 1, builtins.MAX, is_atomic=True),
        )
        start = ir.maximum(items.start, ir.ZERO)
        stop = ir.minimum(items.stop, *self.firsts.shape)
        return ir.For(items.index, start, stop, ir.Block(marks), ir.Order.ANY)

    def launches(self, window: ir.Var, body: ir.Block) -> list[ir.Statement]:
        """Fills the tables. `body` has the `marking` of one window."""
        rows = frozenset(s.index for s in ir.walk(body) if isinstance(s, ir.For))
        length = ir.call(builtins.FLOOR_DIVIDE, *self.firsts.shape, self.windows)
        schedule = ir.Schedule(row_loops=rows, inner_length=length)
        return [
            *map(ir.declare, (self.firsts, self.lasts)),
            partition.fill_stage(self.firsts, self.windows),
            partition.fill_stage(self.lasts, ir.ZERO),
            ir.Stage.over(
                [ir.Range(window, ir.ZERO, self.windows)],
                ir.Block.of(*body.statements),
                schedule,
            ),
        ]

    def read(self, item: ir.Expr) -> tuple[ir.Load, ir.Load]:
        first, last = ir.index("first"), ir.index("last")
        return ir.Load(first, self.firsts, (item,)), ir.Load(last, self.lasts, (item,))
