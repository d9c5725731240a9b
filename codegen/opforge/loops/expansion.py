"""Expansion: gives what one point holds a place in a table, for another launch to take.

That lets a grid's body be cut in two, or the iterations of its loop go to other points.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import accesses, has_loop, loaded_buffers, stores
from opforge.analysis.dataflow import Dataflow
from opforge.loops.materialize import Table


def cut_body(
    parts: Sequence[Sequence[ir.Statement]],
    written: Collection[ir.Buffer],
    make_table: Callable[[ir.Var], Table],
) -> list[list[ir.Statement]]:
    """The consecutive parts of a body, each able to run in a launch of its own.

    A part computes again what it needs of the earlier ones, and repeats their checks.
    What comes from a loop or from a `written` buffer is handed on in a table.
    See Note [Passes may repeat a variable].
    """
    tables: dict[ir.Var, Table] = {}

    def recalled(at: int) -> list[ir.Statement]:
        needed = set(ir.free_variables(ir.Block.of(*parts[at])))
        found: list[ir.Statement] = []
        for each in reversed([s for part in parts[:at] for s in part]):
            wanted = [var for var in ir.defined(each) if var in needed]
            if not is_repeatable(each, written):
                tables.update({v: make_table(v) for v in wanted if v not in tables})
                found += [tables[var].load(var) for var in wanted]
            elif wanted or ir.contains(ir.Check, each):
                needed.update(ir.free_variables(each))
                found.append(each)
        return [*reversed(found)]

    def handed_on(each: ir.Statement) -> list[ir.Statement]:
        return [each, *(tables[v].store(v) for v in ir.defined(each) if v in tables)]

    ahead: list[list[ir.Statement]] = list(map(recalled, range(len(parts))))
    pairs = zip(ahead, parts, strict=True)
    return [[*own, *(n for s in part for n in handed_on(s))] for own, part in pairs]


def is_repeatable(statement: ir.Statement, written: Collection[ir.Buffer]) -> bool:
    """Whether running it again is quick, and gives the same values."""
    is_stale = any(root in written for root in loaded_buffers(statement))
    return not (is_stale or stores(statement) or has_loop(statement))


@dataclass(frozen=True)
class Slice:
    """The part of a buffer in which one point's loop keeps its state."""

    buffer: ir.Buffer
    subscripts: tuple[ir.Expr | None, ...]
    """None for an axis that it has all of."""

    @staticmethod
    def of(root: ir.Buffer, loop: ir.For, points: Sequence[ir.Var]) -> Slice | None:
        """None if points may share it, or if it moves with the loop's index."""
        every = [each for each in accesses(loop) if each.buffer.root is root]
        axes = [set(axis) for axis in zip(*(a.subscripts for a in every), strict=True)]
        flow, subscripts = Dataflow(loop), []
        for first, *others in axes:
            subscripts.append(first if first in points and not others else None)
            if loop.index in flow.sources(first, *others):
                return None
        is_own = set(points) <= set(subscripts) and all(a.buffer is root for a in every)
        return Slice(root, tuple(subscripts)) if is_own else None

    @property
    def shape(self) -> list[ir.Expr]:
        return self.within(self.buffer.shape)

    def within(self, element: Sequence[ir.Expr]) -> list[ir.Expr]:
        """An element's subscripts in the slice, given those in the buffer."""
        pairs = zip(element, self.subscripts, strict=True)
        return [at for at, fixed in pairs if fixed is None]

    def each(
        self, visit: Callable[[list[ir.Var], Table], Sequence[ir.Statement]]
    ) -> tuple[ir.Statement, ...]:
        """A grid over it. `visit` takes an element's place in it and in the buffer."""
        axes = ir.axes_over(self.shape)
        indices = [axis.index for axis in axes]
        own = iter(indices)
        element = tuple(fixed or next(own) for fixed in self.subscripts)
        return ir.nest(axes, *visit(indices, Table(self.buffer, element)))


def copy(source: Table, target: Table) -> list[ir.Statement]:
    load = ir.Load.of(source.buffer, source.subscripts)
    return [load, target.store(load.var)]


def at(table: Table, *leading: ir.Expr) -> Table:
    """The same table, with other values for its first subscripts."""
    return replace(table, subscripts=(*leading, *table.subscripts[len(leading) :]))
