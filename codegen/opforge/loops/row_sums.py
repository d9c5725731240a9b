"""Schedules a stage that only sums the rows of a table which a pass has made."""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Site, sites
from opforge.analysis.dataflow import Dataflow
from opforge.ir import trip_counts


def sum_tables_by_rows(stage: ir.Stage) -> list[ir.Statement]:
    """The choice of vector axes follows the op's tensors, and would miss these rows."""
    match [site for site in sites(stage) if isinstance(site.access, ir.Load)]:
        case [Site(ir.Load(_, table, (*_, last)), _) as site] if (
            table.role is ir.Role.SCRATCH and site.loops and not stage.schedule
        ):
            flow, row = Dataflow(stage), site.loops[-1]
        case _:
            return [stage]
    if not isinstance(row, ir.For) or not row.combine or not flow.is_fixed(row.index):
        return [stage]
    stores = ir.find(ir.Store, stage)
    if flow.sources(last) != {row.index} or any(store.collides for store in stores):
        return [stage]
    length = trip_counts.trip_count(row.start, row.stop)
    rows = ir.Schedule(row_loops=frozenset([row.index]), inner_length=length)
    # Only a stage with few points gains from cutting its rows into chunks.
    return [replace(stage, schedule=replace(rows, is_shareable=len(stage.indices) < 2))]
