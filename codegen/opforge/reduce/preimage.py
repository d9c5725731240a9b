"""Finds the points of a loop nest whose subscripts reach a given element of a tensor.

An affine subscript is solved for one of its indices, and if that one's loop is a window
that slides, `window_bounds` says which windows to try. Any other function of indices is
evaluated at all of them, and the table is inverted, so that the inverse is exact
whatever the function rounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from opforge import ir
from opforge.analysis.accesses import Step
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.opt.slicing import slice_values
from opforge.reduce.window_bounds import WindowBounds
from opforge.spec.dtypes import DType


@dataclass(frozen=True)
class Guard:
    condition: ir.Expr


Layer = ir.Statement | Guard | ir.Range
"""One step into a gather: a statement to run, a test to pass, or a loop to sum over."""


@dataclass(frozen=True)
class Table:
    """The stage that evaluates a function, and the tensors that hold its inverse."""

    declared: tuple[ir.Declare, ...]
    evaluation: ir.Stage
    inverse: ir.Inverse


@dataclass
class Preimage:
    layers: list[Layer] = field(default_factory=list)
    """They define the indices in `solved`."""
    solved: set[ir.Var] = field(default_factory=set)
    unchecked: set[ir.Var] = field(default_factory=set)
    """Solved indices that may lie outside their loops."""
    tables: list[Table] = field(default_factory=list)
    ahead: list[ir.Statement] = field(default_factory=list)
    """What else the host must launch first."""
    searches: bool = False
    """Whether finding a point takes more than one lookup and some additions."""
    settled: set[ir.Statement | Step] = field(default_factory=set)
    """The checks and branches on the way that these points are known to pass."""


@dataclass(frozen=True)
class Solver:
    ints: SymbolicInts
    flow: Dataflow
    steps: Sequence[Step]
    """From the stage to the store."""
    store: ir.Store
    loops: Sequence[ir.Range]
    element: Sequence[ir.Var]

    def preimage(self) -> Preimage | None:
        subscripts, found = self.store.subscripts, Preimage()
        if self.flow.is_data(*subscripts):
            return None
        # With such bounds, an element would try every iteration of the outer loops.
        moving = self.flow.sources(*subscripts)
        ragged = (r for r in self.loops if r.index in moving)
        if any(self.flow.is_data(r.start, r.stop) for r in ragged):
            return None
        for axes in self._coupled():
            used = self.flow.sources(*(subscripts[axis] for axis in axes))
            loops = [loop for loop in self.loops if loop.index in used]
            if not loops:
                fixed = self._evaluated(found, subscripts[axes[0]], {})
                found.layers.append(Guard(ir.equal(self.element[axes[0]], fixed)))
            elif len(axes) > 1 or not self._solve(found, axes[0], loops):
                if not all(self.flow.is_fixed(loop.index) for loop in loops):
                    return None
                self._tabulate(found, axes, loops)
            found.solved.update(used)
        return found

    def _coupled(self) -> list[list[int]]:
        """The axes, gathered so that no two sets share an index."""
        sets: list[tuple[list[int], frozenset[ir.Var]]] = []
        for axis, subscript in enumerate(self.store.subscripts):
            axes, used = [axis], self.flow.sources(subscript)
            for other in [other for other in sets if other[1] & used]:
                sets.remove(other)
                axes, used = other[0] + axes, other[1] | used
            sets.append((axes, used))
        return [axes for axes, _ in sets]

    def _evaluated(
        self, found: Preimage, value: ir.Expr, indices: dict[ir.Var, ir.Expr]
    ) -> ir.Expr:
        block = slice_values(self.steps, [value], indices)
        found.layers += block.statements
        return block.yields[0]

    def _slope(self, subscript: ir.Expr, index: ir.Var) -> int | None:
        here, there = self.ints, self.ints.elsewhere([index])
        step = here.value(index) - there.value(index)
        change = here.value(subscript) - there.value(subscript)
        parts = change.split(max(here.value(index).atoms))
        return parts[0].constant if parts and change == parts[0] * step else None

    def _solve(self, found: Preimage, axis: int, loops: list[ir.Range]) -> bool:
        """Solves for the outermost index, or for one whose bounds the host lacks."""
        subscript, is_fixed = self.store.subscripts[axis], self.flow.is_fixed
        pivot = next((loop for loop in loops if not is_fixed(loop.index)), loops[0])
        others = [loop for loop in loops if loop is not pivot]
        slope = self._slope(subscript, pivot.index)
        if not slope or not all(is_fixed(loop.index) for loop in others):
            return False
        if others and abs(slope) != 1:
            return False
        if self._slides(found, axis, pivot) or any(
            self._spans(axis, loop) and not self._can_shorten(axis, pivot, loop)
            for loop in others[-1:]
        ):
            if not self._bracket(found, axis, pivot, slope):
                return False
        elif others:
            found.layers += others[:-1]
            found.layers.append(self._shortened(found, axis, pivot, others[-1], slope))
        rest = self._evaluated(found, subscript, {pivot.index: ir.ZERO})
        gap = _signed_gap(self.element[axis], rest, slope)
        if abs(slope) != 1:
            size = ir.integer(abs(slope))
            found.layers.append(
                Guard(ir.equal(ir.call(builtins.MODULO, gap, size), ir.ZERO))
            )
            gap = ir.call(builtins.FLOOR_DIVIDE, gap, size)
        found.layers.append(ir.Let(pivot.index, gap))
        found.unchecked.add(pivot.index)
        return True

    def _slides(self, found: Preimage, axis: int, loop: ir.Range) -> bool:
        """Whether both ends of what a loop reaches move with an index that is open."""
        sources, subscripts = self.flow.sources, list(self.store.subscripts)
        own = subscripts.pop(axis)
        settled = found.solved | sources(*subscripts) | {loop.index}
        return not self.flow.is_fixed(loop.index) and all(
            sources(own, end) - settled for end in (loop.start, loop.stop)
        )

    def _spans(self, axis: int, loop: ir.Range) -> bool:
        """Whether a loop's length and that of the axis come from one number."""
        size = self.store.buffer.shape[axis]
        return not self._givens(size).isdisjoint(self._givens(loop.start, loop.stop))

    def _givens(self, *values: ir.Expr) -> set[ir.Var]:
        found: set[ir.Var] = set()
        for var in ir.variables(*values):
            let = self.ints.definitions.get(var)
            found |= (isinstance(let, ir.Let) and self._givens(let.value)) or {var}
        return found

    def _can_shorten(self, axis: int, pivot: ir.Range, loop: ir.Range) -> bool:
        """A short loop is better left whole: all lanes then have one trip count."""
        may_be_long = loop.index in ir.introduced(self.steps[0].statement) or (
            self._spans(axis, loop) and not self._spans(axis, pivot)
        )
        slope = self._slope(self.store.subscripts[axis], loop.index)
        return may_be_long and slope in (1, -1) and self.flow.is_fixed(pivot.index)

    def _bracket(self, found: Preimage, axis: int, loop: ir.Range, slope: int) -> bool:
        subscript = self.store.subscripts[axis]
        moving = self.flow.sources(subscript, loop.start, loop.stop)
        index, *more = moving - {loop.index}
        if more or not self.flow.is_fixed(index):
            return False
        windows, window = self.flow.ranges[index], ir.index(index.name)
        indices = {index: windows.start + window, loop.index: ir.ZERO}
        ends = [loop.start, loop.stop - 1]
        block = slice_values(self.steps, [subscript, *ends], indices)
        rest, *ends = block.yields
        low, high = (
            rest + end * slope for end in (ends if slope > 0 else reversed(ends))
        )
        items = ir.Range(ir.index(loop.index.name), low, high + 1)
        window_bounds = WindowBounds.of(
            ir.trip_count(windows), self.store.buffer.shape[axis]
        )
        noting = ir.Block((*block.statements, window_bounds.marking(window, items)))
        found.ahead += window_bounds.launches(window, noting)

        read = window_bounds.read(self.element[axis])
        found.layers += read
        first, last = (windows.start + load.var for load in read)
        found.layers.append(_clipped(found, windows, first, last))
        found.solved.add(index)
        found.searches = True
        return True

    def _shortened(
        self, found: Preimage, axis: int, pivot: ir.Range, loop: ir.Range, slope: int
    ) -> ir.Range:
        """Keeps only the iterations that the pivot can match."""
        subscript = self.store.subscripts[axis]
        own = self._slope(subscript, loop.index)
        if not own or not self._can_shorten(axis, pivot, loop):
            return loop
        first, last = pivot.start, pivot.stop - 1
        ends = (last, first) if own == slope else (first, last)
        rests = (
            self._evaluated(found, subscript, {pivot.index: end, loop.index: ir.ZERO})
            for end in ends
        )
        low, high = (_signed_gap(self.element[axis], rest, own) for rest in rests)
        return _clipped(found, loop, low, high + 1)

    def _tabulate(
        self, found: Preimage, axes: list[int], loops: list[ir.Range]
    ) -> None:
        shape = [self.store.buffer.shape[axis] for axis in axes]
        elements, name = ir.product(shape), loops[0].index.name
        count = ir.product(map(ir.trip_count, loops))
        declared = (
            ir.scratch(f"{name}_targets", DType.i64, [count]),
            ir.scratch(f"{name}_starts", DType.i64, [elements + 2], count),
            ir.scratch(f"{name}_order", DType.i64, [count], count - 1),
        )
        keys, starts, order = declared

        point = ir.index(name)
        subscripts = [self.store.subscripts[axis] for axis in axes]
        block = slice_values(self.steps, subscripts, ir.delinearize(point, loops))
        key = ir.linearize(block.yields, shape)
        if len(axes) > 1:
            inside = ir.every(
                map(ir.in_range, block.yields, [ir.ZERO] * len(axes), shape)
            )
            key = ir.select(inside, key, elements)
        evaluation = ir.Block((*block.statements, ir.Store(keys, (point,), key)))
        stage = ir.Stage((point,), (count,), evaluation)
        found.tables.append(
            Table(
                tuple(map(ir.declare, declared)), stage, ir.Inverse(keys, starts, order)
            )
        )

        own = ir.linearize([self.element[axis] for axis in axes], shape)
        first, last, is_shuffled, rank, listed, source = (
            ir.index(f"{name}_{part}")
            for part in ("first", "last", "is_shuffled", "rank", "listed", "source")
        )
        lookup = ir.Block((ir.Load(listed, order, (rank,)),), (listed,))
        found.layers[:0] = [
            ir.Load(first, starts, (own,)),
            ir.Load(last, starts, (own + 1,)),
            ir.Load(is_shuffled, starts, (elements + 1,)),
        ]
        found.layers += [
            ir.Range(rank, first, last),
            ir.If(
                ir.equal(is_shuffled, ir.ZERO), ir.Block((), (rank,)), lookup, (source,)
            ),
            *(ir.Let(*pair) for pair in ir.delinearize(source, loops).items()),
        ]
        found.unchecked.update(loop.index for loop in loops)
        found.searches |= len(loops) > 1


def _clipped(found: Preimage, loop: ir.Range, first: ir.Expr, end: ir.Expr) -> ir.Range:
    start, stop = ir.index("start"), ir.index("stop")
    found.layers.append(ir.Let(start, ir.maximum(loop.start, first)))
    found.layers.append(ir.Let(stop, ir.minimum(loop.stop, end)))
    return ir.Range(loop.index, start, stop)


def _signed_gap(element: ir.Expr, rest: ir.Expr, slope: int) -> ir.Expr:
    return element - rest if slope > 0 else rest - element
