"""Decides what becomes of each accumulation whose points collide.

It becomes a gather if its subscripts can be inverted. Otherwise it is marked, and left
to `column_sums` or `strategy`. So it is on the CPU if an element would have to search
for its terms: adding them in order is several times faster there.

Stores that data directs are marked too. Those within segments need only a check.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from opforge import ir
from opforge.analysis.accesses import Site, sites, stores
from opforge.analysis.loop_nests import column_sums
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir.builtins import Target
from opforge.ir.remarks import names, remark
from opforge.loops.pin import has_pinned_loop
from opforge.lower.races import allowed_collisions
from opforge.reduce.ignored_axis import reduce_ignored_axis
from opforge.reduce.in_turn import scatter_winners
from opforge.reduce.replacement import replace_stores, surround
from opforge.reduce.sampled import gather_taps
from opforge.reduce.scatter_to_gather import Gather, convert_to_gather


def resolve_collisions(
    body: ir.Block, sizes: frozenset[ir.Var]
) -> dict[Target, ir.Block]:
    """Mostly the same block for both back ends."""
    if any(map(_only_passes_on, ir.find(ir.For, *body.statements))):
        body = ir.rewrite_each(ir.For, body, _without_carries)
    ints = SymbolicInts.of(body, sizes, wraps=True)
    everywhere = list(sites(*body.statements))
    found = {
        stage: _Collisions(ints, stage, [s for s in everywhere if stage in s.around])
        for stage in ir.find(ir.Stage, *body.statements)
    }
    on_gpu = ir.map_stages(body, lambda stage: found[stage].resolve(Target.CUDA))
    on_cpu = ir.map_stages(body, lambda stage: found[stage].resolve(Target.SIMD))
    differ = any(each.differs for each in found.values())
    return {Target.SIMD: on_cpu if differ else on_gpu, Target.CUDA: on_gpu}


def _only_passes_on(loop: ir.For) -> bool:
    """Whether it adds to a tensor, and hands on unchanged all that it carries.

    So does the gradient of `total += ...` over taps. A gather would spill that value.
    """
    is_unchanged = all(map(operator.is_, loop.carried, loop.body.yields))
    is_taps = isinstance(ir.trip_count(loop), ir.Const) and not loop.combine
    carries = bool(loop.carried) and is_unchanged and is_taps and not loop.is_scan
    return carries and any(store.combine for store in stores(loop))


def _without_carries(loop: ir.For) -> list[ir.Statement]:
    if not _only_passes_on(loop):
        return [loop]
    plain = replace(loop, body=ir.Block(loop.body.statements), carried=(), initial=())
    return [*map(ir.Let, loop.carried, loop.initial), plain]


class _Collisions:
    """Those of one stage, and the gathers that could replace them."""

    def __init__(self, ints: SymbolicInts, stage: ir.Stage, own: list[Site]) -> None:
        self._ints, self.stage = ints, stage
        self.found, self.segments = allowed_collisions(ints, stage, own)
        self.gathers: dict[Target, list[Gather]] = {Target.SIMD: [], Target.CUDA: []}
        colliding = [collision.store.access for collision in self.found]
        if not set(colliding) <= column_sums(stage.body).keys():
            for root in dict.fromkeys(store.buffer.root for store in colliding):
                accesses = [site for site in own if site.access.buffer.root is root]
                along = [
                    i for c in self.found if c.store in accesses for i in c.indices
                ]
                if summed := reduce_ignored_axis(stage, accesses, along):
                    for gathers in self.gathers.values():
                        gathers.append(summed)
                else:
                    self._convert(partial(convert_to_gather, ints, stage, accesses))
        self.differs = self.gathers[Target.SIMD] != self.gathers[Target.CUDA]

    def _convert(self, convert: Callable[[Target], Gather | None]) -> None:
        if gather := convert(Target.CUDA):
            self.gathers[Target.CUDA].append(gather)
        if has_pinned_loop(self.stage):  # Each point has one term, such as its winner.
            return
        if gather and not gather.searches and not gather.is_portable:
            gather = convert(Target.SIMD)
        if gather and not gather.searches:
            self.gathers[Target.SIMD].append(gather)

    def resolve(self, target: Target) -> list[ir.Statement]:
        taken = self.gathers[target]
        for gather in taken:
            name = names(store.buffer for store in gather.instead)
            choice = f"each element of {name} sums its own terms"
            if gather.inverts:
                choice = f"inverts the subscripts, so {choice}"
            remark(choice, target=target)

        rest = self._marked(taken)
        rest = replace_stores(rest, *taken) if taken else rest
        left: list[ir.Statement] = [rest]
        if self.found and target is Target.CUDA:
            left = gather_taps(self._ints, rest)
            self.differs |= left != [rest]
        launches = surround(left, *taken)
        has_windows = not all(gather.is_portable for gather in taken)
        if (
            has_windows
            and target is Target.CUDA
            and (scatter := scatter_winners(self._marked([])))
        ):
            launches = [scatter.or_else(*launches)]
        if offsets := names(each.offsets for each in self.segments):
            choice = f"checks that {offsets} never falls, so that segments are disjoint"
            remark(choice, target=target)
        return [*(each.check() for each in self.segments), *launches]

    def _marked(self, taken: list[Gather]) -> ir.Stage:
        """The stores that no gather replaces say along which indices they collide."""
        loose: dict[ir.Access, frozenset[ir.Var]] = defaultdict(frozenset)
        for collision in self.found:
            for site in collision.store, collision.other:
                loose[site.access] |= {*collision.indices}

        def mark(store: ir.Store) -> list[ir.Statement]:
            if store not in loose or any(store in gather.instead for gather in taken):
                return [store]
            return [replace(store, collides=loose[store])]

        if not self.found:
            return self.stage
        body = ir.rewrite_each(ir.Store, self.stage.body, mark)
        return replace(self.stage, body=body)
