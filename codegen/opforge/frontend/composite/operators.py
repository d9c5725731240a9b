"""Python's operators, on tensors, numbers and lists."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from opforge.frontend.composite import ir, sharing, types
from opforge.frontend.composite.conversions import Converter, mismatch, unpacked
from opforge.frontend.composite.types import (
    BOOL,
    FLOAT,
    INT,
    INTEGERS,
    NUMBERS,
    POWER,
    SCALAR,
    SCALARS,
    SYMFLOAT,
    SYMINT,
    TENSOR,
    TENSORS,
    ListOf,
    Maybe,
    TupleOf,
    Type,
    describe,
)
from opforge.frontend.values import LoweringError
from opforge.spec import limits


@dataclass(frozen=True)
class _Operator:
    symbol: str
    fold: Callable[[Any, Any], Any]
    method: str
    """The tensor's method."""
    reflected: str = ""
    """The spelling for a number on the left of a tensor."""


def _promoted(method: str) -> str:
    return f"of::py::as_tensor({{0}}).{method}({{1}})"


_BINARY: dict[type[ast.AST], _Operator] = {
    ast.Add: _Operator("+", operator.add, "add", "{1}.add({0})"),
    ast.Sub: _Operator("-", operator.sub, "sub", "at::rsub({1}, {0})"),
    ast.Mult: _Operator("*", operator.mul, "mul", "{1}.mul({0})"),
    ast.Div: _Operator("/", operator.truediv, "div", "{1}.reciprocal().mul({0})"),
    ast.FloorDiv: _Operator(
        "//", operator.floordiv, "floor_divide", _promoted("floor_divide")
    ),
    ast.Mod: _Operator("%", operator.mod, "remainder", "at::remainder({0}, {1})"),
    ast.Pow: _Operator("**", operator.pow, "pow", "at::pow({0}, {1})"),
    ast.MatMult: _Operator("@", operator.matmul, "matmul"),
    ast.BitAnd: _Operator("&", operator.and_, "bitwise_and", "{1}.bitwise_and({0})"),
    ast.BitOr: _Operator("|", operator.or_, "bitwise_or", "{1}.bitwise_or({0})"),
    ast.BitXor: _Operator("^", operator.xor, "bitwise_xor", "{1}.bitwise_xor({0})"),
    ast.LShift: _Operator(
        "<<", operator.lshift, "bitwise_left_shift", "at::bitwise_left_shift({0}, {1})"
    ),
    ast.RShift: _Operator(
        ">>",
        operator.rshift,
        "bitwise_right_shift",
        "at::bitwise_right_shift({0}, {1})",
    ),
    ast.Eq: _Operator("==", operator.eq, "eq", "{1}.eq({0})"),
    ast.NotEq: _Operator("!=", operator.ne, "ne", "{1}.ne({0})"),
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
_SEQUENCES = (ListOf, TupleOf)


def binary(converter: Converter, node: ast.AST, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """An arithmetic operator or a comparison, other than `is` and `in`."""
    op = _BINARY[type(node)]
    if known := folded(node, a, b):
        return fitting(known)
    if split := by_kind(converter, [a, b], lambda pair: binary(converter, node, *pair)):
        return split
    if a.type in TENSORS or b.type in TENSORS:
        return sharing.computed(_on_tensors(converter, op, a, b))
    if isinstance(node, ast.cmpop):
        return _compare(converter, op, a, b)
    if a.type in NUMBERS and b.type in NUMBERS and op.symbol != "@":
        return _on_numbers(converter, op, a, b)
    lists = [value for value in (a, b) if isinstance(value.type, _SEQUENCES)]
    is_list = any(map(sharing.own, lists))
    if op.symbol == "+" and len(lists) == 2:
        twice = sharing.repeated(ir.shares(v) - sharing.own(v) for v in lists)
        return sharing.copied(concatenate(converter, a, b), is_list, twice)
    if op.symbol == "*" and len(lists) == 1:
        items, _ = converter.as_list(lists[0])
        times = converter.expect(b if lists[0] is a else a, INT)
        longer = ir.call("of::py::repeat({0}, {1})", items.type, items, times)
        twice = sharing.hidden(ir.shares(items) - sharing.own(items))
        return sharing.copied(longer, is_list, twice)
    raise _unsupported(op, a, b)


def by_kind(
    converter: Converter,
    values: list[ir.Expr],
    apply: Callable[[list[ir.Expr]], ir.Expr],
) -> ir.Expr | None:
    """Applies a function to values that may all be numbers, such as `1 if c else x`.

    torch would take `0.1 * 1` to float32, if the 1 stood in for a tensor.
    """
    tensors = [at for at, value in enumerate(values) if value.type in TENSORS]
    if not tensors or any(
        sharing.MAY_BE_NUMBER not in ir.shares(values[at]) for at in tensors
    ):
        return None
    block: ir.Block = []
    held = [ir.let(block, "value", value) for value in values]
    numbers, whole = list(held), list(held)
    for at in tensors:
        numbers[at] = ir.call("of::py::as_number({0})", SCALAR, held[at])
        whole[at] = ir.sharing(held[at], ir.shares(held[at]) - {sharing.MAY_BE_NUMBER})
    of_tensors = apply(whole)
    try:
        of_numbers = apply(numbers)
    except LoweringError:
        return ir.inline(block, of_tensors)
    tests = " && ".join(f"of::py::is_number({{{at}}})" for at in tensors)
    are_numbers = ir.call(tests, BOOL, *held)
    return ir.inline(block, choice(converter, are_numbers, of_numbers, of_tensors))


def _unsupported(op: _Operator, a: ir.Expr, b: ir.Expr) -> LoweringError:
    optional = isinstance(a.type, Maybe) or isinstance(b.type, Maybe)
    return LoweringError(
        f"'{op.symbol}' does not apply to {describe(a.type)} and {describe(b.type)}"
        + "; test it with 'is None' first" * optional
    )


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
        value = op.fold(a.value, b.value)
        if not isinstance(value, complex):
            return ir.constant(value)
    return None


def fitting(value: ir.Expr) -> ir.Expr:
    match value:
        case ir.Const(int(number)) if not -(2**63) <= number < 2**63:
            shown = number if number.bit_length() < 200 else "this number"
            raise LoweringError(f"{shown} does not fit in 64 bits")
    return value


def _on_tensors(converter: Converter, op: _Operator, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    taken = TENSORS + NUMBERS if op.reflected else TENSORS
    if a.type not in taken or b.type not in taken:
        raise _unsupported(op, a, b)
    # The slope of `x ** 2` is finite wherever x is, and so needs no guard.
    is_gentle = _is_at_least(b, 1)
    a, b = (converter.widen(v, TENSOR if v.type in TENSORS else SCALAR) for v in (a, b))
    spelling = f"{{0}}.{op.method}({{1}})" if a.type is TENSOR else op.reflected
    if op.symbol == "**" and a.type is TENSOR and not is_gentle:
        spelling = "of::maths::pow({0}, {1})"
    result = ir.call(spelling, TENSOR, a, b)
    is_steep = op.symbol == "**" or (op.symbol == "/" and b.type is TENSOR)
    return ir.steep(result) if is_steep else result


def _infix(
    converter: Converter, symbol: str, met: Type, a: ir.Expr, b: ir.Expr
) -> ir.Call:
    """C++ mixes a SymInt with a plain integer by itself."""
    a, b = (
        v if (v.type, met) == (INT, SYMINT) else converter.widen(v, met) for v in (a, b)
    )
    return ir.call(f"{{0}} {symbol} {{1}}", met, a, b)


def _on_numbers(converter: Converter, op: _Operator, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    def apply(spelling: str, kind: Type, *wanted: Type) -> ir.Expr:
        return ir.call(spelling, kind, *map(converter.widen, (a, b), wanted))

    met, name = types.promote(a.type, b.type), _NAMES.get(op.symbol)
    real = FLOAT if met in (INT, FLOAT) else SYMFLOAT
    checked = f"of::py::{name}({{op}}, {{0}}, {{1}})"
    if op.symbol == "**" and met in INTEGERS and not _is_at_least(b, 0):
        met = real if isinstance(b, ir.Const) else POWER
    match op.symbol:
        case "+" | "-" | "*" | "//" | "%" | "**" if met in SCALARS:
            return apply(f"of::py::scalar_{name}({{op}}, {{0}}, {{1}})", met, met, met)
        case "+" | "-" | "*" if met in INTEGERS:
            kinds = (types.promote(value.type) for value in (a, b))
            return apply(checked, met, *kinds)
        case "+" | "-" | "*":
            return _infix(converter, op.symbol, met, a, b)
        case "/":
            return _infix(converter, op.symbol, real, a, b)
        case "//" | "%" if met in INTEGERS:
            return converter.widen(apply(checked, SYMINT, SYMINT, SYMINT), met)
        case "//" | "%":
            name = "floor_divide" if op.symbol == "//" else "floor_modulo"
            return apply(f"of::{name}<double>({{0}}, {{1}})", FLOAT, FLOAT, FLOAT)
        case "**" if met in INTEGERS:
            spelling = "of::py::integer_power({op}, {0}, {1})"
            return converter.widen(apply(spelling, SYMINT, SYMINT, INT), met)
        case "**":
            raised = apply("of::py::power({0}, {1})", SYMFLOAT, SYMFLOAT, SYMFLOAT)
            return converter.widen(raised, real)
        case _ if met not in (*INTEGERS, POWER):
            raise _unsupported(op, a, b)
        case "<<" | ">>":
            return apply(checked, INT, INT, INT)
    kind = BOOL if a.type is b.type is BOOL else INT
    return apply(f"{{T}}({{0}} {op.symbol} {{1}})", kind, kind, kind)


def _is_at_least(value: ir.Expr, lowest: int) -> bool:
    match value:
        case ir.Const(int(number) | float(number)):
            return number >= lowest
    return False


def comparable(kind: Type) -> Type:
    """The type in which values are compared. A Scalar has no operators of its own."""
    match kind:
        case ListOf(item):
            return ListOf(comparable(item))
        case Maybe(inner):
            return Maybe(comparable(inner))
        case TupleOf(items):
            return TupleOf(tuple(map(comparable, items)))
    if kind in TENSORS:
        raise LoweringError(
            "tensors inside a list or an optional value cannot be compared"
        )
    return SYMFLOAT if kind in SCALARS else kind


def _compare(converter: Converter, op: _Operator, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    are_numbers = a.type in NUMBERS and b.type in NUMBERS
    if not are_numbers and op.symbol not in ("==", "!="):
        raise _unsupported(op, a, b)
    try:
        met = types.join(a.type, b.type)
    except LoweringError:
        raise _unsupported(op, a, b) from None
    if are_numbers and (met := types.promote(a.type, b.type)) in SCALARS:
        test = f"[](auto a, auto b) {{{{ return a {op.symbol} b; }}}}"
        operands = converter.widen(a, SCALAR), converter.widen(b, SCALAR)
        return ir.call(
            f"of::py::combine({{0}}, {{1}}, {test}).toBool()", BOOL, *operands
        )
    compared = _infix(converter, op.symbol, comparable(met), a, b)
    return ir.Call(compared.spelling, compared.operands, BOOL)


def contains(converter: Converter, item: ir.Expr, items: ir.Expr) -> ir.Expr:
    if not isinstance(items.type, _SEQUENCES):
        raise mismatch(items.type, "a list after 'in'")
    met = comparable(types.join_all([item.type, *types.item_types(items.type)]))
    operands = converter.widen(items, ListOf(met)), converter.widen(item, met)
    return ir.call("of::py::contains({0}, {1})", BOOL, *operands)


def concatenate(converter: Converter, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if isinstance(a.type, TupleOf) and isinstance(b.type, TupleOf):
        block: ir.Block = []
        return ir.inline(block, ir.pack(*unpacked(block, a), *unpacked(block, b)))
    met = types.join(a.type, b.type)
    operands = converter.widen(a, met), converter.widen(b, met)
    return ir.call("of::py::concatenate({0}, {1})", met, *operands)


def negation(condition: ir.Expr) -> ir.Expr:
    match condition:
        case ir.Const(known):
            return ir.constant(not known)
        case ir.Call("!{0}", (inner,)):
            return inner
    return ir.call("!{0}", BOOL, condition)


def unary(converter: Converter, node: ast.unaryop, value: ir.Expr) -> ir.Expr:
    value = converter.tensor_or_number(value)
    match node, value:
        case ast.UAdd(), _:
            return converter.widen(value, INT) if value.type is BOOL else value
        case _ if split := by_kind(
            converter, [value], lambda v: unary(converter, node, *v)
        ):
            return split
        case _ if value.type is TENSOR:
            method = "neg" if isinstance(node, ast.USub) else "bitwise_not"
            return sharing.computed(ir.call(f"{{0}}.{method}()", TENSOR, value))
        case ast.USub(), _:
            return binary(converter, ast.Mult(), ir.constant(-1), value)
    return binary(
        converter, ast.Sub(), ir.constant(-1), converter.expect(value, SYMINT)
    )


def choice(converter: Converter, condition: ir.Expr, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    met = types.join(a.type, b.type)
    a, b = converter.widen(a, met), converter.widen(b, met)
    # Between two literals, C++ would choose an int, or a pointer to characters.
    is_literal = isinstance(a, ir.Const) and isinstance(b, ir.Const)
    spelling = "{T}({0} ? {1} : {2})" if is_literal else "{0} ? {1} : {2}"
    return ir.call(spelling, met, condition, a, b)
