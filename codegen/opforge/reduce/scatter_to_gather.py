"""Turns a scatter into a gather, in which each element sums its own terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

from opforge import ir
from opforge.analysis.accesses import Site, has_loop, sites, stores
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir.builtins import Target
from opforge.loops.fuse import fuse_launches
from opforge.loops.reroll import reroll_stores
from opforge.lower import bounds
from opforge.opt.cse import simplify
from opforge.opt.slicing import slice_steps
from opforge.reduce.paths import flatten
from opforge.reduce.preimage import Preimage, Solver
from opforge.reduce.rematerialize import Terms
from opforge.reduce.replacement import Replacement
from opforge.reduce.sorted_maps import SortedMaps

# More totals than this would not stay in registers.
_MAX_SIDE_BY_SIDE = 16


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
        whole = ir.Stage(self.element, first.buffer.shape, body)
        after = [*sorting, *_side_by_side(whole, own, totals)]
        return Gather(
            instead,
            ahead,
            after,
            spills,
            searches=self.searches,
            is_portable=not sorting and not any(found.windows for found in preimages),
            inverts=bool(sorting or tables),
        )


def _side_by_side(
    whole: ir.Stage, own: list[ir.Store], totals: list[ir.Block]
) -> list[ir.Statement]:
    """Gives one point all the elements whose subscripts differ only in constants.

    Those of an unrolled stencil's weights are such. Their sums can then share a nest.
    """
    axes = ir.ranges(whole)
    fixed = [
        at
        for at in range(len(axes))
        if all(isinstance(store.subscripts[at], ir.Const) for store in own)
    ]
    places = {tuple(ir.structural_key(s.subscripts[at]) for at in fixed) for s in own}
    is_summed = all(has_loop(*total.statements) for total in totals)
    if not (is_summed and 1 < len(places) == len(own) <= _MAX_SIDE_BY_SIDE):
        return [whole]
    sums: list[ir.Statement] = []
    updates: list[ir.Statement] = []
    for store, total in zip(own, totals, strict=True):
        given = {axes[at].index: store.subscripts[at] for at in fixed}
        total = simplify(ir.substitute(total, given))
        element = tuple(given.get(index, index) for index in whole.indices)
        tests = (ir.in_range(element[at], ir.ZERO, axes[at].stop) for at in fixed)
        update = replace(store, subscripts=element, value=total.yields[0])
        sums += total.statements
        updates += ir.when(ir.every(tests), update)
    kept = [axis for at, axis in enumerate(axes) if at not in fixed]
    has_elements = ir.has_iterations(axes[at] for at in fixed)
    return ir.when(has_elements, ir.Stage.over(kept, ir.Block.of(*sums, *updates)))
