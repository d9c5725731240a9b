"""What a `for` can run over: a count, and the item at each index."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial, reduce

from opforge.frontend.composite import (
    ir,
    operators,
    sharing,
    signatures,
    subscripts,
    types,
)
from opforge.frontend.composite.context import Global
from opforge.frontend.composite.conversions import element, length
from opforge.frontend.composite.expressions import Expressions
from opforge.frontend.composite.types import INT
from opforge.frontend.values import LoweringError

NAMES = ("range", "zip", "enumerate", "reversed")


@dataclass(frozen=True)
class Iteration:
    count: Callable[[], ir.Expr]
    """It is worked out before each iteration. A negative one means no items."""
    item: Callable[[ir.Expr], ir.Expr]
    copies: ir.Identities = frozenset()
    """The lists that it runs over a copy of, and so must not change meanwhile."""


def iterate(
    frame: Expressions, block: ir.Block, node: ast.expr, edited: Collection[str] = ()
) -> Iteration:
    """Adds to `block` what must be worked out before the loop.

    `edited` names the lists that the loop changes. Each iteration reads them again.
    """
    with frame.at(node):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            function = frame.evaluate(node.func)
            if isinstance(function, Global) and function.name in NAMES:
                return _built_in(frame, block, function.name, node, edited)
        value = frame.expression(node)
        if value.type in types.TENSORS:
            tensor = frame.converter.widen(value, types.TENSOR)
            value = ir.call("{0}.unbind(0)", types.ListOf(types.TENSOR), tensor)
        elif isinstance(node, ast.Name) and node.id in edited and sharing.own(value):
            return Iteration(
                lambda: length(frame.expression(node)),
                lambda i: subscripts.item(frame.converter, frame.expression(node), i),
            )
        held = ir.let(block, "list", frame.converter.as_list(value)[0])
        return Iteration(
            lambda: length(held), lambda i: element(held, i), sharing.own(value)
        )


def _built_in(
    frame: Expressions,
    block: ir.Block,
    name: str,
    node: ast.Call,
    edited: Collection[str],
) -> Iteration:
    is_strict = False
    match name, node.keywords:
        case "zip", [ast.keyword("strict", ast.Constant(bool(is_strict)))]:
            pass
        case _, [_, *_]:
            raise LoweringError(f"{name}() takes no keyword arguments")
    if name == "range" and 1 <= len(node.args) <= 3:
        bounds = [
            ir.let(block, "bound", frame.converter.expect(value, INT))
            for value in signatures.plain(frame.arguments(node.args))
        ]
        if len(bounds) == 1:
            return Iteration(lambda: bounds[0], lambda index: index)
        start, stop_at, step = [*bounds, ir.constant(1)][:3]
        spelling = "of::py::range_length({op}, {0}, {1}, {2})"
        trips = ir.let(block, "count", ir.call(spelling, INT, start, stop_at, step))
        item = "of::py::range_item({0}, {1}, {2})"
        return Iteration(lambda: trips, lambda i: ir.call(item, INT, start, step, i))
    if name == "range" or not node.args or (name != "zip" and len(node.args) > 1):
        raise LoweringError(f"{name}() cannot take {len(node.args)} arguments")
    first, *others = parts = [iterate(frame, block, a, edited) for a in node.args]
    if name == "enumerate":
        return replace(first, item=lambda index: ir.pack(index, first.item(index)))
    if name == "reversed":
        size = ir.let(block, "count", first.count())
        return Iteration(
            lambda: size,
            lambda i: first.item(ir.call("{0} - 1 - {1}", INT, size, i)),
            first.copies,
        )
    for other in others if is_strict else ():
        sizes = (
            ir.call("std::max<int64_t>({0}, 0)", INT, p.count()) for p in (first, other)
        )
        is_equal = operators.binary(frame.converter, ast.Eq(), *sizes)
        block.append(check(is_equal, ir.constant("zip(): the lengths differ")))
    shorter = partial(ir.call, "std::min<int64_t>({0}, {1})", INT)
    return Iteration(
        lambda: reduce(shorter, (part.count() for part in others), first.count()),
        lambda index: ir.pack(*(part.item(index) for part in parts)),
        frozenset().union(*(part.copies for part in parts)),
    )


def check(condition: ir.Expr, message: ir.Expr) -> ir.Statement:
    """The message is worked out only if it is needed."""
    failure = ir.call("of::refuse({op}, {0})", types.NONE, message)
    return ir.If(operators.negation(condition), [ir.Do(failure)])
