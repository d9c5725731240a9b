"""Activity analysis: finds the values that vary with an input and reach a result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from opforge import ir
from opforge.ir import builtins
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Diagnostic
from opforge.spec.schema import Parameter
from opforge.transform.autodiff import rules

Location: TypeAlias = ir.Var | ir.Buffer
"""What can hold a derivative."""

_Edges: TypeAlias = dict[Location, list[Location]]

_RING = (builtins.ADD, builtins.SUBTRACT, builtins.MULTIPLY, builtins.NEGATE)


def find_active(
    block: ir.Block, inputs: Iterable[Location], outputs: Iterable[Location]
) -> frozenset[Location]:
    """A buffer is active as a whole, so the set holds roots and no subviews."""
    successors, predecessors = _dataflow_graph(block)
    return frozenset(_reachable(successors, inputs) & _reachable(predecessors, outputs))


def is_polynomial(block: ir.Block, tensor: ir.Buffer) -> bool:
    """Whether a tensor is only added and multiplied, so that zeros in it do no harm."""
    varying = _reachable(_dataflow_graph(block)[0], [tensor])
    for expr in ir.subexpressions(*ir.all_expressions(block)):
        match expr:
            case ir.Call(builtins.DIVIDE, (_, divisor)):
                risky = ir.variables(divisor)
            case ir.Call(builtin, operands) if builtin not in _RING:
                risky = ir.variables(*operands)
            case ir.Cast(operand) if not expr.type.is_float:
                risky = ir.variables(operand)
            case _:
                continue
        if not varying.isdisjoint(risky):
            return False
    return True


def refuse_active_while(block: ir.Block, locations: frozenset[Location]) -> None:
    """Refuses a `while` loop that changes an active value.

    Such a loop usually runs until a value converges, when its derivative may not have.
    """
    for loop in ir.walk(block):
        if isinstance(loop, ir.Loop) and loop.is_while:
            assert loop.span
            written = (
                s.buffer.root for s in ir.within(loop) if isinstance(s, ir.Store)
            )
            for location in (*loop.carried, *written):
                if location in locations:
                    message = f"this 'while' loop changes '{location.name}'"
                    raise Diagnostic(loop.span, message)


@contextmanager
def suggesting_formula(op: Op, tensors: Iterable[Parameter]) -> Iterator[None]:
    """Rewords a diagnostic as the reason why a body cannot be differentiated."""
    try:
        yield
    except Diagnostic as error:
        names = ", ".join(f"'{tensor.name}'" for tensor in tensors)
        message = (
            f"'{op.name}' cannot be differentiated from its body: {error.message}; "
            f"give a formula or non_differentiable for {names} in derivatives.yaml"
        )
        raise Diagnostic(error.span, message) from None


def _dataflow_graph(block: ir.Block) -> tuple[_Edges, _Edges]:
    """The successors and the predecessors of each location."""
    successors: _Edges = defaultdict(list)
    predecessors: _Edges = defaultdict(list)
    for statement in ir.walk(block):
        for target, value in _flows(statement):
            given: Iterable[Location] = (
                [value] if isinstance(value, ir.Buffer) else rules.sources(value)
            )
            for source in given:
                successors[source].append(target)
                predecessors[target].append(source)
    return successors, predecessors


def _flows(statement: ir.Statement) -> Iterator[tuple[Location, ir.Expr | ir.Buffer]]:
    """Each location that a statement writes, with what it writes there."""
    match statement:
        case ir.Let(var, value):
            yield var, value
        case ir.Load(var, buffer):
            yield var, buffer.root
        case ir.Store(buffer, _, value):
            yield buffer.root, value
        case ir.Declare(buffer, start=start) if start is not None:
            yield buffer, start
        case ir.If(_, then, otherwise, results):
            yield from zip(results * 2, then.yields + otherwise.yields, strict=True)
        case ir.For() | ir.Loop():
            given = statement.initial + statement.body.yields
            yield from zip(statement.carried * 2, given, strict=True)


def _reachable(edges: _Edges, roots: Iterable[Location]) -> set[Location]:
    found: set[Location] = set()
    pending = list(roots)
    while pending:
        if (location := pending.pop()) not in found:
            found.add(location)
            pending += edges[location]
    return found
