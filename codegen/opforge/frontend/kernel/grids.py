"""Lowers `for ... in grid(...)`, and turns a range into a counted loop."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from opforge import ir
from opforge.frontend import syntax
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.statements import Statements
from opforge.frontend.values import (
    Grid,
    GroupIndex,
    LoweringError,
    Range,
    Unusable,
    Value,
    number,
)
from opforge.ir import builder as build
from opforge.ir import builtins, trip_counts
from opforge.spec.diagnostics import Diagnostic, count
from opforge.spec.dtypes import DType

_ZERO = build.constant(0, DType.i64)


@dataclass(frozen=True)
class CountedLoop:
    """A loop as `index` rising by one, and the `value` that the author's name takes."""

    index: ir.Var
    start: ir.Expr
    stop: ir.Expr
    value: ir.Expr


def bounds(arithmetic: Arithmetic, over: Range) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
    """The start, the stop and the step, which is checked."""
    builder = arithmetic.builder
    start, stop, step = (
        builder.bind(arithmetic.index(number(value)), label)
        for label, value in vars(over).items()
    )
    builder.check(build.call(builtins.NOT_EQUAL, step, _ZERO), "range() step is zero")
    return start, stop, step


def to_counted_loop(arithmetic: Arithmetic, over: Range, name: str) -> CountedLoop:
    builder, call = arithmetic.builder, build.call
    start, stop, step = bounds(arithmetic, over)
    fixed = step.value if isinstance(step, ir.Const) else None
    if fixed == 1:
        index = ir.Var(name, DType.i64)
        return CountedLoop(index, start, stop, index)
    index = ir.Var(f"{name}_pass", DType.i64)
    trips = builder.bind(trip_counts.trip_count(start, stop, step), "passes")
    if fixed == -1:
        value = call(builtins.SUBTRACT, start, index)
    else:
        value = call(builtins.ADD, start, call(builtins.MULTIPLY, step, index))
    builder.stepped[value] = start, stop
    return CountedLoop(index, _ZERO, trips, value)


def axes_of(
    frame: Statements, target: ast.expr, over: Grid | Range
) -> tuple[list[CountedLoop], Value]:
    """The loops of a grid or a range, outermost first, and what the target takes."""
    axes = over.axes if isinstance(over, Grid) else (over,)
    names = syntax.bound_names([target])
    loops: list[CountedLoop] = []
    values: list[Value] = []
    for position, axis in enumerate(axes):
        name = names[position] if len(names) == len(axes) else "index"
        if isinstance(axis, Range):
            loops.append(to_counted_loop(frame.arithmetic, axis, name))
            values.append(loops[-1].value)
        else:
            index = ir.Var(name, DType.i64)
            loops.append(CountedLoop(index, _ZERO, axis.count, index))
            values.append(GroupIndex(index, axis))
    is_single = len(values) == 1 and isinstance(target, ast.Name)
    return loops, values[0] if is_single else tuple(values)


def lower(
    frame: Statements, node: ast.For, over: Grid, run: Callable[[], None]
) -> None:
    if syntax.breaks(node.body) or syntax.returns(node.body):
        raise LoweringError(
            "a grid runs in any order, so it takes no 'break' or 'return'"
        )
    loops, value = axes_of(frame, node.target, over)
    names = node.target.elts if isinstance(node.target, ast.Tuple) else ()
    is_starred = any(isinstance(name, ast.Starred) for name in names)
    if names and not is_starred and len(names) != len(loops):
        message = f"this grid needs {count(len(loops), 'name')}, not {len(names)}"
        raise Diagnostic(frame.code.span(node.target), message)
    reason = (
        "is assigned in a grid loop, which carries nothing between its passes or out "
        "of them; use sum(...), or a loop over range()"
    )
    tensors = frame.context.tensors
    assigned = [
        name
        for name in syntax.bound_names([node.target, *node.body])
        if not (tensors and frame.scope is tensors.scope and tensors.is_result(name))
    ]
    outside = frame.scope.names | dict.fromkeys(assigned, Unusable(reason))
    frame.scope.names = dict(outside)
    earlier = len(list(frame.context.report))
    try:
        with frame.builder.block() as statements:
            frame.assign(node.target, value)
            run()
    finally:
        if len(list(frame.context.report)) > earlier:
            outside |= dict.fromkeys(assigned, Unusable())
        frame.scope.names = outside
    for loop in reversed(loops):
        body = ir.Block(tuple(statements))
        statements = [ir.For(loop.index, loop.start, loop.stop, body, ir.Order.ANY)]
    frame.builder.emit(statements[0])


def indexes_a_tuple(
    frame: Statements, target: ast.expr, body: Iterable[ast.AST]
) -> bool:
    """Such a loop is unrolled, since a tuple's items exist only while generating."""
    targets, tensors = syntax.bound_names([target]), frame.context.tensors
    declared = [buffer.name for buffer in tensors.buffers] if tensors else []
    return any(
        index in targets and base not in declared
        for base, index in syntax.subscript_names(body)
    )
