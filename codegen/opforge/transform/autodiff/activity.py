"""Activity analysis: finds the values that vary with an input and reach a result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.graphs import reachable
from opforge.ir import builtins
from opforge.spec.diagnostics import Diagnostic
from opforge.transform.autodiff import rules

Location: TypeAlias = ir.Var | ir.Buffer
"""What can hold a derivative."""
Active: TypeAlias = frozenset[Location]
"""A buffer is active as a whole, so this holds roots and no subviews."""

_Edge: TypeAlias = tuple[Location, Location]

_RING = (builtins.ADD, builtins.SUBTRACT, builtins.MULTIPLY, builtins.NEGATE)


def find_active(
    block: ir.Block, inputs: Iterable[Location], outputs: Iterable[Location]
) -> Active:
    flows = list(_flows(block))
    useful = _downstream(((target, source) for source, target in flows), outputs)
    return frozenset(_downstream(flows, inputs) & useful)


def is_polynomial(block: ir.Block, tensor: ir.Buffer) -> bool:
    """Whether a tensor is only added and multiplied, so that zeros in it do no harm."""
    risky: list[ir.Expr] = []
    for expr in ir.subexpressions(*ir.all_expressions(block)):
        match expr:
            case ir.Call(builtins.DIVIDE, (_, divisor)):
                risky.append(divisor)
            case ir.Call(builtin, operands) if builtin not in _RING:
                risky += operands
            case ir.Cast(operand) if not expr.type.is_float:
                risky.append(operand)
    return _downstream(_flows(block), [tensor]).isdisjoint(ir.variables(*risky))


def refuse_active_while(block: ir.Block, active: Active) -> None:
    """Such a loop usually runs until a value converges, when its derivative may not."""
    for loop in ir.find(ir.Loop, *block.statements):
        for location in (*loop.carried, *(s.buffer.root for s in stores(loop))):
            if loop.is_while and location in active:
                assert loop.span
                message = f"this 'while' loop changes '{location.name}'"
                raise Diagnostic(loop.span, message)


def _flows(block: ir.Block) -> Iterator[_Edge]:
    """Each location from which a derivative flows, and where it flows to."""

    def into(target: Location, *values: ir.Expr) -> Iterator[_Edge]:
        return ((source, target) for v in values for source in rules.sources(v))

    for statement in ir.walk(block):
        match statement:
            case ir.Let(var, value):
                yield from into(var, value)
            case ir.Load(var, buffer):
                yield buffer.root, var
            case ir.Store(buffer, _, value):
                yield from into(buffer.root, value)
            case ir.Declare(buffer, start=ir.Buffer() as start):
                yield start, buffer
            case ir.If() | ir.For() | ir.Loop():
                for var in ir.defined(statement):
                    yield from into(var, *ir.incoming(statement, var))


def _downstream(edges: Iterable[_Edge], roots: Iterable[Location]) -> set[Location]:
    successors: dict[Location, list[Location]] = defaultdict(list)
    for source, target in edges:
        successors[source].append(target)
    return set(reachable(roots, successors.__getitem__))
