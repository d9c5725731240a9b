"""Calls of built-ins: casts, maths, and those that exist only while generating."""

from __future__ import annotations

from opforge import ir
from opforge.frontend import values
from opforge.frontend.environment import SPECIALS
from opforge.frontend.kernel import grids
from opforge.frontend.scalar import sequences
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.expressions import Context
from opforge.frontend.scalar.sequences import constant_integer
from opforge.frontend.values import Literal, LoweringError, Range, Value, describe
from opforge.ir import builtins, trip_counts
from opforge.ir.builtins import Builtin
from opforge.spec.diagnostics import count
from opforge.spec.dtypes import DType

_MAX_SHOWN = 4


def call_builtin(arithmetic: Arithmetic, builtin: Builtin, given: list[Value]) -> Value:
    if builtin in builtins.EXTREMES:
        if len(given) == 1 and isinstance(given[0], tuple) and given[0]:
            return arithmetic.fold(builtin, given[0])
        if len(given) > 2:
            return arithmetic.fold(builtin, given)
    if len(given) != builtin.arity:
        wanted = count(builtin.arity, "argument")
        raise LoweringError(f"{builtin.name}() takes {wanted}, not {len(given)}")
    return arithmetic.apply(builtin, *given)


def call_special(context: Context, name: str, arguments: list[Value]) -> Value:
    arithmetic = context.arithmetic
    match name, arguments:
        case "check", [condition, str() as message]:
            _check(context, arithmetic.truth(condition), message)
            return None
        case "is_int", [DType() as dtype]:
            return ir.TRUE if dtype.is_int else ir.FALSE
        case "type", [value]:
            return arithmetic.default(value)
        case "pow", [base, exponent]:
            return arithmetic.apply(builtins.POWER, base, exponent)
        case "prod", [ir.Group() as group]:
            return group.count
        case "sum" | "prod", [sequence]:
            combine = builtins.ADD if name == "sum" else builtins.MULTIPLY
            terms = list(map(arithmetic.term, sequences.items(sequence)))
            return arithmetic.fold(combine, terms or [Literal(int(name == "prod"))])
        case "grid", []:
            raise LoweringError("expected grid(sizes...)")
        case "grid", _:
            return values.Grid(tuple(_grid_axis(arithmetic, a) for a in arguments))
        case "range", [stop]:
            return _checked(arithmetic, Range(Literal(0), stop))
        case "range", [_, _] | [_, _, _]:
            return _checked(arithmetic, Range(*arguments))
        case "len", [Range() as over] if sequences.constant_range(over) is None:
            trips = trip_counts.trip_count(*grids.bounds(arithmetic, over))
            return arithmetic.apply(builtins.MAX, trips, Literal(0))
        case "len", [sequence]:
            return sequences.length(sequence)
        case "reversed", [Range(start, stop, step)] if constant_integer(step) == 1:
            last, end = (_before(arithmetic, bound) for bound in (stop, start))
            return Range(last, end, Literal(-1))
        case "reversed", [sequence]:
            return sequences.items(sequence)[::-1]
        case "enumerate", [sequence] | [sequence, Literal(int())]:
            first = constant_integer(arguments[-1]) or 0
            pairs = enumerate(sequences.items(sequence), first)
            return tuple((Literal(index), item) for index, item in pairs)
        case "zip", [_, *_]:
            return tuple(zip(*map(sequences.items, arguments), strict=False))
        case "tuple", [sequence]:
            return sequences.items(sequence)
    raise LoweringError(f"expected {SPECIALS[name]}")


def _check(context: Context, holds: ir.Expr, message: str) -> None:
    """In a shaped kernel, a failed check shows the numbers that it compared."""
    named = {
        expr.name: expr
        for expr in ir.subexpressions(holds)
        if isinstance(expr, ir.Var | ir.Read) and expr.type is not DType.bool
    }
    if shown := list(named)[: _MAX_SHOWN if context.tensors else 0]:
        listed = ", ".join(f"{name} = {{}}" for name in shown)
        message = f"{message.replace('{', '{{')} ({listed})"
    context.arithmetic.builder.check(holds, message, *(named[name] for name in shown))


def _checked(arithmetic: Arithmetic, over: Range) -> Range:
    for bound in filter(arithmetic.is_float, (over.start, over.stop, over.step)):
        raise LoweringError(f"range() takes integers, not {describe(bound)}")
    if constant_integer(over.step) == 0:
        raise LoweringError("range() step is zero")
    return over


def _before(arithmetic: Arithmetic, bound: Value) -> Value:
    """One less, as an i64: a u8 would wrap at zero."""
    wide = bound if isinstance(bound, Literal) else arithmetic.index(bound)
    return arithmetic.apply(builtins.SUBTRACT, wide, Literal(1))


def _grid_axis(arithmetic: Arithmetic, axis: Value) -> ir.Group | Range:
    if isinstance(axis, ir.Group | Range):
        return axis
    if not arithmetic.default(axis).is_int:
        raise LoweringError(f"grid() takes sizes, not {describe(axis)}")
    return Range(Literal(0), axis)
