"""What a `for` can run over: a count, and the item at each index."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass

from opforge.lang.tensors import ir, operators, signatures, types
from opforge.lang.tensors.context import Global
from opforge.lang.tensors.conversions import element, length
from opforge.lang.tensors.expressions import Expressions
from opforge.lang.tensors.types import INT
from opforge.lang.values import Misuse

NAMES = ("range", "zip", "enumerate", "reversed")


@dataclass(frozen=True)
class Iteration:
    count: ir.Expr
    """It may be negative, for no items."""
    item: Callable[[ir.Expr], ir.Expr]


def iterate(frame: Expressions, block: ir.Block, node: ast.expr) -> Iteration:
    """Adds to `block` what must be worked out before the loop."""
    with frame.at(node):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            function = frame.evaluate(node.func)
            if isinstance(function, Global) and function.name in NAMES:
                return _built_in(frame, block, function.name, node)
        value = frame.expression(node)
        if value.type in types.TENSORS:
            tensor = frame.converter.widen(value, types.TENSOR)
            value = ir.call("{0}.unbind(0)", types.ListOf(types.TENSOR), tensor)
        held = ir.let(block, "list", frame.converter.as_list(value)[0])
        return Iteration(length(held), lambda index: element(held, index))


def _built_in(
    frame: Expressions, block: ir.Block, name: str, node: ast.Call
) -> Iteration:
    def arithmetic(op: ast.AST, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return operators.binary(frame.converter, op, a, b)

    is_strict = False
    match name, node.keywords:
        case "zip", [ast.keyword("strict", ast.Constant(bool(is_strict)))]:
            pass
        case _, [_, *_]:
            raise Misuse(f"{name}() takes no keyword arguments")
    if name == "range" and 1 <= len(node.args) <= 3:
        bounds = [
            ir.let(block, "bound", frame.converter.expect(value, INT))
            for value in signatures.plain(frame.arguments(node.args))
        ]
        if len(bounds) == 1:
            return Iteration(bounds[0], lambda index: index)
        start, stop_at, step = [*bounds, ir.constant(1)][:3]
        spelling = "of::py::range_length({op}, {0}, {1}, {2})"
        return Iteration(
            ir.let(block, "count", ir.call(spelling, INT, start, stop_at, step)),
            lambda i: arithmetic(ast.Add(), start, arithmetic(ast.Mult(), i, step)),
        )
    if name == "range" or not node.args or (name != "zip" and len(node.args) > 1):
        raise Misuse(f"{name}() cannot take {len(node.args)} arguments")
    first, *others = parts = [iterate(frame, block, each) for each in node.args]
    if name == "enumerate":
        return Iteration(first.count, lambda index: ir.pack(index, first.item(index)))
    if name == "reversed":
        last = arithmetic(ast.Sub(), first.count, ir.constant(1))
        return Iteration(
            first.count, lambda i: first.item(arithmetic(ast.Sub(), last, i))
        )
    count = first.count
    for other in others:
        if is_strict:
            is_equal = arithmetic(ast.Eq(), first.count, other.count)
            block.append(check(is_equal, ir.constant("zip(): the lengths differ")))
        count = ir.call("std::min<int64_t>({0}, {1})", INT, count, other.count)
    return Iteration(
        count, lambda index: ir.pack(*(part.item(index) for part in parts))
    )


def check(condition: ir.Expr, message: ir.Expr) -> ir.Statement:
    """The message is worked out only if it is needed."""
    failure = ir.call("of::fail({op}, {0})", types.NONE, message)
    return ir.If(operators.negation(condition), [ir.Do(failure)])
