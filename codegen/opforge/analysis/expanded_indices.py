"""Finds the index tensors that pick whole rows, if the call has them expanded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import loads
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.vector_axes import stride


@dataclass(frozen=True)
class Readers:
    """The loads of arguments that move along an index, and decide some subscripts."""

    index: ir.Var
    variables: frozenset[ir.Var]
    is_expanded: ir.Expr
    """Whether all of them have stride 0 along it."""

    def reading_at(self, body: ir.Block, place: ir.Expr) -> ir.Block:
        """The body, in which they read there instead of at the index."""

        def change(load: ir.Load) -> list[ir.Statement]:
            at = tuple(place if s is self.index else s for s in load.subscripts)
            return [
                replace(load, subscripts=at) if load.var in self.variables else load
            ]

        return ir.rewrite_each(ir.Load, body, change)


def readers(
    stage: ir.Stage, index: ir.Var, served: Iterable[ir.Access]
) -> Readers | None:
    """Those that decide where the given accesses go, if there are any."""
    used = Dataflow(stage).sources(*(s for each in served for s in each.subscripts))
    found = [
        load
        for load in loads(stage)
        if load.var in used and load.buffer.is_read_only and index in load.subscripts
    ]
    if not found:
        return None
    is_expanded = ir.every(
        ir.equal(stride(load.buffer, axis), ir.ZERO)
        for load in found
        for axis, subscript in enumerate(load.subscripts)
        if subscript is index
    )
    return Readers(index, frozenset(load.var for load in found), is_expanded)
