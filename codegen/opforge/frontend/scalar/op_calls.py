"""Calls of the library's own ops: which overload, which dtype, which arguments."""

from __future__ import annotations

from opforge import ir
from opforge.frontend import binding, values
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.values import Literal, LoweringError, Numeric, Value, number
from opforge.spec.declarations import BodyKind, Op, Promotion
from opforge.spec.diagnostics import Span
from opforge.spec.dtypes import DType
from opforge.spec.schema import Kind, Parameter


def bind(
    overloads: list[Op], arguments: list[Value], keywords: dict[str, Value]
) -> tuple[Op, dict[str, Value]]:
    """The first overload that takes the arguments, with them by name."""
    problem = (
        f"'{overloads[0].schema.name}' is a {overloads[0].kind.value} op, "
        "and code for single elements can call only pointwise ops"
    )
    for op in (op for op in overloads if op.kind is BodyKind.POINTWISE):
        if op.schema.written or op.public.declared:
            problem = (
                f"'{op.name}' writes to its arguments or declares dtypes, so code for "
                "single elements cannot call it; move what they share into a helper"
            )
            continue
        taken = op.public.schema.arguments
        defaults = {p.name: values.constant(p.default) for p in taken if p.has_default}
        try:
            return op, binding.bind(taken, defaults, arguments, keywords)
        except LoweringError as error:
            problem = f"{op.public.schema}: {error}"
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
        listed = ", ".join(map(str, taken))
        raise LoweringError(f"'{op.name}' takes {listed}, not {met}")
    return met


def convert(callee: Arithmetic, parameter: Parameter, value: Value) -> Value:
    """An argument, as the op's body sees it."""
    if parameter.length and isinstance(value, Numeric):
        value = (value,)
    match value:
        case None if parameter.optional:
            return None
        case values.ListArgument() if parameter.is_list:
            return value
        case str() | values.TextArgument() if parameter.kind is Kind.STR:
            return value
        case tuple() if parameter.is_list:
            # Where a length is stated, as in `int[2]`, one item stands for all.
            times = parameter.length if parameter.length and len(value) == 1 else 1
            return tuple(_number(callee, parameter, item) for item in value * times)
    if parameter.is_list or parameter.kind is Kind.STR:
        raise _wrong(parameter, value)
    return _number(callee, parameter, value)


def _number(callee: Arithmetic, parameter: Parameter, value: Value) -> Value:
    if not isinstance(value, Numeric):
        raise _wrong(parameter, value)
    kind, is_float = parameter.kind, callee.is_float(value)
    if kind is Kind.FLOAT or (kind is Kind.SCALAR and callee.dtype.is_float):
        if isinstance(value, Literal):
            return Literal(float(value.value))
        return value if is_float else callee.coerce(value, callee.real)
    if is_float and kind is not Kind.TENSOR:
        raise _wrong(parameter, value)
    if kind in (Kind.TENSOR, Kind.SCALAR):
        return callee.coerce(value, callee.dtype)
    return callee.coerce(value, DType.bool if kind is Kind.BOOL else DType.i64)


def _wrong(parameter: Parameter, value: Value) -> LoweringError:
    wanted = f"{parameter.type_text} {parameter.name}"
    return LoweringError(f"cannot pass {values.describe(value)} for '{wanted}'")


def invoke(
    callee: Arithmetic, op: Op, given: dict[str, Value], span: Span
) -> tuple[ir.Expr, ...]:
    """Emits the call itself, in place of the op's body."""

    def scalar(value: Value) -> ir.Expr:
        if callee.is_float(value) and not isinstance(value, ir.Expr):
            return callee.coerce(value, DType.f64)  # It keeps every digit.
        return callee.settle(value)

    def operand(value: Value) -> ir.Operand:
        if isinstance(value, values.TextArgument | values.ListArgument):
            return ir.Forwarded(value.position)
        if isinstance(value, tuple):
            return tuple(map(scalar, value))
        return value if isinstance(value, str | None) else scalar(value)

    operands = tuple(operand(given[p.name]) for p in op.schema.arguments)
    kind = op.result_dtype(callee.dtype).compute
    results = tuple(ir.Var(op.schema.name, kind) for _ in op.schema.results)
    callee.builder.emit(ir.Invoke(op, callee.dtype, operands, results, span))
    return results
