"""The built-in functions that exist only while generating, and the casts."""

from __future__ import annotations

from functools import reduce

from opforge import ir
from opforge.frontend.kernel import grids
from opforge.frontend.scalar import sequences
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.values import (
    Grid,
    Literal,
    LoweringError,
    Range,
    Value,
    constant_integer,
    describe,
    number,
)
from opforge.ir import builtins, trip_counts
from opforge.ir.builtins import Builtin
from opforge.spec.diagnostics import count
from opforge.spec.dtypes import DType

_MAX_SHOWN = 4

_USAGE = {
    "check": 'check(condition, "message")',
    "is_int": "is_int(dtype)",
    "type": "type(number)",
    "pow": "pow(base, exponent)",
    "sum": "sum(numbers)",
    "prod": "prod(numbers)",
    "range": "range(stop) or range(start, stop[, step])",
    "len": "len(tuple)",
    "reversed": "reversed(tuple)",
    "enumerate": "enumerate(tuple[, start])",
    "zip": "zip(tuples...)",
    "tuple": "tuple(items)",
    "grid": "grid(sizes...)",
}


def call_special(arithmetic: Arithmetic, name: str, arguments: list[Value]) -> Value:
    match name, arguments:
        case "check", [condition, str() as message]:
            arithmetic.builder.check(arithmetic.truth(condition), message)
            return None
        case "is_int", [DType() as dtype]:
            return ir.TRUE if dtype.is_int else ir.FALSE
        case "type", [value]:
            return arithmetic.default(number(value))
        case "pow", [base, exponent]:
            return arithmetic.apply(builtins.POWER, base, exponent)
        case "sum", [values]:
            terms = tuple(map(arithmetic.term, sequences.items(values)))
            return _fold(arithmetic, builtins.ADD, terms, Literal(0))
        case "prod", [ir.Group() as group]:
            return group.count
        case "grid", [_, *_]:
            return Grid(tuple(_grid_axis(arithmetic, axis) for axis in arguments))
        case "prod", [values]:
            factors = tuple(map(arithmetic.term, sequences.items(values)))
            return _fold(arithmetic, builtins.MULTIPLY, factors, Literal(1))
        case "range", [stop]:
            return _range(arithmetic, Literal(0), stop, Literal(1))
        case "range", [start, stop]:
            return _range(arithmetic, start, stop, Literal(1))
        case "range", [start, stop, step]:
            return _range(arithmetic, start, stop, step)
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
    raise LoweringError(f"expected {_USAGE[name]}")


def check_with_values(arithmetic: Arithmetic, arguments: list[Value]) -> Value:
    """In a shaped kernel, a failed check shows the numbers that it compared."""
    match arguments:
        case [condition, str() as message]:
            holds = arithmetic.truth(condition)
        case _:
            raise LoweringError(f"expected {_USAGE['check']}")
    named = {
        expr.name: expr
        for expr in ir.subexpressions(holds)
        if isinstance(expr, ir.Var | ir.Read) and expr.type is not DType.bool
    }
    shown = list(named)[:_MAX_SHOWN]
    if shown:
        listed = ", ".join(f"{name} = {{}}" for name in shown)
        message = f"{message.replace('{', '{{')} ({listed})"
    arithmetic.builder.check(holds, message, *(named[name] for name in shown))
    return None


def call_builtin(arithmetic: Arithmetic, builtin: Builtin, given: list[Value]) -> Value:
    if builtin in builtins.EXTREMES:
        if len(given) == 1 and isinstance(given[0], tuple) and given[0]:
            return _extreme(arithmetic, builtin, given[0])
        if len(given) > 2:
            return _extreme(arithmetic, builtin, tuple(given))
    if len(given) != builtin.arity:
        wanted = count(builtin.arity, "argument")
        raise LoweringError(f"{builtin.name}() takes {wanted}, not {len(given)}")
    return arithmetic.apply(builtin, *given)


def _extreme(
    arithmetic: Arithmetic, builtin: Builtin, terms: tuple[Value, ...]
) -> Value:
    step = builtins.reduction_step(builtin, arithmetic.common(list(map(number, terms))))
    return reduce(lambda a, b: arithmetic.apply(step, a, b), terms)


def call_cast(arithmetic: Arithmetic, dtype: DType, given: list[Value]) -> Value:
    if len(given) != 1:
        raise LoweringError(f"a cast takes 1 argument, not {len(given)}")
    return arithmetic.coerce(number(given[0]), dtype)


def _fold(
    arithmetic: Arithmetic, builtin: Builtin, values: Value, empty: Value
) -> Value:
    items = sequences.items(values) or (empty,)
    return reduce(lambda a, b: arithmetic.apply(builtin, a, b), items)


def _range(arithmetic: Arithmetic, start: Value, stop: Value, step: Value) -> Range:
    for bound in (start, stop, step):
        if arithmetic.default(number(bound)).is_float:
            raise LoweringError(f"range() takes integers, not {describe(bound)}")
    if constant_integer(step) == 0:
        raise LoweringError("range() step is zero")
    return Range(start, stop, step)


def _before(arithmetic: Arithmetic, bound: Value) -> Value:
    """One less, as an i64: a u8 would wrap at zero."""
    if not isinstance(bound, Literal):
        bound = arithmetic.index(number(bound))
    return arithmetic.apply(builtins.SUBTRACT, bound, Literal(1))


def _grid_axis(arithmetic: Arithmetic, axis: Value) -> ir.Group | Range:
    if isinstance(axis, ir.Group | Range):
        return axis
    if not arithmetic.default(number(axis)).is_int:
        raise LoweringError(f"grid() takes sizes, not {describe(axis)}")
    return Range(Literal(0), axis, Literal(1))
