"""Finds the values with a derivative: they vary with an input, and reach a result."""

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

Holder: TypeAlias = ir.Var | ir.Buffer
_Edges: TypeAlias = dict[Holder, list[Holder]]

_RING = (builtins.ADD, builtins.SUBTRACT, builtins.MULTIPLY, builtins.NEGATE)


def active(
    block: ir.Block, inputs: Iterable[Holder], outputs: Iterable[Holder]
) -> frozenset[Holder]:
    """A tensor is active as a whole, under the name of its root."""
    onward, back = _edges(block)
    return frozenset(_reached(onward, inputs) & _reached(back, outputs))


def is_polynomial(block: ir.Block, tensor: ir.Buffer) -> bool:
    """Whether a tensor is only added and multiplied, so that zeros in it do no harm."""
    varying = _reached(_edges(block)[0], [tensor])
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


def refuse_while(block: ir.Block, holders: frozenset[Holder]) -> None:
    """It mostly runs until a value settles, when its derivative may not have."""
    for loop in ir.walk(block):
        if isinstance(loop, ir.Loop) and loop.is_while:
            assert loop.span
            written = (
                s.buffer.root for s in ir.within(loop) if isinstance(s, ir.Store)
            )
            for holder in (*loop.carried, *written):
                if holder in holders:
                    message = f"this 'while' loop changes '{holder.name}'"
                    raise Diagnostic(loop.span, message)


@contextmanager
def asking_for_entry(op: Op, tensors: Iterable[Parameter]) -> Iterator[None]:
    """Words a mistake as the reason why a body cannot be differentiated."""
    try:
        yield
    except Diagnostic as mistake:
        names = ", ".join(f"'{tensor.name}'" for tensor in tensors)
        message = (
            f"'{op.name}' cannot be differentiated from its body: {mistake.message}; "
            f"give a formula or non_differentiable for {names} in derivatives.yaml"
        )
        raise Diagnostic(mistake.span, message) from None


def _edges(block: ir.Block) -> tuple[_Edges, _Edges]:
    """From each holder to those that vary with it, and the other way."""
    onward: _Edges = defaultdict(list)
    back: _Edges = defaultdict(list)
    for statement in ir.walk(block):
        for target, value in _flows(statement):
            given: Iterable[Holder] = (
                [value] if isinstance(value, ir.Buffer) else rules.sources(value)
            )
            for source in given:
                onward[source].append(target)
                back[target].append(source)
    return onward, back


def _flows(statement: ir.Statement) -> Iterator[tuple[Holder, ir.Expr | ir.Buffer]]:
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


def _reached(edges: _Edges, first: Iterable[Holder]) -> set[Holder]:
    found: set[Holder] = set()
    pending = list(first)
    while pending:
        if (holder := pending.pop()) not in found:
            found.add(holder)
            pending += edges[holder]
    return found
