"""Lowers `for ... in grid(...)`, and turns a range into a counted loop."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass

from opforge import ir
from opforge.frontend import syntax, values
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.statements import Statements
from opforge.frontend.values import Grid, LoweringError, Range, Unusable, Value
from opforge.ir import builtins, trip_counts
from opforge.spec.diagnostics import count

_NOT_CARRIED = Unusable(
    "is assigned in a grid loop, which carries nothing between its passes or out "
    "of them; use sum(...), or a loop over range()"
)


@dataclass(frozen=True)
class CountedLoop(ir.Range):
    value: ir.Expr
    """What the author's name takes, as the index rises by one."""


def bounds(arithmetic: Arithmetic, over: Range) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
    """The start, the stop and the step, which is checked."""
    start, stop, step = (
        arithmetic.builder.bind(arithmetic.index(value), label)
        for label, value in vars(over).items()
    )
    arithmetic.builder.check(arithmetic.truth(step), "range() step is zero")
    return start, stop, step


def to_counted_loop(arithmetic: Arithmetic, over: Range, name: str) -> CountedLoop:
    builder = arithmetic.builder
    start, stop, step = bounds(arithmetic, over)
    if ir.is_number(step, 1):
        index = ir.index(name)
        return CountedLoop(index, start, stop, index)
    index = ir.index(f"{name}_iteration")
    trips = builder.bind(trip_counts.trip_count(start, stop, step), f"{name}_count")
    if ir.is_number(step, -1):
        value = start - index
    else:
        value = ir.call(builtins.ADD, start, step * index)
    builder.stepped[value] = start, stop
    return CountedLoop(index, ir.ZERO, trips, value)


def axes_of(
    arithmetic: Arithmetic, target: ast.expr, over: Grid | Range
) -> tuple[list[CountedLoop], Value]:
    """The loops of a grid or a range, outermost first, and what the target takes."""
    axes = over.axes if isinstance(over, Grid) else (over,)
    names = syntax.bound_names([target])
    loops: list[CountedLoop] = []
    items: list[Value] = []
    for position, axis in enumerate(axes):
        name = names[position] if len(names) == len(axes) else "index"
        if isinstance(axis, Range):
            loops.append(to_counted_loop(arithmetic, axis, name))
            items.append(loops[-1].value)
        else:
            index = ir.index(name)
            loops.append(CountedLoop(index, ir.ZERO, axis.count, index))
            items.append(values.GroupIndex(index, axis))
    is_single = len(items) == 1 and isinstance(target, ast.Name)
    return loops, items[0] if is_single else tuple(items)


def lower(
    frame: Statements, node: ast.For, over: Grid, iteration: Callable[[Value], None]
) -> None:
    if syntax.leaves_early(node):
        message = "a grid runs in any order, so it takes no 'break' or 'return'"
        raise LoweringError(message)
    loops, item = axes_of(frame.arithmetic, node.target, over)
    names = node.target.elts if isinstance(node.target, ast.Tuple) else ()
    if names and ast.Starred not in map(type, names) and len(names) != len(loops):
        message = f"this grid needs {count(len(loops), 'name')}, not {len(names)}"
        raise frame.code.error(node.target, message)
    assigned = syntax.bound_names([node.target, *node.body])
    assigned = [name for name in assigned if name not in frame.results]
    outside = frame.scope.names | dict.fromkeys(assigned, _NOT_CARRIED)
    frame.scope.names = dict(outside)
    earlier = len(list(frame.context.report))
    try:
        with frame.builder.block() as statements:
            iteration(item)
    finally:
        if len(list(frame.context.report)) > earlier:
            outside |= dict.fromkeys(assigned, Unusable())
        frame.scope.names = outside
    frame.builder.emit(*ir.nest(loops, *statements))
