"""Gives each gradient whose accumulations collide a loop nest of its own.

Its collisions then slow no other gradient, and it costs nothing when it is not wanted.
Column sums, as in a norm's backward, stay: the scheduler runs them with the rows.

The scheduler turns such a nest into a gather, in which each element recomputes its
terms. In a convolution, that would repeat the forward pass for every tap, so such nests
reload the costly values that their terms share.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from itertools import islice

from opforge import ir
from opforge.analysis.accesses import Site, loaded_buffers, sites, stored_buffers
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.dependence import never_meet
from opforge.analysis.loop_nests import column_sums, perfect_nest, scattered_buffers
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.loops.fission import distribute
from opforge.opt.cse import simplify
from opforge.reduce.ignored_axis import ignored_axis
from opforge.transform.autodiff.normalize import NormalForm


def distribute_loops(code: NormalForm) -> ir.Block:
    ints, tapes = code.ints(), code.tapes()

    def split(stage: ir.Statement) -> list[ir.Statement]:
        if not isinstance(stage, ir.For) or not stage.is_grid:
            return [stage]
        loops, known = perfect_nest(stage), len(tapes.declared)
        is_reread = stored_buffers(stage) & loaded_buffers(stage)
        if is_reread or not all(map(tapes.trip_count, loops)):
            return [stage]
        columns, scattered = column_sums(loops[-1].body), scattered_buffers(stage)
        gradients: dict[ir.Buffer, list[Site]] = defaultdict(list)
        for site in sites(*code.host, stage):
            if site.access.buffer.root in code.outputs:
                gradients[site.access.buffer.root].append(site)
        colliding = (_colliding(ints, own) for own in gradients.values())
        parts = [part for part in colliding if part and part.isdisjoint(columns)]
        flow, indices = Dataflow(stage), [loop.index for loop in loops]
        # These compute each term once, so they have no use for spills.
        once = scattered | {
            root for root, own in gradients.items() if ignored_axis(flow, indices, own)
        }
        gathered = {s for part in parts for s in part if s.buffer.root not in once}
        spill = partial(tapes.make, nest=loops, is_data=True)
        nests = distribute(stage, parts, gathered, spill)
        return [*tapes.declared[known:], *nests]

    return simplify(ir.Block.of(*(n for s in code.work.statements for n in split(s))))


def _colliding(ints: SymbolicInts, own: list[Site]) -> set[ir.Store]:
    """One gradient's stores if they collide, but for a lone dense one, the deepest."""
    stores = {site.access for site in own if isinstance(site.access, ir.Store)}
    if not all(store.combine for store in stores) or never_meet(ints, own):
        return set()
    depth = max(len(site.loops) for site in own)
    deepest = (site for site in own if len(site.loops) == depth)
    apart = list(islice((s.access for s in deepest if never_meet(ints, [s])), 2))
    return stores - {*apart} if len(apart) == 1 else stores
