"""Recognizes the accesses that stay between `offsets[s]` and `offsets[s + 1]`.

Segments cannot overlap unless the offsets fall somewhere. So once that is checked, two
such accesses that reach one element belong to the same `s`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product

from opforge import ir
from opforge.analysis.accesses import Site, stored_buffers
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.dependence import shared_indices
from opforge.analysis.polynomials import Polynomial
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import SymbolicInts


@dataclass(frozen=True)
class Segments:
    offsets: ir.Buffer
    loops: tuple[ir.Range, ...]
    """Those that subscript the offsets. The last one counts the segments."""
    shift: int
    """What is added to its index, to find where a segment starts."""

    @property
    def index(self) -> ir.Var:
        return self.loops[-1].index

    def check(self) -> ir.Stage:
        """It covers every segment, even one that the kernel skips."""
        own = [replace(loop, index=replace(loop.index)) for loop in self.loops]
        axes = [ir.Range(r.index, ir.ZERO, ir.trip_count(r)) for r in own]
        *rows, at = (r.start + r.index for r in own)
        first, last = (*rows, at + self.shift), (*rows, at + (self.shift + 1))
        start = ir.Load.of(self.offsets, first, "start")
        stop = ir.Load.of(self.offsets, last, "stop")
        exist = ir.every(
            ir.in_range(subscript, ir.ZERO, size)
            for load in (start, stop)
            for subscript, size in zip(load.subscripts, self.offsets.shape, strict=True)
        )
        message = f"{self.offsets.name} must not fall, but {{}} follows {{}}"
        rises = ir.Check(stop.var >= start.var, message, (stop.var, start.var))
        return ir.Stage.over(axes, ir.Block.of(*ir.when(exist, start, stop, rises)))


def common_segments(
    ints: SymbolicInts, stage: ir.Statement, a: Site, b: Site, loose: Collection[ir.Var]
) -> Segments | None:
    """Those that part two accesses, which may otherwise meet along `loose`."""
    if a.access.buffer is not b.access.buffer or not any(_offsets(ints, a)):
        return None
    shared = shared_indices(ints, a, b, [stage]) or frozenset()
    for pair in zip(a.access.subscripts, b.access.subscripts, strict=True):
        first, second = (
            [
                (found, scale)
                for item, scale in _quotients(ints, stage, site, subscript)
                for found in holding(ints, stage, site, item)
            ]
            for site, subscript in zip((a, b), pair, strict=True)
        )
        for found, _ in (each for each in first if each in second):
            is_one_row = shared.issuperset(row.index for row in found.loops[:-1])
            if is_one_row and found.index in loose:
                return found
    return None


def _quotients(
    ints: SymbolicInts, stage: ir.Statement, site: Site, subscript: ir.Expr
) -> Iterator[tuple[ir.Expr, Polynomial]]:
    """Each value that is a subscript over some size, as `t` is of `t * D + d`."""
    yield subscript, Polynomial.number(1)
    flow, facts = Dataflow(stage), Facts(ints).given(*site.conditions)
    there = ints.elsewhere(flow.definitions)
    for index in (r.index for r in site.ranges if not flow.is_fixed(r.index)):
        here, elsewhere = (
            each.value(subscript).split(max(each.value(index).atoms))
            for each in (ints, there)
        )
        if not here or not elsewhere or here[0] != elsewhere[0]:
            continue
        items = (v for v in flow.dependents(index) if v.type is index.type)
        for item, scale in product(items, (here[0], -here[0])):
            rest = ints.value(subscript) - ints.value(item) * scale
            if facts.is_natural(rest) and facts.is_natural(scale - 1 - rest):
                yield item, scale


def holding(
    ints: SymbolicInts, stage: ir.Statement, site: Site, value: ir.Expr
) -> Iterator[Segments]:
    """The segments of which, at some access, the current one holds a value."""
    for start, stop in _offsets(ints, site):
        flow, facts = Dataflow(stage), Facts(ints).given(*site.conditions)
        low, at, high = map(ints.value, (start.var, value, stop.var))
        is_inside = facts.is_natural(at - low) and facts.is_natural(high - 1 - at)
        if not is_inside or start.buffer.root in stored_buffers(stage):
            continue
        *rows, first = start.subscripts
        fixed = {i: loop for i, loop in flow.ranges.items() if flow.is_fixed(i)}
        outer = [fixed[row] for row in rows if isinstance(row, ir.Var) and row in fixed]
        for index, loop in fixed.items() if len(outer) == len(rows) else ():
            if (shift := (ints.value(first) - ints.value(index)).constant) is not None:
                yield Segments(start.buffer, (*outer, loop), shift)


def _offsets(ints: SymbolicInts, site: Site) -> Iterator[tuple[ir.Load, ir.Load]]:
    """The loads of neighbouring integers that come ahead of an access."""
    before = (each for step in site.path for each in step.before)
    loads = [s for s in before if isinstance(s, ir.Load) and s.var.type.is_int]
    at = {
        (load.buffer, *map(ints.value, load.subscripts)): load
        for load in loads
        if load.subscripts
    }
    for start in at.values():
        *rows, first = map(ints.value, start.subscripts)
        if stop := at.get((start.buffer, *rows, first + 1)):
            yield start, stop
