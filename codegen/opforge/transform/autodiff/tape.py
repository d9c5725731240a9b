"""Tapes: buffers that save a value in each iteration, for a later loop to read."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from opforge import ir
from opforge.analysis.loop_nests import Nest, is_sequential
from opforge.ir import builder as build
from opforge.ir import builtins, trip_counts
from opforge.ir.index_math import ONE, ZERO, subtract

_MONOTONIC = (builtins.ADD, builtins.SUBTRACT, builtins.MIN, builtins.MAX)


@dataclass(frozen=True)
class Tape:
    buffer: ir.Buffer
    cell: tuple[ir.Expr, ...]

    def store(self, value: ir.Expr) -> ir.Store:
        return ir.Store(self.buffer, self.cell, value)

    def load(self, var: ir.Var) -> ir.Load:
        return ir.Load(var, self.buffer, self.cell)


class Tapes:
    """Makes the tensors. `declared` must run ahead of the code that uses them."""

    def __init__(
        self, work: ir.Block, groups: Sequence[ir.Group], sizes: Collection[ir.Var]
    ) -> None:
        self._definitions = {v: s for s in ir.walk(work) for v in ir.introduced(s)}
        self._sizes = sizes
        self._groups = {group.count: group for group in groups}
        self.declared: list[ir.Declare] = []

    def passes(self, loop: ir.For | ir.Loop) -> ir.Expr | None:
        """How often a loop runs, if the host knows."""
        if isinstance(loop, ir.Loop):
            return None
        count = self._on_host(trip_counts.trip_count(loop.start, loop.stop))
        if count is None or count in self._sizes:
            return count
        return build.call(builtins.MAX, count, ZERO)

    def is_over_axis(self, loop: ir.For) -> bool:
        return self.passes(loop) in self._sizes

    def make(self, var: ir.Var, nest: Nest, *, is_data: bool = False) -> Tape | None:
        """None if nothing bounds the passes.

        A schedule lays its lanes along a tensor that `is_data`, as along an argument.
        The others have their ordered loops first, so that neighbouring points touch
        neighbouring cells.
        """
        sizes, cell, role = [], [], ir.Role.TEMPORARY if is_data else ir.Role.SCRATCH
        for loop in nest if is_data else sorted(nest, key=is_sequential, reverse=True):
            if isinstance(loop, ir.Loop):
                return None
            if count := self.passes(loop):
                cell.append(subtract(loop.index, loop.start))
            elif count := self._axis_walked(loop, nest):
                cell.append(loop.index)
                role = ir.Role.TEMPORARY  # Its subscripts are checked.
            elif not is_data and (ends := self._triangle(loop)):
                count = build.call(builtins.MAX, subtract(ends[1], ends[0]), ZERO)
                cell.append(subtract(loop.index, ends[0]))
                role = ir.Role.TEMPORARY
            else:
                return None
            sizes.append(count)
        groups = tuple(
            self._groups.get(size) if is_data and isinstance(size, ir.Var) else None
            for size in sizes
        )
        name = f"{var.name}_{'kept' if is_data else 'tape'}"
        buffer = ir.Buffer(name, role, var.type, var.type, tuple(sizes), groups)
        self.declared.append(ir.Declare(buffer, buffer.shape))
        return Tape(buffer, tuple(cell))

    def _axis_walked(self, loop: ir.For, nest: Nest) -> ir.Expr | None:
        """The length of an axis that bounds an index, in a tensor no smaller."""
        indices = {each.index for each in nest if isinstance(each, ir.For)}
        for access in ir.within(
            *(s for s in nest[-1].body.statements if not ir.blocks(s))
        ):
            if isinstance(access, ir.Access) and indices <= set(access.subscripts):
                size = access.buffer.shape[access.subscripts.index(loop.index)]
                return self._on_host(size)
        return None

    def _triangle(self, loop: ir.For) -> tuple[ir.Expr, ir.Expr] | None:
        """The widest range of a loop, if other indices move only one of its ends.

        For a window, whose ends both move, that would be far more than a pass needs.
        """
        start, stop = self._bound(loop.start, False), self._bound(loop.stop, True)
        is_anchored = self._on_host(loop.start) or self._on_host(loop.stop)
        return (start, stop) if start and stop and is_anchored else None

    def _bound(self, expr: ir.Expr, is_upper: bool) -> ir.Expr | None:
        """What the host can say of an integer that the indices of loops decide."""
        if known := self._on_host(expr):
            return known
        match self._definitions.get(expr) if isinstance(expr, ir.Var) else expr:
            case ir.Let(_, value):
                return self._bound(value, is_upper)
            case ir.For(index, start, stop) if index is expr:
                end = self._bound(stop if is_upper else start, is_upper)
                return end and (subtract(end, ONE) if is_upper else end)
            case ir.Select(_, a, b):
                either = builtins.MAX if is_upper else builtins.MIN
                return self._bound(ir.Call(either, (a, b)), is_upper)
            case ir.Call(trip_counts.TRIP_COUNT, bounds):
                return self._bound(trip_counts.unguarded(*bounds), is_upper)
            case ir.Call(builtin, (a, b)) if builtin in _MONOTONIC:
                first = self._bound(a, is_upper)
                second = self._bound(b, is_upper != (builtin is builtins.SUBTRACT))
                if first and second:
                    return build.call(builtin, first, second)
                if builtin is (builtins.MIN if is_upper else builtins.MAX):
                    return first or second
        return None

    def _on_host(self, expr: ir.Expr) -> ir.Expr | None:
        values: dict[ir.Var, ir.Expr] = {}
        for var in ir.variables(expr):
            match self._definitions.get(var):
                case None:
                    pass
                case ir.Let(_, value) if found := self._on_host(value):
                    values[var] = found
                case _:
                    return None
        return ir.substitute(ir.Block((), (expr,)), values).yields[0]
