"""Gives each local array a home: variables if it is small and static, or a temporary.

A local array is a `Declare` that is not at the top of the body. Array expansion gives
its temporary an axis for each grid around it. Those axes come last, so that
neighbouring points touch neighbouring elements:

    for n in grid(N):                 acc: f32[D, N]
        acc: f32[D]                   for n in grid(N):
        acc[d] = ...                      acc[d, n] = ...
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from opforge import ir
from opforge.analysis.substitution import from_outside
from opforge.ir import trip_counts
from opforge.ir.programs import Program, ShapedKernel
from opforge.loops.materialize import Table
from opforge.lower.scalar_replacement import replace_by_scalars
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Diagnostic


def place_local_arrays(kernel: ShapedKernel) -> ShapedKernel:
    @cache
    def placed(program: Program) -> Program:
        if not any(map(_has_local_array, program.body.statements)):
            return program
        expansion = _Expansion(kernel.op, program)
        body = expansion.run(replace_by_scalars(program.body, kernel.op.grad_order > 0))
        return replace(program, body=body, buffers=tuple(expansion.buffers))

    variants = (replace(v, program=placed(v.program)) for v in kernel.variants)
    return replace(kernel, variants=tuple(variants))


def _has_local_array(statement: ir.Statement) -> bool:
    inner = (each for block in ir.blocks(statement) for each in block.statements)
    return ir.contains(ir.Declare, *inner)


class _Expansion:
    def __init__(self, op: Op, program: Program) -> None:
        self.buffers, self._sizes = list(program.buffers), program.sizes
        self._parameters = op.schema.arguments + op.schema.results
        self._homes: dict[ir.Buffer, Table] = {}
        """Each array's temporary, and the point's own subscripts in it."""
        self._top = ir.Builder()
        self._inner: dict[ir.Var, ir.Statement] = {}
        """What the current statement of the top level defines."""

    def run(self, body: ir.Block) -> ir.Block:
        for statement in body.statements:
            if _has_local_array(statement):
                self._inner = ir.definitions(statement)
                [statement] = self._statement(statement, ())
            self._top.emit(statement)
        return ir.Block(tuple(self._top.statements))

    def _statement(
        self, old: ir.Statement, grids: tuple[ir.Range, ...]
    ) -> Iterator[ir.Statement]:
        if isinstance(old, ir.Declare):
            self._homes[old.buffer] = self._declare(old, grids)
            return
        if isinstance(old, ir.Access) and (home := self._homes.get(old.buffer)):
            subscripts = old.subscripts + home.subscripts
            old = replace(old, buffer=home.buffer, subscripts=subscripts)
        if isinstance(old, ir.For) and old.order is ir.Order.ANY:
            start, stop = (from_outside(n, self._inner) for n in (old.start, old.stop))
            if start and stop and old.is_grid:
                grids = *grids, ir.Range(old.index, start, stop)
            elif _has_local_array(old):  # Its iterations take turns with one copy.
                old = replace(ir.as_recurrence(old), order=ir.Order.SEQUENTIAL)

        def inside(block: ir.Block) -> ir.Block:
            changed = (
                new for s in block.statements for new in self._statement(s, grids)
            )
            return ir.Block.of(*changed, yields=block.yields)

        new = ir.map_blocks(old, inside)
        if isinstance(old, ir.Loop) and isinstance(new, ir.Loop):
            new = replace(new, over=old.over)
        yield new

    def _declare(self, declared: ir.Declare, grids: tuple[ir.Range, ...]) -> Table:
        array, shape = declared.buffer, []
        for size in declared.sizes:
            if not (known := from_outside(size, self._inner)):
                assert declared.span
                raise Diagnostic(
                    declared.span,
                    f"the size of '{array.name}' must be known before its loop starts; "
                    "give it the largest size that it needs",
                )
            shape.append(self._length(known, getattr(size, "name", "size")))
        for grid in grids:
            count = trip_counts.trip_count(grid.start, grid.stop)
            shape.append(self._length(count, f"{grid.index.name}_count"))

        # Derivatives and test oracles tell tensors apart by name.
        name, taken = array.name, {buffer.name for buffer in self.buffers}
        while name in {each.name for each in self._parameters} | taken:
            name += "_"
        slot = max(len(self._parameters) - 1, *(b.slot for b in self.buffers)) + 1
        unset = (None,) * len(shape)
        home = replace(array, name=name, shape=(*shape,), groups=unset, slot=slot)
        self.buffers.append(home)
        self._top.emit(ir.Declare(home, home.shape, unset, span=declared.span))
        return Table(home, tuple(grid.index - grid.start for grid in grids))

    def _length(self, count: ir.Expr, name: str) -> ir.Expr:
        if count in self._sizes:
            return count
        return self._top.bind(ir.maximum(count, 0), name)
