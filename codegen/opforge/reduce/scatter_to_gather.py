"""Turns a scatter into a gather, in which each element sums its own terms."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce

from opforge import ir
from opforge.analysis.accesses import Site, stores
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.loops.fuse import fuse_launches
from opforge.lower import bounds
from opforge.opt.slicing import slice_steps
from opforge.reduce.paths import flatten
from opforge.reduce.preimage import Solver
from opforge.reduce.rematerialize import Terms
from opforge.reduce.replacement import Replacement


@dataclass(frozen=True)
class Gather(Replacement):
    searches: bool = False
    """See `Preimage`."""


def convert_to_gather(
    ints: SymbolicInts, stage: ir.Stage, accesses: list[Site]
) -> Gather | None:
    """Given every access to one tensor. The stage keeps only their bounds checks."""
    own = stores(*(site.access for site in accesses))
    first, is_alike = own[0], len({(s.buffer, s.combine) for s in own}) == 1
    if len(own) < len(accesses) or not is_alike or not first.combine:
        return None
    names = (s.name if isinstance(s, ir.Var) else "element" for s in first.subscripts)
    element, terms = tuple(map(ir.index, names)), Terms(stage)
    totals, preimages = [], []
    for store, site in zip(own, accesses, strict=True):
        steps = site.steps_from(stage)
        if not (found := Solver(ints, terms.flow, steps, store, element).preimage()):
            return None
        path = flatten(slice_steps(steps, [store.value], keeps_checks=True))
        totals.append(terms.total(store, path, found))
        preimages.append(found)
    statements = [statement for total in totals for statement in total.statements]
    if (spills := terms.spills(*statements)) is None:
        return None

    value = reduce(partial(ir.call, first.combine), (t.yields[0] for t in totals))
    body = ir.Block.of(*statements, replace(first, subscripts=element, value=value))
    ahead = [statement for found in preimages for statement in found.ahead]
    if tables := {k: v for found in preimages for k, v in found.tables.items()}:
        ahead += [*fuse_launches(list(tables.values())), ir.Invert(tuple(tables))]
    checks = {store: list(bounds.checks(store)) for store in own}
    gathering = ir.Stage(element, first.buffer.shape, body)
    searches = any(found.searches for found in preimages)
    return Gather(checks, ahead, [gathering], spills, searches=searches)
