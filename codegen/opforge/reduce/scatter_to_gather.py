"""Turns a scatter into a gather, in which each element sums its own terms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from opforge import ir
from opforge.analysis.accesses import Site
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.loops.fuse import fuse_launches
from opforge.lower import bounds
from opforge.reduce.preimage import Solver
from opforge.reduce.rematerialize import Terms, replace_stores


@dataclass(frozen=True)
class Gather:
    ahead: tuple[ir.Statement, ...]
    """What the host does before the original stage."""
    stage: ir.Stage
    buffer: ir.Buffer
    spills: tuple[ir.Store, ...]
    searches: bool
    """See `Preimage`."""


def convert_to_gather(
    ints: SymbolicInts, stage: ir.Stage, accesses: list[Site]
) -> Gather | None:
    first = accesses[0].access
    if not isinstance(first, ir.Store) or not first.combine:
        return None
    buffer, flow = first.buffer, Dataflow(stage)
    names = (s.name if isinstance(s, ir.Var) else "cell" for s in first.subscripts)
    element = tuple(ir.index(name) for name in names)
    terms = Terms(stage, flow, first.combine, buffer.type)
    blocks, preimages = [], []
    for site in accesses:
        store, steps = site.access, site.steps_from(stage)
        if not isinstance(store, ir.Store) or (store.buffer, store.combine) != (
            buffer,
            first.combine,
        ):
            return None
        if any(isinstance(step.statement, ir.Loop) for step in steps):
            return None
        loops = [loop for step in steps for loop in ir.ranges(step.statement)]
        preimage = Solver(ints, flow, steps, store, loops, element).preimage()
        if not preimage:
            return None
        blocks.append(terms.total(site, preimage, store.value))
        preimages.append(preimage)

    statements = [statement for block in blocks for statement in block.statements]
    if (spills := terms.spills(*statements)) is None:
        return None
    total = reduce(terms.combined, (block.yields[0] for block in blocks))
    statements.append(replace(first, subscripts=element, value=total))
    found = [table for preimage in preimages for table in preimage.tables]
    ahead: list[ir.Statement] = [
        *(statement for preimage in preimages for statement in preimage.ahead),
        *(ir.declare(store.buffer) for store in spills),
        *(declared for table in found for declared in table.declared),
        *fuse_launches([table.evaluation for table in found]),
    ]
    if found:
        ahead.append(ir.Invert(tuple(table.inverse for table in found)))
    summing = ir.Stage(element, buffer.shape, ir.Block(tuple(statements)))
    searches = any(preimage.searches for preimage in preimages)
    return Gather(tuple(ahead), summing, buffer, spills, searches)


def remove_gathered(stage: ir.Stage, gathered: Sequence[Gather]) -> ir.Stage:
    """The stage with only the checks of those accumulations, and with the spills."""

    def instead(store: ir.Store) -> Iterable[ir.Statement]:
        is_gathered = any(store.buffer is each.buffer for each in gathered)
        return bounds.checks(store) if is_gathered else [store]

    spills = [store for each in gathered for store in each.spills]
    return replace_stores(stage, instead, spills) if gathered else stage
