"""Turns a loop over each segment's items into one over all, whose number is known.

    for b in grid(B):                   for j in grid(E):
        for j in range(lo, hi):             for b in range(firsts[j], lasts[j]):
            ...                                 if lo <= j < hi: ...

The bounds are `window_bounds`. Where segments do not overlap, the inner loop has one
iteration.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Site, Step, entered, sites, stores
from opforge.analysis.dataflow import Dataflow
from opforge.lower import bounds
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone, split_invariant
from opforge.reduce.window_bounds import WindowBounds

Statements = Sequence[ir.Statement]


def interchange_ragged(stage: ir.Stage) -> list[ir.Statement] | None:
    """For a stage that only accumulates. None if its loops are of another shape."""
    flow, everywhere = Dataflow(stage), list(sites(stage))
    store = next(site for site in everywhere if isinstance(site.access, ir.Store))
    depth = next(
        (n for n, step in enumerate(store.path) if n and ir.ranges(step.statement)), 0
    )
    steps, loop = store.path[1 : depth + 1], store.path[depth].statement
    if not isinstance(loop, ir.For) or loop.carried or not _is_all(stage, steps):
        return None
    tested = (condition for step in steps for condition in step.conditions)
    deciding = flow.sources(*tested) & set(stage.indices)
    walked = next((s for s in everywhere if _walks(flow, s, loop)), None)
    if len(deciding) != 1 or not walked or flow.is_fixed(loop.index):
        return None
    [segment] = deciding
    elements = flow.sources(*(s for each in stores(stage) for s in each.subscripts))
    return (
        None if segment in elements else _Interchange(stage, segment, steps).of(walked)
    )


def _is_all(stage: ir.Stage, steps: Sequence[Step]) -> bool:
    """Whether the stage does nothing but get to the loop, by steps cheap to repeat."""
    loop = steps[-1].statement
    on_the_way = {*ir.within(loop), *(s for step in steps for s in step.before)}
    return all(
        not isinstance(s, ir.Check | ir.Store | ir.For | ir.Loop)
        or (s in on_the_way and (isinstance(s, ir.Check) or s in ir.within(loop)))
        for s in ir.walk(stage.body)
    )


def _walks(flow: Dataflow, site: Site, loop: ir.For) -> bool:
    """Whether an access uses the index in every iteration, and so bounds it."""
    if loop not in site.around or loop.index not in site.access.subscripts:
        return False
    return all(
        isinstance(step.statement, ir.For) and flow.is_fixed(step.statement.index)
        for step in site.steps_from(loop)[1:-1]
    )


class _Interchange:
    def __init__(self, stage: ir.Stage, segment: ir.Var, steps: Sequence[Step]) -> None:
        loop = steps[-1].statement
        assert isinstance(loop, ir.For)
        self._stage, self._segment, self._steps, self._loop = (
            stage,
            segment,
            steps,
            loop,
        )
        self._count = stage.extents[stage.indices.index(segment)]

    def of(self, walked: Site) -> list[ir.Statement]:
        access, item = walked.access, self._loop.index
        items = access.buffer.shape[access.subscripts.index(item)]
        window_bounds = WindowBounds.of(self._count, items)
        launches = *self._noting(walked, window_bounds), self._by_item(
            items, window_bounds
        )
        has_points = ir.every(n > 0 for n in self._stage.extents)
        return ir.when(has_points, *launches)

    def _reaching(self, inner: Statements) -> list[ir.Statement]:
        """In place of the loop."""
        statements = [*self._steps[-1].before, *inner]
        for step in reversed(self._steps[:-1]):
            taken = ir.every(entered(step.statement, step.side))
            statements = [*step.before, *ir.when(taken, *statements)]
        return statements

    def _noting(self, walked: Site, window_bounds: WindowBounds) -> list[ir.Statement]:
        loop, item, segment = self._loop, self._loop.index, self._segment
        checks = tuple(c for c in bounds.checks(walked.access) if c.values[0] is item)
        ends = (
            check
            for end in (loop.start, loop.stop - 1)
            for check in ir.substitute(ir.Block(checks), {item: end}).statements
        )
        inner = (step.statement for step in walked.steps_from(loop))
        is_read = ir.every(r.start < r.stop for s in inner for r in ir.ranges(s))
        noting = window_bounds.marking(segment, ir.Range(item, loop.start, loop.stop))
        own = ir.Var(segment.name, segment.type)
        reaching = ir.Block(tuple(self._reaching([*ir.when(is_read, *ends), noting])))
        return window_bounds.launches(
            own, clone(eliminate_dead_code(reaching), {segment: own})
        )

    def _by_item(self, items: ir.Expr, window_bounds: WindowBounds) -> ir.Stage:
        stage, loop, item = self._stage, self._loop, self._loop.index
        read = window_bounds.read(item)
        first, last = (load.var for load in read)

        def by_segment(inner: Statements) -> list[ir.Statement]:
            inside = ir.when(ir.in_range(item, loop.start, loop.stop), *inner)
            body = ir.Block(tuple(self._reaching(inside)))
            return [ir.For(self._segment, first, last, body)]

        def remarked(statement: ir.Statement) -> list[ir.Statement]:
            if not isinstance(statement, ir.Store):
                return [statement]
            indices = statement.collides - {self._segment, item}
            indices |= set() if item in statement.subscripts else {item}
            return [replace(statement, collides=indices)]

        before = ir.within(*(s for step in self._steps for s in step.before))
        own = {self._segment, *(var for s in before for var in ir.defined(s))}
        sunk = _sink_segment_loop(ir.rewrite(loop.body, remarked), own, by_segment)
        body = *read, *ir.when(first < last, *sunk)
        place = stage.indices.index(self._segment)
        return ir.Stage(
            (*stage.indices[:place], item, *stage.indices[place + 1 :]),
            (*stage.extents[:place], items, *stage.extents[place + 1 :]),
            eliminate_dead_code(ir.Block(body)),
        )


def _sink_segment_loop(
    body: ir.Block,
    own: set[ir.Var],
    by_segment: Callable[[Statements], list[ir.Statement]],
) -> list[ir.Statement]:
    """Puts the loop over segments around as little as it can, so that keys are outside.

    `own` are the values that differ between segments.
    """
    ahead, rest = split_invariant(body, *own)
    own = own | {var for statement in rest for var in ir.defined(statement)}
    match rest:
        case [
            ir.If(_, inner, ir.Block(()), ()) | ir.For(body=inner, carried=()) as only
        ] if own.isdisjoint(ir.variables(*ir.expressions(only))):
            sunk = ir.Block(tuple(_sink_segment_loop(inner, own, by_segment)))
            return [*ahead, ir.map_blocks(only, lambda b: sunk if b is inner else b)]
    return [*ahead, *by_segment(rest)]
