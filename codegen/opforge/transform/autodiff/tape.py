"""Tapes: buffers that save a value in each iteration, for a later loop to read."""

from __future__ import annotations

from opforge import ir
from opforge.analysis.loop_nests import Nest, is_sequential
from opforge.ir import builtins, trip_counts
from opforge.ir.programs import Program
from opforge.loops.materialize import Table
from opforge.opt.anf import plain_name

_MONOTONIC = (builtins.ADD, builtins.SUBTRACT, builtins.MIN, builtins.MAX)


class Tapes:
    """Allocates tapes. `declared` must run before the code that uses them."""

    def __init__(self, work: ir.Block, source: Program) -> None:
        self._definitions, self._sizes = ir.definitions(*work.statements), source.sizes
        self._groups: dict[ir.Expr, ir.Group] = {
            g.count: g for buffer in source.buffers for g in buffer.groups if g
        }
        self.declared: list[ir.Declare] = []

    def trip_count(self, loop: ir.For | ir.Loop) -> ir.Expr | None:
        """The number of iterations, if the host can compute it."""
        if isinstance(loop, ir.Loop):
            return None
        count = self._on_host(trip_counts.trip_count(loop.start, loop.stop))
        return count if count is None or count in self._sizes else ir.maximum(count, 0)

    def is_over_axis(self, loop: ir.For) -> bool:
        return self.trip_count(loop) in self._sizes

    def make(self, var: ir.Var, nest: Nest, *, is_data: bool = False) -> Table | None:
        """A tape for `var` in a nest, or None if the host cannot bound the iterations.

        With `is_data`, the axes follow the nest, and the scheduler vectorizes along
        them as it does along an argument's. Otherwise the sequential loops come first,
        so that neighbouring threads touch neighbouring elements.
        """
        role = ir.Role.TEMPORARY if is_data else ir.Role.SCRATCH
        sizes, subscripts = [], []
        for loop in nest if is_data else sorted(nest, key=is_sequential, reverse=True):
            if isinstance(loop, ir.Loop):
                return None
            if count := self.trip_count(loop):
                subscripts.append(loop.index - loop.start)
            elif count := self._indexed_axis_size(loop, nest):
                subscripts.append(loop.index)
                role = ir.Role.TEMPORARY  # Its subscripts are checked.
            elif not is_data and (ends := self._triangular_range(loop)):
                count = ir.maximum(ends[1] - ends[0], 0)
                subscripts.append(loop.index - ends[0])
                role = ir.Role.TEMPORARY
            else:
                return None
            sizes.append(count)
        groups = tuple(self._groups.get(size) if is_data else None for size in sizes)
        name = f"{plain_name(var)}_{'kept' if is_data else 'tape'}"
        buffer = ir.Buffer(name, role, var.type, var.type, tuple(sizes), groups)
        self.declared.append(ir.declare(buffer))
        return Table(buffer, tuple(subscripts))

    def _indexed_axis_size(self, loop: ir.For, nest: Nest) -> ir.Expr | None:
        """The size of an axis that the index subscripts, in a buffer no smaller."""
        indices = {each.index for each in nest if isinstance(each, ir.For)}
        for access in nest[-1].body.statements:
            if isinstance(access, ir.Access) and indices <= set(access.subscripts):
                size = access.buffer.shape[access.subscripts.index(loop.index)]
                return self._on_host(size)
        return None

    def _triangular_range(self, loop: ir.For) -> tuple[ir.Expr, ir.Expr] | None:
        """The widest range of a loop, if other indices move only one of its bounds.

        For a sliding window, whose bounds both move, that would waste most of the tape.
        """
        start, stop = self._bound(loop.start, False), self._bound(loop.stop, True)
        is_anchored = self._on_host(loop.start) or self._on_host(loop.stop)
        return (start, stop) if start and stop and is_anchored else None

    def _bound(self, expr: ir.Expr, is_upper: bool) -> ir.Expr | None:
        """An upper or a lower bound, for the host, on an expression of loop indices."""
        if known := self._on_host(expr):
            return known
        match self._definitions.get(expr) if isinstance(expr, ir.Var) else expr:
            case ir.Let(_, value):
                return self._bound(value, is_upper)
            case ir.For(index, start, stop) if index is expr:
                end = self._bound(stop if is_upper else start, is_upper)
                return end and (end - 1 if is_upper else end)
            case ir.Select(_, a, b):
                either = builtins.MAX if is_upper else builtins.MIN
                return self._bound(ir.Call(either, (a, b)), is_upper)
            case ir.Call(trip_counts.TRIP_COUNT, bounds):
                return self._bound(trip_counts.unguarded(*bounds), is_upper)
            case ir.Call(builtin, (a, b)) if builtin in _MONOTONIC:
                first = self._bound(a, is_upper)
                second = self._bound(b, is_upper != (builtin is builtins.SUBTRACT))
                if first and second:
                    return ir.call(builtin, first, second)
                if builtin is (builtins.MIN if is_upper else builtins.MAX):
                    return first or second
        return None

    def _on_host(self, expr: ir.Expr) -> ir.Expr | None:
        """The expression in terms of host values only, if it can be."""
        values: dict[ir.Var, ir.Expr] = {}
        for var in ir.variables(expr):
            match self._definitions.get(var):
                case None:
                    pass
                case ir.Let(_, value) if found := self._on_host(value):
                    values[var] = found
                case _:
                    return None
        return ir.with_values(expr, values)
