"""Finds the points of a loop nest whose subscripts reach a given element of a tensor.

An affine subscript is solved for one of its indices, and if that one's loop is a window
that slides, `window_bounds` says which windows to try. Any other function of indices is
evaluated at all of them, and the table is inverted, so that the inverse is exact
whatever the function rounds. One that may turn back goes through `sorted_maps`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from opforge import ir
from opforge.analysis.accesses import Step
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.ir.builtins import Target
from opforge.opt.slicing import slice_values
from opforge.reduce.paths import Guard, Layer
from opforge.reduce.sorted_maps import SortedMaps
from opforge.reduce.window_bounds import WindowBounds
from opforge.spec.dtypes import DType


@dataclass
class Preimage:
    layers: list[Layer] = field(default_factory=list)
    """They define the indices in `solved`."""
    solved: set[ir.Var] = field(default_factory=set)
    unchecked: set[ir.Var] = field(default_factory=set)
    """Solved indices that may lie outside their loops."""
    known: dict[ir.Var, ir.Expr] = field(default_factory=dict)
    """Subscripts that need not be computed again, since they equal the element's."""
    ahead: list[ir.Statement] = field(default_factory=list)
    """What the host must do first."""
    tables: dict[ir.Inverse, ir.Stage] = field(default_factory=dict)
    """The functions that it must then invert, and the stage that evaluates each."""
    searches: bool = False
    """Whether two long indices must be found from one subscript."""
    windows: int = 0
    """The axes along which an element tries the windows that may cover it."""
    is_tabulated: bool = False


@dataclass(frozen=True)
class Solver:
    ints: SymbolicInts
    flow: Dataflow
    steps: Sequence[Step]
    """From the stage to the store."""
    store: ir.Store
    element: Sequence[ir.Var]
    maps: SortedMaps
    target: Target
    found: Preimage = field(default_factory=Preimage)

    def preimage(self) -> Preimage | None:
        flow, subscripts = self.flow, self.store.subscripts
        around = [step.statement for step in self.steps]
        if flow.is_data(*subscripts) or any(isinstance(s, ir.Loop) for s in around):
            return None
        # A CPU's lanes read tables one by one, so the last axis's loop goes outside.
        for axes, indices in self._coupled()[
            :: -1 if self.target is Target.SIMD else 1
        ]:
            loops = [r for s in around for r in ir.ranges(s) if r.index in indices]
            if any(flow.is_data(loop.start, loop.stop) for loop in loops):
                return None  # An element would try every iteration of the outer loops.
            if not loops:
                is_met = ir.equal(self.element[axes[0]], self._evaluate(axes[0], {}))
                self.found.layers.append(Guard(is_met))
            elif len(axes) > 1 or not self._solve(axes[0], loops):
                if not all(map(flow.is_fixed, indices)):
                    return None
                self._tabulate(axes, loops)
            self.found.solved |= indices
        return self.found

    def _coupled(self) -> list[tuple[list[int], frozenset[ir.Var]]]:
        """The axes and their indices, grouped so that no two groups share an index."""
        groups: list[tuple[list[int], frozenset[ir.Var]]] = []
        for axis, subscript in enumerate(self.store.subscripts):
            axes, used = [axis], self.flow.sources(subscript)
            for other in [other for other in groups if other[1] & used]:
                groups.remove(other)
                axes, used = other[0] + axes, other[1] | used
            groups.append((axes, used))
        return groups

    def _evaluate(self, axis: int, indices: dict[ir.Var, ir.Expr]) -> ir.Expr:
        block = slice_values(self.steps, [self.store.subscripts[axis]], indices)
        self.found.layers += block.statements
        return block.yields[0]

    def _gap(self, axis: int, slope: int, indices: dict[ir.Var, ir.Expr]) -> ir.Expr:
        """How far the element lies from the subscript, in the direction of a slope."""
        element, reached = self.element[axis], self._evaluate(axis, indices)
        return element - reached if slope > 0 else reached - element

    def _slope(self, axis: int, index: ir.Var) -> int | None:
        here, there = self.ints, self.ints.elsewhere([index])
        subscript = self.store.subscripts[axis]
        step = here.value(index) - there.value(index)
        change = here.value(subscript) - there.value(subscript)
        parts = change.split(max(here.value(index).atoms))
        return parts[0].constant if parts and change == parts[0] * step else None

    def _solve(self, axis: int, loops: list[ir.Range]) -> bool:
        """Solves for the outermost index, or for one whose bounds the host lacks."""
        layers, is_fixed = self.found.layers, self.flow.is_fixed
        pivot = next((loop for loop in loops if not is_fixed(loop.index)), loops[0])
        others = [loop for loop in loops if loop is not pivot]
        slope = self._slope(axis, pivot.index)
        if not slope or not all(abs(slope) == 1 and is_fixed(r.index) for r in others):
            return False
        clips = others and self._should_clip(axis, pivot, others[-1])
        is_long = others and not clips and self._spans(axis, others[-1])
        if is_long or self._slides(axis, pivot):
            if not self._bound_windows(axis, pivot, slope):
                return False
        elif clips:
            layers += others[:-1]
            loop, first, last = others[-1], pivot.start, pivot.stop - 1
            own = 1 if self._slope(axis, loop.index) == 1 else -1
            ends = (last, first) if own == slope else (first, last)
            points = ({pivot.index: end, loop.index: ir.ZERO} for end in ends)
            low, high = (self._gap(axis, own, point) for point in points)
            self._enter(loop, low, high + 1)
        else:
            layers += others
        gap = self._gap(axis, slope, {pivot.index: ir.ZERO})
        if abs(slope) != 1:
            layers.append(Guard(ir.equal(gap % abs(slope), 0)))
        layers.append(ir.Let(pivot.index, gap // abs(slope)))
        self.found.unchecked.add(pivot.index)
        return True

    def _slides(self, axis: int, loop: ir.Range) -> bool:
        """Whether both ends of what a loop reaches move with an index that is open."""
        sources, subscripts = self.flow.sources, list(self.store.subscripts)
        own = subscripts.pop(axis)
        settled = self.found.solved | sources(*subscripts) | {loop.index}
        moves = all(sources(own, end) - settled for end in (loop.start, loop.stop))
        return moves and not self.flow.is_fixed(loop.index)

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

    def _should_clip(self, axis: int, pivot: ir.Range, loop: ir.Range) -> bool:
        """Whether to keep only the iterations of a loop that the pivot can match.

        A short loop is better left whole: all lanes then have one trip count.
        """
        is_axis = loop.index in ir.introduced(self.steps[0].statement)
        is_longer = self._spans(axis, loop) and not self._spans(axis, pivot)
        may_clip = (is_axis or is_longer) and self.flow.is_fixed(pivot.index)
        return may_clip and self._slope(axis, loop.index) in (1, -1)

    def _enter(self, loop: ir.Range, low: ir.Expr, high: ir.Expr) -> None:
        """Enters the part of a loop from `low` up to `high`."""
        start, stop = (ir.index(f"{loop.index.name}_{e}") for e in ("start", "stop"))
        self.found.layers += [
            ir.Let(start, ir.maximum(loop.start, low)),
            ir.Let(stop, ir.minimum(loop.stop, high)),
            ir.Range(loop.index, start, stop),
        ]

    def _bound_windows(self, axis: int, loop: ir.Range, slope: int) -> bool:
        subscript, found = self.store.subscripts[axis], self.found
        ends = loop.start, loop.stop - 1
        index, *more = self.flow.sources(subscript, *ends) - {loop.index}
        if more or not self.flow.is_fixed(index):
            return False
        outer = self.flow.ranges[index]
        windows = ir.Range(replace(index), ir.ZERO, ir.trip_count(outer))
        indices = {index: outer.start + windows.index, loop.index: ir.ZERO}
        block = slice_values(self.steps, [subscript, *ends], indices)
        origin, *reach = block.yields
        low, high = (origin + n * slope for n in (reach if slope > 0 else reach[::-1]))
        bounds = WindowBounds(windows, self.store.buffer.shape[axis], self.target)
        marking = bounds.mark(ir.Range(replace(loop.index), low, high + 1))
        marks = ir.Block.of(*block.statements, marking)
        found.ahead += bounds.launches(marks)

        start, stop = bounds.load(self.element[axis])
        found.layers += start, stop
        self._enter(outer, outer.start + start.var, outer.start + stop.var)
        found.solved.add(index)
        found.windows += 1
        found.searches |= self.flow.is_fixed(loop.index)
        return True

    def _tabulate(self, axes: list[int], loops: list[ir.Range]) -> None:
        found, name = self.found, loops[0].index.name
        shape = [self.store.buffer.shape[axis] for axis in axes]
        elements, count = ir.product(shape), ir.product(map(ir.trip_count, loops))
        point, subscripts = ir.index(name), [self.store.subscripts[n] for n in axes]
        block = slice_values(self.steps, subscripts, ir.delinearize(point, loops))
        key = ir.linearize(block.yields, shape)
        if len(axes) > 1:
            inside = map(ir.in_range, block.yields, [ir.ZERO] * len(axes), shape)
            key = ir.select(ir.every(inside), key, elements)
        points, keyed = ir.Range(point, ir.ZERO, count), replace(block, yields=(key,))
        own = ir.linearize([self.element[axis] for axis in axes], shape)
        found.is_tabulated = True
        found.searches |= sum(not isinstance(r.stop, ir.Const) for r in loops) > 1
        if len(loops) == 1 and not _turns_back(points, keyed):
            self._invert(points, keyed, elements, own, loops)
            return
        layers, position = self.maps.add(points, keyed, elements, own)
        indices = ir.delinearize(position, loops)
        layers += map(ir.Let, indices, indices.values())
        # This always holds, and spares the accesses at these indices their checks.
        long = (r for r in loops if r is loops[0] or not isinstance(r.stop, ir.Const))
        within = (ir.in_range(r.index, r.start, r.stop) for r in long)
        layers.append(Guard(ir.every(within)))
        found.layers += layers
        for axis, subscript in zip(axes, subscripts, strict=True):
            is_computed = (
                subscript in self.flow.definitions.keys() - self.flow.ranges.keys()
            )
            if (
                isinstance(subscript, ir.Var)
                and is_computed
                and subscript.type is DType.i64
            ):
                found.known[subscript] = self.element[axis]

    def _invert(
        self,
        points: ir.Range,
        key: ir.Block,
        elements: ir.Expr,
        own: ir.Expr,
        loops: list[ir.Range],
    ) -> None:
        found, name, count = self.found, points.index.name, points.stop
        keys = ir.scratch(f"{name}_targets", DType.i64, [count])
        starts = ir.scratch(f"{name}_starts", DType.i64, [elements + 2], count)
        order = ir.scratch(f"{name}_order", DType.i64, [count], count - 1)
        found.ahead += map(ir.declare, (keys, starts, order))
        body = ir.Block.of(
            *key.statements, ir.Store(keys, (points.index,), key.yields[0])
        )
        found.tables[ir.Inverse(keys, starts, order)] = ir.Stage.over([points], body)

        start = ir.Load.of(starts, [own], f"{name}_start")
        stop = ir.Load.of(starts, [own + 1], f"{name}_stop")
        is_shuffled = ir.Load.of(starts, [elements + 1], f"{name}_is_shuffled")
        rank, position = ir.index(f"{name}_rank"), ir.index(f"{name}_position")
        listed = ir.Load.of(order, [rank])
        sides = ir.Block((), (rank,)), ir.Block((listed,), (listed.var,))
        indices = ir.delinearize(position, loops)
        found.layers[:0] = start, stop, is_shuffled
        found.layers += [
            ir.Range(rank, start.var, stop.var),
            ir.If(ir.equal(is_shuffled.var, 0), *sides, (position,)),
            *map(ir.Let, indices, indices.values()),
        ]
        found.unchecked.update(indices)


def _turns_back(points: ir.Range, key: ir.Block) -> bool:
    """Whether a map negates what rises, or ends in a remainder. A guess will do."""
    flow, [last] = Dataflow(points.loop(*key.statements)), key.yields
    let = flow.definitions.get(last) if isinstance(last, ir.Var) else None
    root = getattr(let.value if isinstance(let, ir.Let) else last, "builtin", None)
    turning = builtins.NEGATE, builtins.SUBTRACT, builtins.ABS
    return root in (builtins.MODULO, builtins.AND) or any(
        isinstance(e, ir.Call) and e.builtin in turning and flow.sources(e.operands[-1])
        for e in ir.subexpressions(*ir.all_expressions(key))
    )
