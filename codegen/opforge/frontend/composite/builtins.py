"""The built-in functions, on tensors, numbers and lists."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from opforge.frontend.composite import (
    calls,
    ir,
    operators,
    sharing,
    subscripts,
    table,
    types,
)
from opforge.frontend.composite.context import Context
from opforge.frontend.composite.conversions import Converter, element, length, mismatch
from opforge.frontend.composite.types import (
    BOOL,
    DTYPE,
    FLOAT,
    INT,
    INTEGERS,
    SCALAR,
    SCALARS,
    SYMFLOAT,
    SYMINT,
    TENSOR,
    TENSORS,
    ListOf,
    TupleOf,
)
from opforge.frontend.values import LoweringError
from opforge.ir import builtins as scalar
from opforge.spec import dtypes
from opforge.spec.diagnostics import count
from opforge.spec.dtypes import DType

_SCALAR_TYPES = {
    DType.bool: "Bool",
    DType.u8: "Byte",
    DType.i8: "Char",
    DType.i16: "Short",
    DType.i32: "Int",
    DType.i64: "Long",
    DType.f16: "Half",
    DType.bf16: "BFloat16",
    DType.f32: "Float",
    DType.f64: "Double",
}
_OF_ONE = (
    "len",
    "list",
    "tuple",
    "sorted",
    "all",
    "any",
    "int",
    "float",
    "is_int",
    "type",
)

# Those whose derivative on tensors is the language's: runtime/torch/tensors/maths.h.
_WITH_RULES = (
    *("sqrt", "rsqrt", "exp", "expm1", "log", "log2", "log1p", "lgamma"),
    *("sigmoid", "tanh", "atan2"),
)

Step = Callable[[ir.Expr, ir.Expr], ir.Expr]


def dtype(which: DType) -> ir.Expr:
    return ir.call(f"at::k{_SCALAR_TYPES[which]}", DTYPE)


def call(context: Context, name: str, values: list[ir.Expr]) -> ir.Expr:
    converter = context.converter
    if name in ("min", "max") and values:
        items = values[0] if len(values) == 1 else ir.pack(*values)
        return _reduce(converter, items, lambda a, b: _extreme(context, name, a, b))
    if name in ("sum", "prod") and len(values) in (1, 2):
        node, start = (ast.Add(), 0) if name == "sum" else (ast.Mult(), 1)
        return _reduce(
            converter,
            values[0],
            lambda a, b: operators.binary(converter, node, a, b),
            values[1] if values[1:] else ir.constant(start),
        )
    builtin = scalar.FUNCTIONS.get(name)
    arity = builtin.arity if builtin else 2 if name == "pow" else 1
    if len(values) != arity:
        raise LoweringError(
            f"{name}() takes {count(arity, 'argument')}, not {len(values)}"
        )
    if name == "pow":
        return operators.binary(converter, ast.Pow(), *values)
    if builtin:
        values = [converter.tensor_or_number(value) for value in values]
        if split := operators.by_kind(converter, values, partial(call, context, name)):
            return split
        if any(value.type is TENSOR for value in values):
            return sharing.computed(_on_tensors(context, builtin, values))
        return _on_numbers(converter, builtin, values)
    if name in _OF_ONE:
        return _of_one(context, name, values[0])
    return cast(context, dtypes.BY_NAME[name], values[0])


def cast(context: Context, to: DType, value: ir.Expr) -> ir.Expr:
    converter = context.converter
    if value.type in TENSORS:
        return calls.call_method(context, "to", value, dtype(to))
    if to is DType.bool:
        return converter.truth(value)
    if to not in (DType.i64, DType.f64):
        raise LoweringError(
            f"a number here is an i64 or an f64; only a tensor can be {to}"
        )
    return _of_one(context, "float" if to.is_float else "int", value)


def _of_one(context: Context, name: str, value: ir.Expr) -> ir.Expr:
    converter = context.converter
    match name, value:
        case "len", _ if value.type in TENSORS:
            return ir.call("{0}.sym_size(0)", SYMINT, value)
        case "type", _ if value.type in TENSORS:
            return ir.call("{0}.scalar_type()", DTYPE, value)
        case "type", _:
            raise mismatch(value.type, "a tensor")
        case "is_int", _:
            kind = converter.expect(value, DTYPE)
            return ir.call("at::isIntegralType({0}, false)", BOOL, kind)
        case "int" | "float", _ if value.type not in types.NUMBERS:
            raise mismatch(value.type, "a number")
        case "int", _ if value.type in SCALARS:
            return ir.call("of::py::integer({0})", SYMINT, value)
        case "int", _:
            return _on_numbers(converter, scalar.FUNCTIONS["trunc"], [value])
        case "float", _:
            is_plain = value.type in (BOOL, INT, FLOAT)
            return converter.widen(value, FLOAT if is_plain else SYMFLOAT)
        case _ if not isinstance(value.type, ListOf | TupleOf):
            raise mismatch(value.type, "a list")
        case "len", _:
            return length(value)
        case "sorted", _:
            items, kind_of_item = converter.as_list(value)
            if kind_of_item not in types.NUMBERS[1:]:
                raise mismatch(value.type, "a list of ints or of floats")
            ordered = ir.call("of::py::sorted({0})", items.type, items)
            return sharing.copied(ordered, is_list=True)
        case "all" | "any", _:
            spelling = "{0} && {1}" if name == "all" else "{0} || {1}"
            return _reduce(
                converter,
                value,
                lambda a, b: ir.call(spelling, BOOL, a, converter.truth(b)),
                ir.constant(name == "all"),
            )
    return sharing.copied(value, is_list=name == "list")


def _on_tensors(
    context: Context, builtin: scalar.Builtin, values: list[ir.Expr]
) -> ir.Expr:
    converter = context.converter
    if builtin.name == "fma":
        product = operators.binary(converter, ast.Mult(), values[0], values[1])
        return operators.binary(converter, ast.Add(), product, values[2])
    like = next(value for value in values if value.type is TENSOR)
    if all(value.type is TENSOR for value in values):
        return _of_tensors(context, builtin, values)
    # A number is not rounded to a half that it meets: the call is made in float32.
    block: ir.Block = []
    held = ir.let(block, "tensor", like)
    wide = ir.let(block, "wide", ir.call("of::widened({0})", TENSOR, held))
    beside = "of::py::number_beside({0}, {1})"
    tensors = [
        wide if v is like else ir.call(beside, TENSOR, converter.widen(v, SCALAR), wide)
        for v in values
    ]
    result = _of_tensors(context, builtin, tensors)
    return ir.inline(block, ir.call("of::py::narrowed({0}, {1})", TENSOR, result, held))


def _of_tensors(
    context: Context, builtin: scalar.Builtin, tensors: list[ir.Expr]
) -> ir.Expr:
    if builtin.name in _WITH_RULES:
        return _by_rule(context, builtin.name, builtin.name, tensors)
    if builtin.name in table.FUNCTIONS:
        return calls.call_method(context, builtin.name, *tensors)
    if builtin is scalar.GRAD_AS:
        context.uses.detached |= ir.origins(*tensors)
    return ir.call(_in_runtime(builtin.name, len(tensors)), TENSOR, *tensors)


def _by_rule(
    context: Context, name: str, method: str, values: list[ir.Expr]
) -> ir.Expr:
    """The value of a tensor's method, with the derivative of a built-in."""
    plain = calls.call_method(context, method, *values)
    assert isinstance(plain, ir.Call)
    return replace(plain, spelling=_in_runtime(name, len(values)))


def _in_runtime(name: str, arity: int) -> str:
    operands = ", ".join(f"{{{position}}}" for position in range(arity))
    return f"of::maths::{name}({operands})"


def _on_numbers(
    converter: Converter, builtin: scalar.Builtin, values: list[ir.Expr]
) -> ir.Expr:
    name, first = builtin.name, values[0]
    if builtin in scalar.ROUNDINGS:
        if first.type in INTEGERS:
            return converter.widen(first, types.join(first.type, INT))
        return ir.call(f"of::py::{name}({{0}})", SYMINT, converter.widen(first, SCALAR))
    if name == "abs":
        block: ir.Block = []
        held = ir.let(block, "value", first)
        # `0 - x` is 0.0 for both zeros.
        is_negative = operators.binary(converter, ast.LtE(), held, ir.constant(0))
        negated = operators.binary(converter, ast.Sub(), ir.constant(0), held)
        return ir.inline(block, operators.choice(converter, is_negative, negated, held))
    if name in ("sqrt", "rsqrt") and first.type in (SYMINT, SYMFLOAT, *SCALARS):
        exponent = ir.constant(0.5 if name == "sqrt" else -0.5)
        return operators.binary(converter, ast.Pow(), first, exponent)
    return ir.call(
        builtin.spellings[scalar.Target.HOST].f64,
        BOOL if builtin.is_predicate else FLOAT,
        *(converter.widen(value, FLOAT) for value in values),
    )


def _extreme(context: Context, name: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    converter = context.converter
    a, b = converter.tensor_or_number(a), converter.tensor_or_number(b)
    if split := operators.by_kind(
        converter, [a, b], lambda v: _extreme(context, name, *v)
    ):
        return split
    if a.type is TENSOR and b.type is TENSOR:
        return _by_rule(context, name, name, [a, b])
    if TENSOR in (a.type, b.type):
        clamp = "clamp_max" if name == "min" else "clamp_min"
        return _by_rule(context, name, clamp, [a, b] if a.type is TENSOR else [b, a])
    met = types.promote(types.join(a.type, b.type))
    spelling = f"of::{name}<{{T}}>({{0}}, {{1}})"
    if met in (SYMINT, SYMFLOAT):
        spelling = f"{{0}}.{name}({{1}})"
    elif met in SCALARS:
        spelling = f"of::py::scalar_{name}({{0}}, {{1}})"
    return ir.call(spelling, met, converter.widen(a, met), converter.widen(b, met))


def _reduce(
    converter: Converter, items: ir.Expr, step: Step, start: ir.Expr | None = None
) -> ir.Expr:
    """Folds a sequence from the left. Without `start`, it must not be empty."""
    if isinstance(items, ir.Pack) and items.items:
        first, *others = [start, *items.items] if start else items.items
        for other in others:
            first = step(first, other)
        return first
    if items.type in TENSORS:
        raise LoweringError(
            "expected a list; reduce a tensor with its method, as in x.sum()"
        )
    block: ir.Block = []
    held = ir.let(block, "list", converter.as_list(items)[0])
    start = start or subscripts.item(converter, held, ir.constant(0))
    index = ir.Var("i", INT)
    first_step = step(start, element(held, index))
    kind = types.join(start.type, first_step.type)
    shared = sharing.joined([start, first_step], kind)
    total = ir.Var("total", kind, ir.origins(start, first_step), True, shared)
    following = converter.widen(step(total, element(held, index)), kind)
    block.append(ir.Let(total, converter.widen(start, kind)))
    block.append(ir.Loop([ir.Assign(total, following)], index, length(held)))
    return ir.inline(block, total)
