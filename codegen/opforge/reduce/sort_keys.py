"""Works out what a store's element depends on, so that only that need be sorted.

The loops around the store are of three kinds. A *row* loop is itself a subscript, which
the others ignore. Those others make up the *key*. The loops that decide it, or whether
it is computed at all, are the key's. Any other loop is summed inside a term.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opforge import ir
from opforge.analysis.accesses import Site, Step, entered, loads, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.prover import Facts
from opforge.reduce.expanded_versions import Expansion

Passage = ir.Statement | Step | ir.Range
"""On the way to a store: a statement, one side of a branch, or a loop."""


@dataclass(frozen=True)
class Axis:
    """One subscript, as the sum of its part of the key and a row loop's index."""

    key: ir.Expr
    size: ir.Expr
    """Above every value of `key`."""
    row: ir.Range | None = None


@dataclass(frozen=True)
class SortKey:
    site: Site
    axes: tuple[Axis, ...]
    loops: tuple[ir.Range, ...]
    """The key's. The host knows their bounds."""
    prefix: tuple[Passage, ...]
    """The start of the way. It gives the key, and tests no other loop's index."""

    @property
    def rows(self) -> list[ir.Range]:
        return [axis.row for axis in self.axes if axis.row]


def find_sort_key(
    facts: Facts, stage: ir.Stage, site: Site, expansions: Sequence[Expansion]
) -> SortKey | None:
    """None if the keys cannot be listed ahead. `facts` are the host's."""
    steps, flow = site.steps_from(stage), Dataflow(stage)
    if any(isinstance(step.statement, ir.Loop) for step in steps):
        return None
    way = list(_way(steps))
    loops = {passage.index: passage for passage in way if isinstance(passage, ir.Range)}
    unknown = _unknown(stage, steps)
    axes = list(_axes(facts, flow, site.access, loops, expansions))
    while True:
        used, end = _needs(flow, way, [axis.key for axis in axes])
        lost = [n for n, axis in enumerate(axes) if axis.row and axis.row.index in used]
        if not lost:
            break
        for n in lost:
            axes[n] = Axis(site.access.subscripts[n], site.access.buffer.shape[n])

    own = tuple(loop for loop in loops.values() if loop.index in used)
    if used & unknown or not all(flow.is_fixed(loop.index) for loop in own):
        return None
    unknown |= loops.keys() - used
    while end < len(way) and unknown.isdisjoint(flow.sources(*tests(way[end]))):
        end += 1
    return SortKey(site, tuple(axes), own, tuple(way[:end]))


def tests(passage: Passage) -> list[ir.Expr]:
    """What must hold to get past it."""
    match passage:
        case ir.Check(condition):
            return [condition]
        case Step(_, branch, side):
            return entered(branch, side)
        case ir.Range(_, start, stop):
            return [start < stop]
    return []


def _way(steps: Sequence[Step]) -> Iterator[Passage]:
    for depth, step in enumerate(steps):
        yield from step.before if depth else ()
        yield from (
            [step] if isinstance(step.statement, ir.If) else ir.ranges(step.statement)
        )


def _unknown(stage: ir.Stage, steps: Sequence[Step]) -> set[ir.Var]:
    """The values that exist only while the stage itself runs."""
    written = {store.buffer.root for store in stores(stage)}
    around = (step.statement for step in steps)
    return {
        *(var for s in around if isinstance(s, ir.For) for var in s.carried),
        *(
            var
            for statement in ir.walk(stage.body)
            if any(load.buffer.root in written for load in loads(statement))
            for var in ir.defined(statement)
        ),
    }


def _axes(
    facts: Facts,
    flow: Dataflow,
    store: ir.Access,
    loops: dict[ir.Var, ir.Range],
    expansions: Sequence[Expansion],
) -> Iterator[Axis]:
    """With a row loop wherever one may be. Its index must need no check."""
    split = {each.index: each for each in expansions}
    for subscript, size, group in zip(
        store.subscripts, store.buffer.shape, store.buffer.groups, strict=True
    ):
        axis = Axis(subscript, size)
        if isinstance(subscript, ir.Var) and subscript in split.keys() | loops.keys():
            whole = facts.ints.definitions[subscript]
            [loop] = (r for r in ir.ranges(whole) if r.index is subscript)
            inside = facts.given(ir.in_range(subscript, loop.start, loop.stop))
            is_safe = group or inside.proves(ir.in_range(subscript, ir.ZERO, size))
            if not is_safe or store.subscripts.count(subscript) > 1:
                pass
            elif found := split.get(subscript):
                axis = Axis(found.keys, loops[found.keys].stop, loops[found.row])
            elif flow.is_fixed(subscript) and ir.is_number(loop.start, 0):
                axis = Axis(ir.ZERO, ir.ONE, loop)
        yield axis


def _needs(
    flow: Dataflow, way: list[Passage], keys: list[ir.Expr]
) -> tuple[frozenset[ir.Var], int]:
    """What the keys are computed from, and how much of the way that takes.

    A load may be in range only thanks to the tests ahead of it, so those count too.
    """
    wanted, end = set(ir.variables(*keys)), 0
    for position, passage in enumerate(way, start=1):
        if isinstance(passage, ir.Range):
            end = position if passage.index in wanted else end
        elif not isinstance(passage, Step):
            end = end if wanted.isdisjoint(ir.defined(passage)) else position
    conditions = (test for passage in way[:end] for test in tests(passage))
    return flow.sources(*keys, *conditions), end
