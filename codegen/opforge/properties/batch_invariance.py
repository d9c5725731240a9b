"""Works out along which sizes a row has the same bits alone as in any batch.

The candidates are the sizes along which a kernel can be cut. A size is left out if the
plan lets it decide how some float is rounded that reaches a row's results: the bounds
of a sum, whether lanes run along it, or which of two schedules runs. See Note [The
order of a sum].
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from opforge import ir
from opforge.compiled import ShapedOp
from opforge.graphs import reachable
from opforge.ir import builtins
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import SAME_BITS, SPREADS_CHUNKS
from opforge.ir.plans import Cut, ShapedPlan

_Value: TypeAlias = ir.Var | ir.Buffer
_Around: TypeAlias = tuple[ir.Statement, ...]


def batch_sizes(checked: ShapedOp) -> dict[str, Cut]:
    """By name, the sizes along which some result has rows that need no other."""
    found = {}
    for cut in checked.cuts:
        every = (b for each in checked.kernel.variants for b in each.program.buffers)
        axes = {b: at for b in every if isinstance(at := cut.get(b.slot), int)}
        if any(not buffer.is_read_only for buffer in axes):
            buffer, axis = next(iter(axes.items()))
            size = buffer.groups[axis] or buffer.shape[axis]
            assert isinstance(size, ir.Group | ir.Var)
            found[size.name] = cut
    return found


def invariant_sizes(
    forward: ShapedOp, kernels: Iterable[ShapedOp], target: Target
) -> tuple[str, ...]:
    """`kernels` are the op, or are derived from it and so start with its arguments."""
    if not (sizes := batch_sizes(forward)):
        return ()
    flows = [_Flow(plan, target) for each in kernels for plan in each.plans.values()]
    count = len(forward.op.schema.arguments)

    def varies(cut: Cut) -> bool:
        given = {s: at for s, at in cut.items() if s < count and isinstance(at, int)}
        return any(flow.varies(given) for flow in flows)

    return tuple(name for name, cut in sizes.items() if not varies(cut))


def rounds(statement: ir.Statement) -> bool:
    """Whether the order of its terms shows in its result."""
    if isinstance(statement, ir.For):
        return any(var.type.is_float for var in statement.carried)
    ways = builtins.ADD, builtins.MULTIPLY
    if isinstance(statement, ir.Store) and statement.combine in ways:
        return statement.buffer.type.is_float
    return False


class _Flow:
    """What each value and each tensor of a plan is computed from."""

    def __init__(self, plan: ShapedPlan, target: Target) -> None:
        self._inputs: dict[_Value, list[_Value]] = defaultdict(list)
        self._makers: dict[_Value, list[tuple[ir.Statement, _Around]]] = {}
        declared = ir.find(ir.Declare, *plan.shapes.statements)
        self._tensors = {s.buffer.slot: s for s in declared}
        self._note(plan.shapes, ())
        self._note(plan.launches[target].host, ())

    def _note(self, block: ir.Block, around: _Around) -> None:
        for each in block.statements:
            made: list[_Value] = [*ir.defined(each)]
            read: list[_Value] = [*ir.variables(*ir.expressions(each))]
            for inner in ir.blocks(each):
                read += ir.variables(*inner.yields)
                self._note(inner, (*around, each))
            if isinstance(each, ir.Access):
                (read if made else made).append(each.buffer.root)
            if isinstance(each, ir.Store):
                outer = (s for s in around if not isinstance(s, ir.Stage))
                read += ir.variables(*(e for s in outer for e in ir.expressions(s)))
            elif isinstance(each, ir.Invert):
                made += (b for own in each.inverses for b in (own.starts, own.order))
                read += (own.keys for own in each.inverses)
            elif isinstance(each, ir.Routine):
                made += (buffer for buffer in each.buffers if not buffer.is_read_only)
                read += each.buffers
            for value in made:
                self._inputs[value] += read
                self._makers.setdefault(value, []).append((each, around))

    def varies(self, axes: Mapping[int, int]) -> bool:
        """`axes` has the batch's axis in each argument that has one, by slot."""
        given = (
            self._shape(slot)[axes[slot]] for slot in self._tensors if slot in axes
        )
        batch = _Batch(self, set(given))
        rows: list[_Value] = [
            each.buffer.root
            for slot, each in self._tensors.items()
            if each.buffer.role is ir.Role.RESULT or each.buffer.is_written
            if batch.decides(*self._shape(slot))
        ]
        return not rows or any(
            batch.orders(*maker)
            for value in reachable(rows, self._inputs.get)
            for maker in self.makers(value)
            if rounds(maker[0])
        )

    def makers(self, value: _Value) -> list[tuple[ir.Statement, _Around]]:
        """The statements that give it its value, each with those around it."""
        return self._makers.get(value, [])

    def later_sizes(self, stride: ir.Read) -> tuple[ir.Expr, ...] | None:
        """Those whose product is this stride in a contiguous tensor, if known."""
        assert isinstance(stride.detail, int)
        is_known = stride.position in self._tensors
        return self._shape(stride.position)[stride.detail + 1 :] if is_known else None

    def _shape(self, slot: int) -> tuple[ir.Expr, ...]:
        declared = self._tensors[slot]
        return declared.sizes or declared.buffer.shape


class _Batch:
    """Finds what the size of one batch decides."""

    def __init__(self, flow: _Flow, sizes: set[ir.Expr]) -> None:
        self._flow, self._sizes = flow, sizes
        self._known = dict.fromkeys(sizes, True)

    def orders(self, rounding: ir.Statement, around: _Around) -> bool:
        if not (stages := [s for s in around if isinstance(s, ir.Stage)]):
            return False
        host, schedule = around[: around.index(stages[0])], stages[0].schedule
        deciding = [value for outer in host for value in ir.expressions(outer)]
        assert schedule
        if isinstance(rounding, ir.Store):
            # Other terms that collide are added in order, whoever owns the element.
            if schedule.ordered_axes:
                return self.decides(*deciding)
            is_merged = not rounding.collides and self.decides(*deciding)
            return rounding.is_atomic or schedule.is_binned or is_merged
        assert isinstance(rounding, ir.For)
        if rounding.index in schedule.row_loops:
            if not schedule.takes_rows:
                return True
            deciding += schedule.takes_rows, schedule.inner_length
        return self.decides(rounding.start, rounding.stop, *deciding)

    def decides(self, *values: ir.Expr) -> bool:
        return any(map(self._decides, values))

    def _decides(self, value: ir.Expr) -> bool:
        match value:
            case ir.Read(field=ir.Field.STRIDE):
                sizes = self._flow.later_sizes(value)
                return sizes is None or self.decides(*sizes)
            case ir.Call(builtins.LESS, (ir.Const(0), size)) if size in self._sizes:
                return False  # A batch that has a row is not empty.
            case ir.Call(builtin) if builtin is SAME_BITS:
                return False
            case ir.Var() if value not in self._known:
                self._known[value] = False
                self._known[value] = self.decides(*self._sources(value))
        return self._known.get(value) or self.decides(*ir.operands(value))

    def _sources(self, var: ir.Var) -> Iterator[ir.Expr]:
        """An element is the same in any batch, but not its place once sorted."""
        for statement, _ in self._flow.makers(var):
            if isinstance(statement, ir.Load):
                for other, _ in self._flow.makers(statement.buffer.root):
                    if isinstance(other, ir.Invert | ir.Routine):
                        yield from statement.buffer.shape
            elif isinstance(statement, ir.If):
                yield from (statement.condition, *ir.incoming(statement, var))
            elif isinstance(statement, ir.Let):
                calls = ir.subexpressions(statement.value)
                if all(
                    getattr(c, "builtin", None) is not SPREADS_CHUNKS for c in calls
                ):
                    yield statement.value
