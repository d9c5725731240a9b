"""Materialization: stores a value for each iteration, for other code to load.

That pays where a value is costly, and is needed more often than it changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opforge import ir
from opforge.analysis.accesses import loads
from opforge.analysis.dataflow import Dataflow
from opforge.spec.dtypes import DType

WORTH_STORING = 25
"""About a division. Anything cheaper is quicker to compute than to load."""


@dataclass(frozen=True)
class Table:
    """A buffer, and the subscripts of the current iteration's element."""

    buffer: ir.Buffer
    subscripts: tuple[ir.Expr, ...]

    @staticmethod
    def over(
        loops: Sequence[ir.Range], name: str, dtype: DType, limit: ir.Expr | None = None
    ) -> Table:
        """The host must know the bounds of the loops."""
        buffer = ir.scratch(name, dtype, map(ir.trip_count, loops), limit)
        return Table(buffer, tuple(loop.index - loop.start for loop in loops))

    def store(self, value: ir.Expr) -> ir.Store:
        return ir.Store(self.buffer, self.subscripts, value)

    def load(self, var: ir.Var) -> ir.Load:
        return ir.Load(var, self.buffer, self.subscripts)


def follows_one_index(flow: Dataflow, statement: ir.Statement) -> bool:
    """Whether it needs no tensor's elements, and one loop's index at most."""
    used = flow.sources(*ir.free_variables(statement))
    indices = used & flow.ranges.keys()
    others = (flow.definitions[var] for var in used - indices)
    return len(indices) < 2 and not loads(statement, *others)
