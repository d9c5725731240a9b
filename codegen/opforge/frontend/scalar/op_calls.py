"""Calls of the library's own ops: which overload, which dtype, which arguments."""

from __future__ import annotations

from opforge import ir
from opforge.frontend import binding, sized_lists
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.values import (
    ListArgument,
    Literal,
    LoweringError,
    Numeric,
    TextArgument,
    Value,
    describe,
    number,
)
from opforge.spec.declarations import BodyKind, Op, Promotion
from opforge.spec.diagnostics import Span
from opforge.spec.dtypes import DType
from opforge.spec.schema import Default, Kind, Parameter


def constant(value: Default) -> Value:
    """A default or a static value, as the body sees the argument."""
    if isinstance(value, tuple):
        return tuple(map(constant, value))
    if isinstance(value, bool):
        return ir.TRUE if value else ir.FALSE
    return Literal(value) if isinstance(value, int | float) else value


def bind(
    overloads: list[Op], arguments: list[Value], keywords: dict[str, Value]
) -> tuple[Op, dict[str, Value]]:
    """The first overload that takes the arguments, with them by name."""
    problem = (
        f"'{overloads[0].schema.name}' is a {overloads[0].kind.value} op, "
        "and code for single elements can call only pointwise ops"
    )
    for op in (op for op in overloads if op.kind is BodyKind.POINTWISE):
        parameters = op.schema.arguments
        defaults = {p.name: constant(p.default) for p in parameters if p.has_default}
        try:
            return op, binding.bind(parameters, defaults, arguments, keywords)
        except LoweringError as error:
            problem = f"{op.schema}: {error}"
    raise LoweringError(problem)


def dtype(caller: Arithmetic, op: Op, given: dict[str, Value]) -> DType:
    """The dtype that the call promotes to. Halves stay f32 where the op takes that."""
    tensors = [given[tensor.name] for tensor in op.schema.tensors]
    met = caller.common([number(value) for value in tensors if value is not None])
    if op.promotion is Promotion.INT_TO_FLOAT and not met.is_float:
        met = caller.real
    taken = op.types[0].dtypes
    if met not in taken and met is caller.dtype.compute:
        met, caller.builder.depends_on_half = caller.dtype, True
    if met not in taken:
        raise LoweringError(
            f"'{op.name}' takes {', '.join(map(str, taken))}, not {met}"
        )
    return met


def convert(callee: Arithmetic, op: Op, given: dict[str, Value]) -> dict[str, Value]:
    return {
        p.name: callee.name(_argument(callee, p, given[p.name]), p.name)
        for p in op.schema.arguments
    }


def _argument(callee: Arithmetic, parameter: Parameter, value: Value) -> Value:
    kind = parameter.kind
    if value is None and parameter.optional:
        return None
    if parameter.length:
        value = sized_lists.repeated(value, parameter.length)
    if parameter.is_list and isinstance(value, tuple):
        return tuple(_number(callee, parameter, item) for item in value)
    if parameter.is_list and isinstance(value, ListArgument):
        return value
    if kind is Kind.STR and isinstance(value, str | TextArgument):
        return value
    if parameter.is_list or kind is Kind.STR:
        raise _wrong(parameter, value)
    return _number(callee, parameter, value)


def _number(callee: Arithmetic, parameter: Parameter, value: Value) -> Value:
    if not isinstance(value, Numeric):
        raise _wrong(parameter, value)
    kind, is_float = parameter.kind, callee.default(value).is_float
    if kind is Kind.TENSOR:
        return callee.coerce(value, callee.dtype)
    if kind is Kind.FLOAT or (kind is Kind.SCALAR and callee.dtype.is_float):
        if isinstance(value, Literal):
            return Literal(float(value.value))
        return value if is_float else callee.coerce(value, callee.real)
    if is_float:
        raise _wrong(parameter, value)
    exact = {Kind.BOOL: DType.bool, Kind.SCALAR: callee.dtype}
    return callee.coerce(value, exact.get(kind, DType.i64))


def _wrong(parameter: Parameter, value: Value) -> LoweringError:
    wanted = f"{parameter.type_text} {parameter.name}"
    return LoweringError(f"cannot pass {describe(value)} for '{wanted}'")


def invoke(
    callee: Arithmetic, op: Op, values: dict[str, Value], kind: DType, span: Span
) -> tuple[ir.Expr, ...]:
    """Emits the call itself, in place of the op's body."""

    def scalar(value: Value) -> ir.Expr:
        numeric = number(value)
        keeps_digits = callee.default(numeric).is_float and not isinstance(
            value, ir.Expr
        )
        return (
            callee.coerce(numeric, DType.f64)
            if keeps_digits
            else callee.settle(numeric)
        )

    def operand(value: Value) -> ir.Operand:
        if isinstance(value, TextArgument | ListArgument):
            return ir.Forwarded(value.position)
        if isinstance(value, tuple):
            return tuple(map(scalar, value))
        return value if isinstance(value, str | None) else scalar(value)

    operands = tuple(operand(values[p.name]) for p in op.schema.arguments)
    results = tuple(ir.Var(op.schema.name, kind) for _ in op.schema.results)
    callee.builder.emit(ir.Invoke(op, callee.dtype, operands, results, span))
    return results
