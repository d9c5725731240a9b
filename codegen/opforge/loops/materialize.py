"""Materialization: stores a value for each iteration, for other code to load.

That pays where a value is costly, and is needed more often than it changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import Site, checked, sites
from opforge.analysis.cost import block_cost
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.loops.fuse import fuse_launches
from opforge.opt.slicing import slice_values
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


def materialize_subscripts(body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    """Evaluates a costly subscript of one index once for each value of that index."""
    ints = SymbolicInts.of(body, sizes, wraps=False)
    everywhere = list(sites(*body.statements))

    def change(stage: ir.Stage) -> list[ir.Statement]:
        flow = Dataflow(stage)
        fills: list[ir.Stage] = []
        loads: dict[ir.Var, ir.Load] = {}
        for site in (site for site in everywhere if stage in site.around):
            for axis, var in enumerate(site.access.subscripts):
                is_new = isinstance(var, ir.Var) and var not in loads
                if is_new and (found := _tabulate(ints, flow, stage, site, axis)):
                    assert isinstance(var, ir.Var)
                    fills.append(found[0])
                    loads[var] = found[1].load(replace(var))
        if not loads:
            return [stage]
        inner = ir.substitute(stage.body, {var: new.var for var, new in loads.items()})
        inner = ir.rewrite(
            inner, lambda s: [s, *filter(None, map(loads.get, ir.defined(s)))]
        )
        declared = (ir.declare(load.buffer) for load in loads.values())
        return [*declared, *fuse_launches(fills), replace(stage, body=inner)]

    return ir.map_stages(body, change)


def _tabulate(
    ints: SymbolicInts, flow: Dataflow, stage: ir.Stage, site: Site, axis: int
) -> tuple[ir.Stage, Table] | None:
    """The stage that fills a table of one subscript, if that is worthwhile."""
    subscript, steps = site.access.subscripts[axis], site.steps_from(stage)
    match list(flow.sources(subscript)):
        case [index] if flow.is_fixed(index) and len(flow.ranges) > 1:
            loop, entry = flow.ranges[index], ir.index(index.name)
        case _:
            return None
    block = slice_values(steps, [subscript], {index: loop.start + entry})
    if block_cost(block) < WORTH_STORING:
        return None

    size = site.access.buffer.shape[axis]
    facts = Facts(ints).given(
        *(
            condition
            for step in site.path[: -len(steps)]
            for condition in step.conditions
        ),
        *checked(*steps[0].before),
        loop.start < loop.stop,
        ir.in_range(index, loop.start, loop.stop),
    )
    limit = size - 1 if facts.proves(ir.in_range(subscript, ir.ZERO, size)) else None
    name = f"{site.access.buffer.name}_at_{index.name}"
    table = Table.over([loop], name, DType.i64, limit)
    body = ir.Block.of(
        *block.statements, ir.Store(table.buffer, (entry,), block.yields[0])
    )
    return ir.Stage((entry,), table.buffer.shape, body), table
