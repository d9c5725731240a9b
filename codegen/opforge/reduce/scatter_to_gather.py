"""Turns a scatter into a gather, in which each element sums its own terms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from opforge import ir
from opforge.analysis.accesses import Dependence, Site, ranges
from opforge.analysis.symbolic_int import Algebra
from opforge.ir import index_math as at
from opforge.loops import materialize
from opforge.lower import bounds
from opforge.reduce.preimage import Solver
from opforge.reduce.rematerialize import Terms, replace_stores
from opforge.spec.dtypes import DType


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
    algebra: Algebra, stage: ir.Stage, accesses: list[Site]
) -> Gather | None:
    first = accesses[0].access
    if not isinstance(first, ir.Store) or not first.combine:
        return None
    buffer, dependence = first.buffer, Dependence(stage)
    names = (s.name if isinstance(s, ir.Var) else "cell" for s in first.subscripts)
    element = tuple(ir.Var(name, DType.i64) for name in names)
    terms = Terms(stage, dependence, first.combine, buffer.type)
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
        loops = [loop for step in steps for loop in ranges(step.statement)]
        preimage = Solver(algebra, dependence, steps, store, loops, element).preimage()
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
        *(at.declared(store.buffer) for store in spills),
        *(declared for table in found for declared in table.declared),
        *materialize.fuse_launches([table.evaluation for table in found]),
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
