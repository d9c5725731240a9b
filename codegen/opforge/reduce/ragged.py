"""Turns a loop over each segment's items into one over all, whose number is known.

    for b in grid(B):                   for j in grid(E):
        for j in range(lo, hi):             for b in range(starts[j], stops[j]):
            ...                                 if lo <= j < hi: ...

The bounds are `window_bounds`. Where segments do not overlap, the inner loop has one
iteration.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import Site, sites, stores
from opforge.analysis.dataflow import Dataflow
from opforge.ir.builtins import Target
from opforge.lower import bounds
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone, split_invariant
from opforge.reduce.paths import Layer, condition, flatten, follow
from opforge.reduce.window_bounds import WindowBounds


def interchange_ragged(stage: ir.Stage) -> list[ir.Statement]:
    """For a stage that only accumulates. It stays if its loops are of another shape."""
    flow, everywhere = Dataflow(stage), list(sites(stage))
    store = next(site for site in everywhere if isinstance(site.access, ir.Store))
    loop = next((s for s in store.around if isinstance(s, ir.For)), None)
    if not loop or loop.carried or flow.is_fixed(loop.index):
        return [stage]
    path = flatten(store.path)
    path = path[len(stage.indices) : path.index(loop.range)]
    deciding = flow.sources(loop.start, loop.stop, *map(condition, path))
    elements = flow.sources(*(s for each in stores(stage) for s in each.subscripts))
    walked = next((site for site in everywhere if _walks(flow, site, loop)), None)
    match [axis for axis in ir.ranges(stage) if axis.index in deciding]:
        case [segments] if walked and segments.index not in elements:
            if _only_leads_to(stage, path, loop):
                return _Interchange(stage, segments, path, loop).launches(walked)
    return [stage]


def _only_leads_to(stage: ir.Stage, path: list[Layer], loop: ir.For) -> bool:
    """Whether the stage does nothing but get to the loop, by steps cheap to repeat."""
    allowed = {*ir.within(loop), *(s for s in path if isinstance(s, ir.Check))}
    others = (s for s in ir.walk(stage.body) if s not in allowed)
    return not any(isinstance(s, ir.Effect | ir.For | ir.Loop) for s in others)


def _walks(flow: Dataflow, site: Site, loop: ir.For) -> bool:
    """Whether an access uses the index in every iteration, and so bounds it."""
    if loop not in site.around or loop.index not in site.access.subscripts:
        return False
    inner = site.around[site.around.index(loop) + 1 :]
    return all(isinstance(s, ir.For) and flow.is_fixed(s.index) for s in inner)


@dataclass(frozen=True)
class _Interchange:
    stage: ir.Stage
    segments: ir.Range
    path: list[Layer]
    """From inside the stage to the loop."""
    loop: ir.For

    def launches(self, walked: Site) -> list[ir.Statement]:
        loop, access, axes = self.loop, walked.access, ir.ranges(self.stage)
        count = access.buffer.shape[access.subscripts.index(loop.index)]
        segment = replace(self.segments.index)
        windows = WindowBounds(
            replace(self.segments, index=segment), count, Target.CUDA
        )
        marking = follow(self.path, *self._check_ends(walked), windows.mark(loop.range))
        marks = eliminate_dead_code(ir.Block.of(*marking))
        ahead = windows.launches(clone(marks, {self.segments.index: segment}))

        start, stop = windows.load(loop.index)
        covering = ir.Range(self.segments.index, start.var, stop.var)
        varying = {covering.index, *ir.definitions(*follow(self.path))}
        body = ir.rewrite_each(ir.Store, loop.body, self._collide_along_items)
        inner = ir.when(start.var < stop.var, *self._sink(covering, body, varying))
        items = ir.Range(loop.index, ir.ZERO, count)
        grid = [items if axis == self.segments else axis for axis in axes]
        body = eliminate_dead_code(ir.Block.of(start, stop, *inner))
        return ir.when(ir.has_iterations(axes), *ahead, ir.Stage.over(grid, body))

    def _check_ends(self, walked: Site) -> list[ir.Statement]:
        """No point will visit an item that is out of range, so this reports those."""
        loop, item = self.loop, self.loop.index
        own = (c for c in bounds.checks(walked.access) if c.values[0] is item)
        checks, ends = ir.Block.of(*own), (loop.start, loop.stop - 1)
        at_ends = (s for end in ends for s in clone(checks, {item: end}).statements)
        loops = walked.ranges[walked.ranges.index(loop.range) :]
        return ir.when(ir.has_iterations(loops), *at_ends)

    def _collide_along_items(self, store: ir.Store) -> list[ir.Statement]:
        item = self.loop.index
        indices = store.collides - {self.segments.index, item}
        indices |= {item}.difference(store.subscripts)
        return [replace(store, collides=indices)]

    def _sink(
        self, covering: ir.Range, body: ir.Block, varying: set[ir.Var]
    ) -> list[ir.Statement]:
        """Puts the loop over segments around as little as it can, so keys are outside.

        `varying` are the values that differ between segments.
        """
        ahead, rest = split_invariant(body, *varying)
        varying = varying | {var for s in rest for var in ir.defined(s)}
        match rest:
            case [
                ir.If(_, inner, ir.Block(()), ()) | ir.For(body=inner, carried=()) as s
            ] if varying.isdisjoint(ir.variables(*ir.expressions(s))):
                sunk = ir.Block.of(*self._sink(covering, inner, varying))
                return [*ahead, ir.map_blocks(s, lambda b: sunk if b is inner else b)]
        is_covered = ir.in_range(self.loop.index, self.loop.start, self.loop.stop)
        return [*ahead, covering.loop(*follow(self.path, *ir.when(is_covered, *rest)))]
