"""Calls of built-ins: casts, maths, and those that exist only while generating."""

from __future__ import annotations

from opforge import ir
from opforge.frontend import values
from opforge.frontend.environment import DRAWS, SPECIALS, UNRESERVED_SPECIALS
from opforge.frontend.kernel import grids
from opforge.frontend.scalar import lists, sequences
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
        if len(given) == 1 and isinstance(given[0], tuple | ir.Buffer) and given[0]:
            return arithmetic.fold(builtin, sequences.items(given[0]))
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
        case _, [] if name in DRAWS:
            return arithmetic.builder.draws.draw(name, arithmetic.real)
        case "type", [value]:
            return arithmetic.default(value)
        case "pow", [base, exponent]:
            return arithmetic.apply(builtins.POWER, base, exponent)
        case "prod", [ir.Group() as group, *start] if len(start) < 2:
            return arithmetic.fold(builtins.MULTIPLY, [*start, group.count])
        case "sum" | "prod", [sequence, *start] if len(start) < 2:
            combine = builtins.ADD if name == "sum" else builtins.MULTIPLY
            given = *map(values.number, start), *sequences.items(sequence)
            terms = list(map(arithmetic.term, given))
            return arithmetic.fold(combine, terms or [Literal(int(name == "prod"))])
        case "grid", []:
            raise LoweringError("expected grid(sizes...)")
        case "grid", _:
            return values.Grid(tuple(_grid_axis(arithmetic, a) for a in arguments))
        case "scan", _ if not context.tensors:
            raise LoweringError("only a kernel has scan(); use range()")
        case "range" | "scan", [_] | [_, _] | [_, _, _]:
            bounds = arguments if arguments[1:] else [Literal(0), *arguments]
            kind = values.Scan if name == "scan" else Range
            return _checked(arithmetic, kind(*bounds))
        case "len", [Range() as over] if sequences.constant_range(over) is None:
            trips = trip_counts.trip_count(*grids.bounds(arithmetic, over))
            return arithmetic.apply(builtins.MAX, trips, Literal(0))
        case "len", [sequence]:
            return sequences.length(sequence)
        case "reversed", [Range(start, stop, step) as over] if (
            constant_integer(step) == 1
        ):
            last, end = (_before(arithmetic, bound) for bound in (stop, start))
            return type(over)(last, end, Literal(-1))
        case "reversed", [Range() as over] if (
            isinstance(over, values.Scan) or sequences.constant_range(over) is None
        ):
            return _reversed(arithmetic, over)
        case "reversed", [sequence]:
            return sequences.items(sequence)[::-1]
        case "enumerate", [sequence] | [sequence, Literal(int())]:
            first = constant_integer(arguments[-1]) or 0
            pairs = enumerate(sequences.items(sequence), first)
            return tuple((Literal(index), item) for index, item in pairs)
        case "zip", [_, *_]:
            return tuple(zip(*map(sequences.items, arguments), strict=False))
        case "tuple", [sequence]:
            return tuple(sequences.items(sequence))
        case "list", [sequence]:
            return lists.new(sequences.items(sequence))
    raise LoweringError(f"expected {(SPECIALS | UNRESERVED_SPECIALS)[name]}")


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


def _reversed(arithmetic: Arithmetic, over: Range) -> Range:
    start, stop, step = grids.bounds(arithmetic, over)
    trips = ir.maximum(trip_counts.trip_count(start, stop, step), 0)
    return type(over)(start + (trips - 1) * step, start - step, -step)


def _grid_axis(arithmetic: Arithmetic, axis: Value) -> ir.Group | Range:
    if isinstance(axis, ir.Group | Range):
        return axis
    if not arithmetic.default(axis).is_int:
        raise LoweringError(f"grid() takes sizes, not {describe(axis)}")
    return Range(Literal(0), axis)
