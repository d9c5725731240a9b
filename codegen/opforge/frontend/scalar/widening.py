"""Keeps narrow integers from wrapping on their way to a subscript, a bound or a size.

Note [Indices are computed in i64]
With `ids: i32[E]`, the product in `flat[ids[e] * 4194304]` would be an i32. Lowering
learns that it is a subscript only later, and perhaps through variables, helpers or a
loop. So it records where narrow integers come from, which operations on them can wrap,
and which values are indices. If a source reaches an index through such an operation,
the body is lowered again with that source read as an i64. Every use of the source then
agrees, so a test of `ids[e] * 4194304 < N` sees the value that the subscript has.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import permutations

from opforge import ir
from opforge.spec.dtypes import DType, promote


def is_narrow(dtype: DType) -> bool:
    return dtype.is_int and dtype is not DType.i64


@dataclass
class Widening:
    """What one lowering of a body has recorded."""

    widened: frozenset[Hashable] = frozenset()
    """The sources that are read as i64."""
    indices: list[ir.Expr] = field(default_factory=list)
    wrapping: set[ir.Expr] = field(default_factory=set)
    """The results of narrow operations that can wrap."""
    _sources: dict[ir.Expr, Hashable] = field(default_factory=dict)

    def read(self, value: ir.Expr, source: Hashable) -> ir.Expr:
        """A value from a tensor, which its name stands for, or from a call's node."""
        if not is_narrow(value.type) or isinstance(value, ir.Const):
            return value
        if source in self.widened:
            return ir.Cast(value, DType.i64)
        self._sources[value] = source
        return value

    def needed(self, body: ir.Block) -> frozenset[Hashable]:
        """The sources that must be read as i64, with those that already are."""
        if not self.wrapping:
            return self.widened
        flow = _Flow(body)
        positions = {expr for expr, _ in self._reached(flow, self.indices)}
        positions.update(s.index for s in ir.walk(body) if isinstance(s, ir.For))
        # In `while j < start + length`, the sum is as much a bound as in a range.
        compared = [
            side
            for expr in ir.subexpressions(*ir.all_expressions(body))
            if isinstance(expr, ir.Call) and expr.builtin.is_predicate
            for side, other in permutations(expr.operands, 2)
            if other.type is DType.i64 and positions.intersection(ir.variables(other))
        ]
        return self.widened | {
            self._sources[expr]
            for expr, wraps in self._reached(flow, [*self.indices, *compared])
            if wraps and expr in self._sources
        }

    def _reached(self, flow: _Flow, roots: list[ir.Expr]) -> set[tuple[ir.Expr, bool]]:
        """What some integers are made from, and whether it can wrap on the way."""
        pending = [(root, False) for root in roots]
        found: set[tuple[ir.Expr, bool]] = set()
        while pending:
            expr, wraps = pending.pop()
            wraps |= expr in self.wrapping
            if expr.type.is_int and (expr, wraps) not in found:
                found.add((expr, wraps))
                wraps &= expr not in self._sources
                pending += ((origin, wraps) for origin in flow.origins(expr))
        return found


class _Flow:
    def __init__(self, body: ir.Block) -> None:
        statements = list(ir.walk(body))
        self._definitions = {var: s for s in statements for var in ir.defined(s)}
        self._stores = [s for s in statements if isinstance(s, ir.Store)]

    def origins(self, expr: ir.Expr) -> Iterator[ir.Expr]:
        """What a value is made from. A cast that asks for a wrap ends the search."""
        if isinstance(expr, ir.Cast):
            inner = expr.operand.type
            if inner is not expr.to and promote(inner, expr.to) is expr.to:
                yield expr.operand
            return
        yield from ir.operands(expr)
        match self._definitions.get(expr) if isinstance(expr, ir.Var) else None:
            case ir.Let(_, value):
                yield value
            case ir.Load(_, buffer):
                yield from (
                    s.value for s in self._stores if s.buffer.root is buffer.root
                )
            case ir.If() | ir.Loop() | ir.For() as statement:
                yield from ir.incoming(statement, expr)
