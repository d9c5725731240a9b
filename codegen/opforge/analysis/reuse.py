"""Finds the operands that a version reads many times, and the axis that shares most."""

from __future__ import annotations

from collections import Counter

from opforge import ir
from opforge.analysis.accesses import accesses, has_loop, loads, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.uniformity import Uniformity
from opforge.ir.lanes import is_ramp, is_vector_loop

VECTOR_LOAD = 8
"""What a load of several lanes is worth, in instructions."""
_MIN_TAPS = 3


def hot_loops(body: ir.Block) -> list[ir.For]:
    """The innermost loops that add up terms, or in which a stencil is written out."""
    loops = (s for s in ir.find(ir.For, *body.statements) if loads(s))
    inner = (loop for loop in loops if not has_loop(*loop.body.statements))
    return [loop for loop in inner if loop.carried or _has_taps(loop)]


def _has_taps(loop: ir.For) -> bool:
    guarded = set(loads(*ir.find(ir.If, loop)))
    counts = Counter(s.buffer for s in guarded if any(map(is_ramp, s.subscripts)))
    return max(counts.values(), default=0) >= _MIN_TAPS


class Reuse:
    """For a vectorized version."""

    def __init__(self, version: ir.Version) -> None:
        self._version, self.loops = version, hot_loops(version.body)
        self.loads = loads(*self.loops)
        self.flow = Dataflow(ir.Stage(version.indices, version.extents, version.body))
        self.varies = Uniformity(version.body, ()).varies
        loops = ir.find(ir.For, *version.body.statements)
        self._lanes = {loop.index for loop in loops if is_vector_loop(loop)}
        self._moving = self._indices(*(at for s in self.loads for at in s.subscripts))

    def _indices(self, *values: ir.Expr) -> frozenset[ir.Var]:
        return self.flow.sources(*values).intersection(self.flow.ranges)

    def _around(self, load: ir.Load) -> set[ir.Var]:
        loops = ir.find(ir.For, *self._version.body.statements)
        return {*self._version.indices, *(s.index for s in loops if load in loads(s))}

    def is_throughout(self) -> bool:
        """Whether each operand ignores an index or slides, so memory is no limit."""
        return not all(loop.carried for loop in self.loops) or all(
            self._indices(*load.subscripts) < self._moving & self._around(load)
            or any(len(self._indices(at)) > 1 for at in load.subscripts)
            for load in self.loads
        )

    def has_masks(self) -> bool:
        return any(self.varies(s.condition) for s in ir.find(ir.If, *self.loops))

    def has_border(self, index: ir.Var) -> bool:
        tests = (branch.condition for branch in ir.find(ir.If, *self.loops))
        return any(
            index in self._indices(t) and not self.flow.is_data(t) for t in tests
        )

    def has_lanes_on_taps(self) -> bool:
        """Whether they run along the `k` of `weight[k] * x[t + k]`, which is short."""
        body, lanes = self._version.body.statements, self._lanes
        used = [
            self._indices(*each.subscripts) & self._moving
            for each in accesses(*body)
            if isinstance(each, ir.Load) or each.buffer.role is not ir.Role.SCRATCH
        ]

        def breadth(own: frozenset[ir.Var], other: frozenset[ir.Var]) -> int:
            return max((len(u) for u in used if own <= u and not other & u), default=0)

        mixed = (self._indices(at) for load in self.loads for at in load.subscripts)
        return any(
            breadth(both & lanes, both - lanes) < breadth(both - lanes, both & lanes)
            for both in mixed
            if both & lanes and both - lanes
        )

    def best_axis(self) -> tuple[int | None, int]:
        """The axis to jam, and the vector work that its copies share."""
        version, flow = self._version, self.flow
        bounds = (end for r in flow.ranges.values() for end in (r.start, r.stop))
        barred = set(flow.sources(*bounds))
        for store in stores(*version.body.statements):
            for used in map(flow.sources, store.subscripts):
                # The `phase` of `place * stride + phase` is short, and comes first.
                order = *version.indices, *self._lanes
                barred.update([index for index in order if index in used][:-1])
        work = [
            (
                each.var,
                VECTOR_LOAD if isinstance(each, ir.Load) else ir.cost(each.value),
            )
            for each in ir.within(*self.loops)
            if isinstance(each, ir.Let | ir.Load) and self.varies(each.var)
            if each.var.type is not ir.TRUE.type
        ]
        # The border of an axis that slides with the inner loop is tested in that loop.
        mixed = [self._indices(at) for load in self.loads for at in load.subscripts]
        inner = {loop.index for loop in self.loops}
        # An inner axis is the likelier to be long. But rows stay in the cache for the
        # axis that runs inside them.
        sign = -1 if version.kind is ir.VersionKind.ROWS else 1
        ranked = [
            (
                sum(cost for var, cost in work if index not in flow.sources(var)),
                not any(index in both and both & inner for both in mixed),
                sign * axis,
            )
            for axis, index in enumerate(version.indices)
            if axis != version.axis and index in self._moving - barred
        ]
        return (abs(max(ranked)[2]), max(ranked)[0]) if ranked else (None, 0)
