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

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import permutations
from typing import TypeAlias

from opforge import ir
from opforge.graphs import reachable
from opforge.spec.dtypes import DType, promote

_Node: TypeAlias = ir.Expr | ir.Buffer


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
    _sources: dict[_Node, Hashable] = field(default_factory=dict)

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
        flow = _origins(body)

        def inputs(node: _Node) -> list[_Node]:
            return [each for each in flow.get(node) or _parts(node) if each.type.is_int]

        indices: list[_Node] = [index for index in self.indices if index.type.is_int]
        positions = set(reachable(indices, inputs))
        positions.update(loop.index for loop in ir.find(ir.For, *body.statements))
        # In `while j < start + length`, the sum is as much a bound as in a range.
        compared = [
            side
            for expr in ir.subexpressions(*ir.all_expressions(body))
            if isinstance(expr, ir.Call) and expr.builtin.is_predicate
            for side, other in permutations(expr.operands, 2)
            if other.type is DType.i64 and positions.intersection(ir.variables(other))
        ]
        wrapping = reachable([*indices, *compared], inputs) & self.wrapping
        found = reachable(wrapping, lambda n: () if n in self._sources else inputs(n))
        return self.widened | {self._sources[n] for n in found & self._sources.keys()}


def _origins(body: ir.Block) -> dict[_Node, list[_Node]]:
    """What each variable is given, and what is stored into each tensor."""
    flow: dict[_Node, list[_Node]] = defaultdict(list)
    for statement in ir.walk(body):
        match statement:
            case ir.Let(var, value):
                flow[var].append(value)
            case ir.Load(var, buffer):
                flow[var].append(buffer.root)
            case ir.Store(buffer, _, value):
                flow[buffer.root].append(value)
            case ir.If() | ir.Loop() | ir.For():
                for var in ir.defined(statement):
                    flow[var] += ir.incoming(statement, var)
    return flow


def _parts(node: _Node) -> tuple[ir.Expr, ...]:
    """An expression's operands. A cast that asks for a wrap ends the search."""
    if isinstance(node, ir.Cast):
        inner = node.operand.type
        widens = inner is not node.to and promote(inner, node.to) is node.to
        return (node.operand,) if widens else ()
    return () if isinstance(node, ir.Buffer) else ir.operands(node)
