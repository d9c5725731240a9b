"""Python's operators, on tensors, numbers and lists."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from opforge.frontend.composite import ir, sharing, types
from opforge.frontend.composite.conversions import Converter, mismatch, unpacked
from opforge.frontend.composite.sharing import MAY_BE_NUMBER
from opforge.frontend.composite.types import BOOL, INT, SYMFLOAT, SYMINT, TENSOR, Type
from opforge.frontend.values import LoweringError
from opforge.spec import limits


@dataclass(frozen=True)
class _Operator:
    symbol: str
    fold: Callable[[Any, Any], Any]
    method: str
    """The tensor's method."""
    reflected: str = "{1}.NAME({0})"
    """The spelling for a number on the left of a tensor. NAME is the method's."""


_FUNCTION, _PROMOTED = "at::NAME({0}, {1})", "of::py::as_tensor({0}).NAME({1})"
_BINARY: dict[type[ast.AST], _Operator] = {
    ast.Add: _Operator("+", operator.add, "add"),
    ast.Sub: _Operator("-", operator.sub, "sub", "at::rsub({1}, {0})"),
    ast.Mult: _Operator("*", operator.mul, "mul"),
    ast.Div: _Operator("/", operator.truediv, "div", "{1}.reciprocal().mul({0})"),
    ast.FloorDiv: _Operator("//", operator.floordiv, "floor_divide", _PROMOTED),
    ast.Mod: _Operator("%", operator.mod, "remainder", _FUNCTION),
    ast.Pow: _Operator("**", operator.pow, "pow", _FUNCTION),
    ast.MatMult: _Operator("@", operator.matmul, "matmul", ""),
    ast.BitAnd: _Operator("&", operator.and_, "bitwise_and"),
    ast.BitOr: _Operator("|", operator.or_, "bitwise_or"),
    ast.BitXor: _Operator("^", operator.xor, "bitwise_xor"),
    ast.LShift: _Operator("<<", operator.lshift, "bitwise_left_shift", _FUNCTION),
    ast.RShift: _Operator(">>", operator.rshift, "bitwise_right_shift", _FUNCTION),
    ast.Eq: _Operator("==", operator.eq, "eq"),
    ast.NotEq: _Operator("!=", operator.ne, "ne"),
    ast.Lt: _Operator("<", operator.lt, "lt", "{1}.gt({0})"),
    ast.LtE: _Operator("<=", operator.le, "le", "{1}.ge({0})"),
    ast.Gt: _Operator(">", operator.gt, "gt", "{1}.lt({0})"),
    ast.GtE: _Operator(">=", operator.ge, "ge", "{1}.le({0})"),
}
# For numbers, the functions of runtime/torch/tensors/python.h.
_NAMES = {
    **{"+": "add", "-": "subtract", "*": "multiply", "//": "floor_divide"},
    **{"%": "modulo", "**": "power", "<<": "shift_left", ">>": "shift_right"},
}


def binary(converter: Converter, node: ast.AST, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """An arithmetic operator or a comparison, other than `is` and `in`."""
    op = _BINARY[type(node)]
    if known := folded(node, a, b):
        return fitting(known)
    if split := by_kind(converter, partial(binary, converter, node), a, b):
        return split
    if a.type in types.TENSORS or b.type in types.TENSORS:
        return sharing.computed(_on_tensors(converter, op, a, b))
    if isinstance(node, ast.cmpop):
        return _compare(converter, op, a, b)
    if a.type in types.NUMBERS and b.type in types.NUMBERS and op.symbol != "@":
        return _on_numbers(converter, op, a, b)
    lists = [value for value in (a, b) if isinstance(value.type, types.Sequence)]
    is_list = any(map(sharing.own, lists))
    if op.symbol == "+" and len(lists) == 2:
        twice = sharing.repeated(map(sharing.of_items, lists))
        return sharing.copied(concatenate(converter, a, b), is_list, twice)
    if op.symbol == "*" and len(lists) == 1:
        items = converter.as_list(lists[0])
        times = converter.expect(b if lists[0] is a else a, INT)
        longer = ir.call("of::py::repeat({*})", items.type, items, times)
        return sharing.copied(longer, is_list, sharing.hidden(sharing.of_items(items)))
    raise _unsupported(op, a, b)


def in_place(converter: Converter, node: ast.AST, a: ir.Expr, b: ir.Expr) -> ir.Call:
    """`a += b`, as the method that writes to the tensor `a`."""
    op, b = _BINARY[type(node)], converter.tensor_or_number(b)
    if not op.reflected:
        raise LoweringError("'@=' cannot write in place; use a.copy_(a @ b)")
    b = b if b.type is TENSOR else converter.widen(b, types.SCALAR)
    return ir.call(f"{{0}}.{op.method}_({{1}})", TENSOR, a, b)


def by_kind(
    converter: Converter, apply: Callable[..., ir.Expr], *values: ir.Expr
) -> ir.Expr | None:
    """Applies a function to values that may all be numbers, such as `1 if c else x`.

    torch would take `0.1 * 1` to float32, if the 1 stood in for a tensor.
    """
    tensors = [at for at, value in enumerate(values) if value.type in types.TENSORS]
    if not tensors or any(MAY_BE_NUMBER not in values[at].shares for at in tensors):
        return None
    block: ir.Block = []
    held = [ir.let(block, "value", value) for value in values]
    numbers, whole = list(held), list(held)
    for at in tensors:
        numbers[at] = ir.call("of::py::as_number({0})", types.SCALAR, held[at])
        whole[at] = sharing.having(held[at], held[at].shares - {MAY_BE_NUMBER})
    of_tensors = apply(*whole)
    try:
        of_numbers = apply(*numbers)
    except LoweringError:
        return ir.inline(block, of_tensors)
    tests = " && ".join(f"of::py::is_number({{{at}}})" for at in tensors)
    are_numbers = ir.call(tests, BOOL, *held)
    return ir.inline(block, choice(converter, are_numbers, of_numbers, of_tensors))


def _unsupported(op: _Operator, a: ir.Expr, b: ir.Expr) -> LoweringError:
    operands = f"{types.describe(a.type)} and {types.describe(b.type)}"
    is_optional = isinstance(a.type, types.Maybe) or isinstance(b.type, types.Maybe)
    hint = "; test it with 'is None' first" if is_optional else ""
    return LoweringError(f"'{op.symbol}' does not apply to {operands}{hint}")


def folded(node: ast.AST, a: ir.Expr, b: ir.Expr) -> ir.Const | None:
    """Arithmetic on literals has no limit of 64 bits, so `2**63 - 1` can be written."""
    if not isinstance(a, ir.Const) or not isinstance(b, ir.Const):
        return None
    op = _BINARY[type(node)]
    if op.symbol in ("*", "%") and types.STR in (a.type, b.type):
        return None
    if isinstance(a.value, int) and isinstance(b.value, int):
        bits, count = a.value.bit_length(), b.value
        grown = {"**": bits * count, "<<": bits + count, "*": bits + count.bit_length()}
        if grown.get(op.symbol, 0) > limits.MAX_LITERAL_BITS:
            return None
    # What fails here is left to fail, if it is ever reached, at run time.
    with suppress(ArithmeticError, TypeError, ValueError):
        if not isinstance(value := op.fold(a.value, b.value), complex):
            return ir.constant(value)
    return None


def fitting(value: ir.Expr) -> ir.Expr:
    match value:
        case ir.Const(int(number)) if not -(2**63) <= number < 2**63:
            shown = number if number.bit_length() < 200 else "this number"
            raise LoweringError(f"{shown} does not fit in 64 bits")
    return value


def _is_at_least(value: ir.Expr, lowest: int) -> bool:
    number = value.value if isinstance(value, ir.Const) else None
    return isinstance(number, int | float) and number >= lowest


def _on_tensors(converter: Converter, op: _Operator, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    taken = types.TENSORS + types.NUMBERS if op.reflected else types.TENSORS
    if a.type not in taken or b.type not in taken:
        raise _unsupported(op, a, b)
    spelling = "{0}.NAME({1})" if a.type in types.TENSORS else op.reflected
    # The slope of `x ** 2` is finite wherever x is, and so needs no guard.
    if op.symbol == "**" and a.type in types.TENSORS and not _is_at_least(b, 1):
        spelling = "of::maths::pow({0}, {1})"
    kinds = (TENSOR if v.type in types.TENSORS else types.SCALAR for v in (a, b))
    a, b = map(converter.widen, (a, b), kinds)
    result = ir.call(spelling.replace("NAME", op.method), TENSOR, a, b)
    if op.symbol == "**" or (op.symbol == "/" and b.type is TENSOR):
        result.origins |= {ir.STEEP}
    return result


def _infix(
    converter: Converter, symbol: str, met: Type, a: ir.Expr, b: ir.Expr
) -> ir.Call:
    """C++ mixes a SymInt with a plain integer by itself."""
    kinds = (INT if (v.type, met) == (INT, SYMINT) else met for v in (a, b))
    return ir.call(f"{{0}} {symbol} {{1}}", met, *map(converter.widen, (a, b), kinds))


def _on_numbers(converter: Converter, op: _Operator, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    def apply(spelling: str, kind: Type) -> ir.Expr:
        return converter.call(spelling, kind, a, b)

    met, name = types.promote(a.type, b.type), _NAMES.get(op.symbol)
    real = types.FLOAT if met in (INT, types.FLOAT) else SYMFLOAT
    checked = f"of::py::{name}({{op}}, {{*}})"
    if op.symbol == "**" and met in types.INTEGERS and not _is_at_least(b, 0):
        met = real if isinstance(b, ir.Const) else types.POWER
    match op.symbol:
        case "+" | "-" | "*" | "//" | "%" | "**" if met in types.SCALARS:
            return apply(f"of::py::scalar_{name}({{op}}, {{*}})", met)
        case "+" | "-" | "*" if met in types.INTEGERS:
            integers = (converter.widen(v, types.promote(v.type)) for v in (a, b))
            return ir.call(checked, met, *integers)
        case "+" | "-" | "*" | "/":
            return _infix(converter, op.symbol, real, a, b)
        case "//" | "%" if met in types.INTEGERS:
            return converter.widen(apply(checked, SYMINT), met)
        case "//" | "%":
            name = "floor_divide" if op.symbol == "//" else "floor_modulo"
            return apply(f"of::{name}<double>({{*}})", types.FLOAT)
        case "**" if met in types.INTEGERS:
            base, count = converter.widen(a, SYMINT), converter.widen(b, INT)
            raised = ir.call("of::py::integer_power({op}, {*})", SYMINT, base, count)
            return converter.widen(raised, met)
        case "**":
            return converter.widen(apply("of::py::power({*})", SYMFLOAT), real)
        case _ if met not in (*types.INTEGERS, types.POWER):
            raise _unsupported(op, a, b)
        case "<<" | ">>":
            return apply(checked, INT)
    kind = BOOL if a.type is b.type is BOOL else INT
    return apply(f"{{T}}({{0}} {op.symbol} {{1}})", kind)


def _comparable(kind: Type) -> Type:
    """The type in which values are compared. A Scalar has no operators of its own."""
    match kind:
        case types.ListOf(inner) | types.Maybe(inner):
            return type(kind)(_comparable(inner))
        case types.TupleOf(items):
            return types.TupleOf(tuple(map(_comparable, items)))
        case types.TENSOR | types.DESCRIBED:
            message = "tensors inside a list or an optional value cannot be compared"
            raise LoweringError(message)
    return SYMFLOAT if kind in types.SCALARS else kind


def _compare(converter: Converter, op: _Operator, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if a.type in types.NUMBERS and b.type in types.NUMBERS:
        if (met := types.promote(a.type, b.type)) in types.SCALARS:
            test = f"[](auto a, auto b) {{ return a {op.symbol} b; }}"
            spelling = f"of::py::combine({{*}}, {test}).toBool()"
            return replace(converter.call(spelling, types.SCALAR, a, b), type=BOOL)
    elif op.symbol not in ("==", "!="):
        raise _unsupported(op, a, b)
    else:
        try:
            met = types.join(a.type, b.type)
        except LoweringError:
            raise _unsupported(op, a, b) from None
    return replace(_infix(converter, op.symbol, _comparable(met), a, b), type=BOOL)


def contains(converter: Converter, item: ir.Expr, items: ir.Expr) -> ir.Expr:
    if not isinstance(items.type, types.Sequence):
        raise mismatch(items.type, "a list after 'in'")
    met = _comparable(types.join(item.type, *items.type.items))
    operands = converter.widen(items, types.ListOf(met)), converter.widen(item, met)
    return ir.call("of::py::contains({*})", BOOL, *operands)


def concatenate(converter: Converter, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if isinstance(a.type, types.TupleOf) and isinstance(b.type, types.TupleOf):
        block: ir.Block = []
        return ir.inline(block, ir.pack(*unpacked(block, a), *unpacked(block, b)))
    return converter.call("of::py::concatenate({*})", types.join(a.type, b.type), a, b)


def logical(converter: Converter, is_and: bool, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    spelling = "{0} && {1}" if is_and else "{0} || {1}"
    return ir.call(spelling, BOOL, converter.truth(a), converter.truth(b))


def negation(condition: ir.Expr) -> ir.Expr:
    match condition:
        case ir.Const(known):
            return ir.constant(not known)
        case ir.Call("!{0}", (inner,)):
            return inner
    return ir.call("!{0}", BOOL, condition)


def unary(converter: Converter, node: ast.unaryop, value: ir.Expr) -> ir.Expr:
    match node, value:
        case ast.USub(), ir.Const(int(number)):
            return ir.constant(-number)
    value = converter.tensor_or_number(fitting(value))
    if isinstance(node, ast.UAdd):
        return converter.widen(value, INT) if value.type is BOOL else value
    if split := by_kind(converter, partial(unary, converter, node), value):
        return split
    if value.type is TENSOR:
        method = "neg" if isinstance(node, ast.USub) else "bitwise_not"
        return sharing.computed(ir.call(f"{{0}}.{method}()", TENSOR, value))
    if isinstance(node, ast.USub):
        return binary(converter, ast.Mult(), ir.constant(-1), value)
    integer = converter.expect(value, SYMINT)
    return binary(converter, ast.Sub(), ir.constant(-1), integer)


def choice(converter: Converter, condition: ir.Expr, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    met = types.join(a.type, b.type)
    a, b = converter.widen(a, met), converter.widen(b, met)
    # Between two literals, C++ would choose an int, or a pointer to characters.
    is_literal = isinstance(a, ir.Const) and isinstance(b, ir.Const)
    spelling = "{T}({0} ? {1} : {2})" if is_literal else "{0} ? {1} : {2}"
    return ir.call(spelling, met, condition, a, b)
