"""Turns a scatter into a gather, in which each element sums its own terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

from opforge import ir
from opforge.analysis.accesses import Site, sites, stores
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir.builtins import Target
from opforge.loops.fuse import fuse_launches
from opforge.loops.reroll import reroll_stores
from opforge.lower import bounds
from opforge.opt.slicing import slice_steps
from opforge.reduce.paths import flatten
from opforge.reduce.preimage import Preimage, Solver
from opforge.reduce.rematerialize import Terms
from opforge.reduce.replacement import Replacement
from opforge.reduce.sorted_maps import SortedMaps


@dataclass(frozen=True)
class Gather(Replacement):
    searches: bool = False
    """Whether a CPU would be several times faster to add the terms in order.

    It is not for windows along several axes, whose rows are too short for its vectors.
    """
    is_portable: bool = True
    """Whether it suits the other target as well."""
    inverts: bool = False


def convert_to_gather(
    ints: SymbolicInts, stage: ir.Stage, accesses: list[Site], target: Target
) -> Gather | None:
    """Given every access to one tensor. The stage keeps only their bounds checks."""
    own = stores(*(site.access for site in accesses))
    first, is_alike = own[0], len({(s.buffer, s.combine) for s in own}) == 1
    if len(own) < len(accesses) or not is_alike or not first.combine:
        return None
    if not (inverse := _Inverse.of(ints, stage, accesses, target)):
        return None
    is_tabulated = any(found.is_tabulated for found in inverse.preimages.values())
    if is_tabulated and (rolled := reroll_stores(stage, accesses)):
        ints = replace(ints, definitions={**ints.definitions, **ir.definitions(rolled)})
        taps = [site for site in sites(rolled) if site.access.buffer is first.buffer]
        whole = _Inverse.of(ints, rolled, taps, target)
        inverse = whole if whole and whole.searches <= inverse.searches else inverse
    return inverse.gather({store: list(bounds.checks(store)) for store in own})


@dataclass(frozen=True)
class _Inverse:
    stage: ir.Stage
    element: tuple[ir.Var, ...]
    terms: Terms
    maps: SortedMaps
    preimages: dict[Site, Preimage]

    @staticmethod
    def of(
        ints: SymbolicInts, stage: ir.Stage, own: list[Site], target: Target
    ) -> _Inverse | None:
        at = own[0].access.subscripts
        names = (s.name if isinstance(s, ir.Var) else "element" for s in at)
        element, terms, maps = tuple(map(ir.index, names)), Terms(stage), SortedMaps()
        preimages = {}
        for site in own:
            steps, [store] = site.steps_from(stage), stores(site.access)
            solver = Solver(ints, terms.flow, steps, store, element, maps, target)
            if not (found := solver.preimage()):
                return None
            preimages[site] = found
        return _Inverse(stage, element, terms, maps, preimages)

    @property
    def searches(self) -> bool:
        return any(p.searches or p.windows == 1 for p in self.preimages.values())

    def gather(self, instead: Mapping[ir.Store, list[ir.Check]]) -> Gather | None:
        own, totals = stores(*(site.access for site in self.preimages)), []
        for store, (site, found) in zip(own, self.preimages.items(), strict=True):
            steps = site.steps_from(self.stage)
            path = flatten(slice_steps(steps, [store.value], keeps_checks=True))
            totals.append(self.terms.total(store, path, found))
        statements = [statement for total in totals for statement in total.statements]
        if (spills := self.terms.spills(*statements)) is None:
            return None

        first, preimages = own[0], self.preimages.values()
        assert first.combine
        value = reduce(partial(ir.call, first.combine), (t.yields[0] for t in totals))
        update = replace(first, subscripts=self.element, value=value)
        ahead = [statement for found in preimages for statement in found.ahead]
        if tables := {k: v for found in preimages for k, v in found.tables.items()}:
            ahead += [*fuse_launches(list(tables.values())), ir.Invert(tuple(tables))]
        # What a sort leaves lasts only until the next.
        sorting = self.maps.launches()
        body = ir.Block.of(*statements, update)
        after = [*sorting, ir.Stage(self.element, first.buffer.shape, body)]
        return Gather(
            instead,
            ahead,
            after,
            spills,
            searches=self.searches,
            is_portable=not sorting and not any(found.windows for found in preimages),
            inverts=bool(sorting or tables),
        )
