"""What a `for` can run over: a count, and the item at each index."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

from opforge.frontend.composite import ir, operators, sharing, subscripts, types
from opforge.frontend.composite.context import Global
from opforge.frontend.composite.conversions import element, length
from opforge.frontend.composite.expressions import Expressions
from opforge.frontend.composite.signatures import plain
from opforge.frontend.composite.types import INT
from opforge.frontend.values import LoweringError, located
from opforge.spec.diagnostics import Diagnostic

NAMES = ("range", "zip", "enumerate", "reversed")


@dataclass(frozen=True)
class Iteration:
    count: Callable[[], ir.Expr]
    """It is worked out before each iteration. A negative one means no items."""
    item: Callable[[ir.Expr], ir.Expr]
    copies: ir.Identities = frozenset()
    """The lists that it runs over a copy of, and so must not change meanwhile."""

    def refuse(self, changes: list[sharing.Change]) -> None:
        for change in changes:
            if change.identities & self.copies:
                message = "a loop runs over this list; give it a copy, from list()"
                raise Diagnostic(change.span, message)


def iterate(frame: Expressions, node: ast.expr, edited: set[str]) -> Iteration:
    """Adds to the frame's block what must be worked out before the loop.

    `edited` names the lists that the loop changes. Each iteration reads them again.
    """
    converter = frame.converter
    with located(frame.code, node):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            function = frame.callee(node.func)
            if isinstance(function, Global) and function.name in NAMES:
                return _built_in(frame, function.name, node, edited)
        value = frame.expression(node)
        if value.type in types.TENSORS:
            tensor = converter.widen(value, types.TENSOR)
            value = ir.call("{0}.unbind(0)", types.ListOf(types.TENSOR), tensor)
        elif isinstance(node, ast.Name) and node.id in edited and sharing.own(value):
            return Iteration(
                lambda: length(frame.expression(node)),
                lambda i: subscripts.item(converter, frame.expression(node), i),
            )
        held = ir.let(frame.block, "list", converter.as_list(value))
        copies = sharing.own(value)
        return Iteration(partial(length, held), partial(element, held), copies)


def _built_in(
    frame: Expressions, name: str, node: ast.Call, edited: set[str]
) -> Iteration:
    is_strict = False
    match name, node.keywords:
        case "zip", [ast.keyword("strict", ast.Constant(bool(is_strict)))]:
            pass
        case _, [_, *_]:
            raise LoweringError(f"{name}() takes no keyword arguments")
    if name == "range" and 1 <= len(node.args) <= 3:
        return _range(frame, plain(frame.arguments(node.args)))
    if name == "range" or not node.args or (name != "zip" and len(node.args) > 1):
        raise LoweringError(f"{name}() cannot take {len(node.args)} arguments")
    first, *others = parts = [iterate(frame, each, edited) for each in node.args]
    if name == "enumerate":
        return replace(first, item=lambda index: ir.pack(index, first.item(index)))
    if name == "reversed":
        size = ir.let(frame.block, "count", first.count())
        mirrored = partial(ir.call, "{0} - 1 - {1}", INT, size)
        return Iteration(lambda: size, lambda i: first.item(mirrored(i)), first.copies)
    for other in others if is_strict else ():
        spelling = "std::max<int64_t>({0}, 0) == std::max<int64_t>({1}, 0)"
        is_equal = ir.call(spelling, types.BOOL, first.count(), other.count())
        frame.block.append(check(is_equal, ir.constant("zip(): the lengths differ")))
    shorter = partial(ir.call, "std::min<int64_t>({*})", INT)
    return Iteration(
        lambda: reduce(shorter, (part.count() for part in others), first.count()),
        lambda index: ir.pack(*(part.item(index) for part in parts)),
        frozenset().union(*(part.copies for part in parts)),
    )


def _range(frame: Expressions, given: list[ir.Expr]) -> Iteration:
    block = frame.block
    bounds = [ir.let(block, "bound", frame.converter.expect(v, INT)) for v in given]
    if len(bounds) == 1:
        return Iteration(lambda: bounds[0], lambda index: index)
    start, stop, step = [*bounds, ir.constant(1)][:3]
    trips = ir.call("of::py::range_length({op}, {*})", INT, start, stop, step)
    held = ir.let(block, "count", trips)
    item = partial(ir.call, "of::py::range_item({*})", INT, start, step)
    return Iteration(lambda: held, item)


def check(condition: ir.Expr, message: ir.Expr) -> ir.Statement:
    """The message is worked out only if it is needed."""
    failure = ir.call("of::refuse({op}, {0})", types.NONE, message)
    return ir.If(operators.negation(condition), [failure])
