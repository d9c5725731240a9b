"""The built-in functions, on tensors, numbers and lists."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from opforge.frontend.composite import calls, ir, sharing, subscripts, table, types
from opforge.frontend.composite.context import Context
from opforge.frontend.composite.conversions import element, length, mismatch, variable
from opforge.frontend.composite.objects import dtype
from opforge.frontend.composite.operators import binary, by_kind, choice, logical
from opforge.frontend.composite.records import Owner
from opforge.frontend.composite.types import BOOL, FLOAT, INT, SYMFLOAT, SYMINT, TENSOR
from opforge.frontend.values import LoweringError
from opforge.ir import builtins as scalar
from opforge.spec import dtypes
from opforge.spec.diagnostics import count
from opforge.spec.dtypes import DType

# Those whose derivative on tensors is the language's: runtime/torch/tensors/maths.h.
_WITH_RULES = (
    *("sqrt", "rsqrt", "exp", "expm1", "log", "log2", "log1p", "lgamma"),
    *("sigmoid", "tanh", "atan2"),
)
_IN_RUNTIME = "of::maths::NAME({*})"

Step = Callable[[ir.Expr, ir.Expr], ir.Expr]


def dtype_of(tensor: ir.Expr) -> ir.Expr:
    return ir.call("{0}.scalar_type()", types.DTYPE, tensor)


def call(context: Context, name: str, *values: ir.Expr) -> ir.Expr:
    converter = context.converter
    if name in ("min", "max") and values:
        items = values[0] if len(values) == 1 else ir.pack(*values)
        return _fold(context, partial(_extreme, context, name), items, None)
    if name in ("sum", "prod") and len(values) in (1, 2):
        node, unit = (ast.Add(), 0) if name == "sum" else (ast.Mult(), 1)
        start = values[1] if values[1:] else ir.constant(unit)
        return _fold(context, partial(binary, converter, node), values[0], start)
    builtin = scalar.FUNCTIONS.get(name)
    arity = builtin.arity if builtin else 2 if name == "pow" else 1
    if len(values) != arity:
        taken = count(arity, "argument")
        raise LoweringError(f"{name}() takes {taken}, not {len(values)}")
    if name == "pow":
        return binary(converter, ast.Pow(), *values)
    if name in dtypes.BY_NAME:
        return _cast(context, dtypes.BY_NAME[name], *values)
    if not builtin:
        return _of_one(context, name, *values)
    values = tuple(map(converter.tensor_or_number, values))
    if split := by_kind(converter, partial(call, context, name), *values):
        return split
    if any(value.type is TENSOR for value in values):
        return sharing.computed(_on_tensors(context, name, *values))
    return _on_numbers(context, builtin, *values)


def call_unreserved(
    context: Context, name: str, values: list[ir.Expr], keywords: dict[str, ir.Expr]
) -> ir.Expr:
    """On tensors, such a built-in is torch's function of its name."""
    is_on_tensors = any(v.type in types.TENSORS for v in (*values, *keywords.values()))
    is_plain = name in scalar.FUNCTIONS or name in dtypes.BY_NAME
    if is_plain and not keywords:
        return call(context, name, *values)
    if not is_on_tensors or name not in table.FUNCTIONS:
        raise LoweringError(f"{name}() takes these only in a kernel or a pointwise op")
    return calls.call_torch(
        context, calls.overloads(Owner.TORCH, name), values, keywords
    )


def _cast(context: Context, to: DType, value: ir.Expr) -> ir.Expr:
    if value.type in types.TENSORS:
        return calls.call_method(context, "to", value, dtype(to))
    if to is DType.bool:
        return context.converter.truth(value)
    if to not in (DType.i64, DType.f64):
        message = f"a number here is an i64 or an f64; only a tensor can be {to}"
        raise LoweringError(message)
    return _of_one(context, "float" if to.is_float else "int", value)


def _of_one(context: Context, name: str, value: ir.Expr) -> ir.Expr:
    converter = context.converter
    match name:
        case "len" if value.type in types.TENSORS:
            return ir.call("{0}.sym_size(0)", SYMINT, value)
        case "type" if value.type in types.TENSORS:
            return dtype_of(value)
        case "type":
            raise mismatch(value.type, "a tensor")
        case "is_int":
            kind = converter.expect(value, types.DTYPE)
            return ir.call("at::isIntegralType({0}, false)", BOOL, kind)
        case "int" | "float" if value.type not in types.NUMBERS:
            raise mismatch(value.type, "a number")
        case "int" if value.type in types.SCALARS:
            return ir.call("of::py::integer({0})", SYMINT, value)
        case "int":
            return call(context, "trunc", value)
        case "float":
            is_plain = value.type in (BOOL, INT, FLOAT)
            return converter.widen(value, FLOAT if is_plain else SYMFLOAT)
        case _ if not isinstance(value.type, types.Sequence):
            raise mismatch(value.type, "a list")
        case "len":
            return length(value)
        case "sorted":
            items = converter.as_list(value)
            if types.item_of(items.type) not in types.NUMBERS[1:]:
                raise mismatch(value.type, "a list of ints or of floats")
            value = ir.call("of::py::sorted({0})", items.type, items)
        case "all" | "any":
            step = partial(logical, converter, name == "all")
            return _fold(context, step, value, ir.constant(name == "all"))
    return sharing.copied(value, is_list=name != "tuple")


def _on_tensors(context: Context, name: str, *values: ir.Expr) -> ir.Expr:
    converter = context.converter
    if name == "fma":
        product = binary(converter, ast.Mult(), values[0], values[1])
        return binary(converter, ast.Add(), product, values[2])
    if any(value.type is not TENSOR for value in values):
        return _beside_number(context, name, *values)
    if name in table.FUNCTIONS:
        plain = calls.call_method(context, name, *values)
        return _by_rule(name, plain) if name in _WITH_RULES else plain
    if name == scalar.GRAD_AS.name:
        context.uses.detached |= ir.origins(*values)
    return ir.call(_IN_RUNTIME.replace("NAME", name), TENSOR, *values)


def _beside_number(context: Context, name: str, *values: ir.Expr) -> ir.Expr:
    """A number is not rounded to a half that it meets: the call is made in float32."""
    like = next(value for value in values if value.type is TENSOR)
    block: ir.Block = []
    held = ir.let(block, "tensor", like)
    wide = ir.let(block, "wide", ir.call("of::widened({0})", TENSOR, held))

    def as_tensor(number: ir.Expr) -> ir.Expr:
        exact = context.converter.widen(number, types.SCALAR)
        return ir.call("of::py::number_beside({*})", TENSOR, exact, wide)

    tensors = (wide if value is like else as_tensor(value) for value in values)
    result = _on_tensors(context, name, *tensors)
    return ir.inline(block, ir.call("of::py::narrowed({*})", TENSOR, result, held))


def _by_rule(name: str, plain: ir.Call) -> ir.Expr:
    """The same value, with the derivative of a built-in."""
    return replace(plain, spelling=_IN_RUNTIME.replace("NAME", name))


def _on_numbers(context: Context, builtin: scalar.Builtin, *values: ir.Expr) -> ir.Expr:
    converter, name, first = context.converter, builtin.name, values[0]
    if builtin in scalar.ROUNDINGS:
        if first.type in types.INTEGERS:
            return converter.widen(first, types.promote(first.type))
        exact = converter.widen(first, types.SCALAR)
        return ir.call(f"of::py::{name}({{0}})", SYMINT, exact)
    if name == "abs":
        block: ir.Block = []
        held = ir.let(block, "value", first)
        # `0 - x` is 0.0 for both zeros.
        is_negative = binary(converter, ast.LtE(), held, ir.constant(0))
        negated = binary(converter, ast.Sub(), ir.constant(0), held)
        return ir.inline(block, choice(converter, is_negative, negated, held))
    if name in ("sqrt", "rsqrt") and first.type in (SYMINT, SYMFLOAT, *types.SCALARS):
        exponent = ir.constant(0.5 if name == "sqrt" else -0.5)
        return binary(converter, ast.Pow(), first, exponent)
    found = converter.call(builtin.spellings[scalar.Target.HOST].f64, FLOAT, *values)
    return replace(found, type=BOOL) if builtin.is_predicate else found


def _extreme(context: Context, name: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    converter = context.converter
    a, b = converter.tensor_or_number(a), converter.tensor_or_number(b)
    if split := by_kind(converter, partial(_extreme, context, name), a, b):
        return split
    if TENSOR in (a.type, b.type):
        a, b = (a, b) if a.type is TENSOR else (b, a)
        clamp = "clamp_max" if name == "min" else "clamp_min"
        method = name if b.type is TENSOR else clamp
        return _by_rule(name, calls.call_method(context, method, a, b))
    met = types.promote(types.join(a.type, b.type))
    if met in (SYMINT, SYMFLOAT):
        return converter.call(f"{{0}}.{name}({{1}})", met, a, b)
    if met in types.SCALARS:
        return converter.call(f"of::py::scalar_{name}({{*}})", met, a, b)
    return converter.call(f"of::{name}<{{T}}>({{*}})", met, a, b)


def _fold(
    context: Context, step: Step, items: ir.Expr, start: ir.Expr | None
) -> ir.Expr:
    """Folds a sequence from the left. Without `start`, it must not be empty."""
    converter = context.converter
    if isinstance(items, ir.Pack) and items.items:
        return reduce(step, [start, *items.items] if start else items.items)
    if items.type in types.TENSORS:
        message = "expected a list; reduce a tensor with its method, as in x.sum()"
        raise LoweringError(message)
    block: ir.Block = []
    held, index = ir.let(block, "list", converter.as_list(items)), ir.Var("i", type=INT)
    start = start or subscripts.item(converter, held, ir.constant(0))
    total = variable("total", [start, step(start, element(held, index))])
    following = converter.widen(step(total, element(held, index)), total.type)
    block.append(ir.Let(total, converter.widen(start, total.type)))
    block.append(ir.Loop([ir.Assign(total, following)], index, length(held)))
    return ir.inline(block, total)
