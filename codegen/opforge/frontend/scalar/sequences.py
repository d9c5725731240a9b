"""Tuples, list arguments and ranges: their lengths, items and slices."""

from __future__ import annotations

from collections.abc import Sequence

from opforge import ir
from opforge.frontend import values
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.branches import Branch
from opforge.frontend.values import (
    ListArgument,
    Literal,
    LoweringError,
    Value,
    describe,
)
from opforge.ir import builtins
from opforge.spec import limits
from opforge.spec.diagnostics import count
from opforge.spec.dtypes import DType

_HINTS: dict[type, str] = {
    ir.Buffer: "; its declaration names its sizes, so loop over those and subscript it",
    ir.Group: "; outside a declaration it takes no '*', and grid() loops over it",
    values.GroupIndex: "; it is one subscript, with no '*'",
}


def constant_integer(value: Value) -> int | None:
    if isinstance(value, Literal | ir.Const) and type(value.value) is int:
        return value.value
    return None


def constant_range(value: Value) -> range | None:
    if isinstance(value, values.Range):
        start, stop, step = map(constant_integer, (value.start, value.stop, value.step))
        if start is not None and stop is not None and step:
            return range(start, stop, step)
    return None


def items(value: Value) -> tuple[Value, ...]:
    """The items of a sequence whose length is known while generating."""
    if isinstance(value, tuple):
        return value
    if (indices := constant_range(value)) is not None:
        limits.check_steps(len(indices[: limits.MAX_STEPS + 1]))
        return tuple(ir.Const(index, DType.i64) for index in indices)
    if isinstance(value, ListArgument):
        message = f"the length of '{value.name}' is not known while generating"
        raise LoweringError(f"{message}; unpack it, as in 'a, b = {value.name}'")
    if isinstance(value, values.Range):
        message = "here a range must have bounds that are known while generating"
        raise LoweringError(message)
    hint = _HINTS.get(type(value), "")
    raise LoweringError(f"expected a tuple, not {describe(value)}{hint}")


def length(value: Value) -> Value:
    if isinstance(value, ListArgument):
        name = f"{value.name}_length"
        return ir.Read(value.position, name, DType.i64, ir.Field.LENGTH)
    return Literal(len(items(value)))


def unpack(arithmetic: Arithmetic, value: Value, wanted: int) -> tuple[Value, ...]:
    if isinstance(value, ListArgument):
        fits = arithmetic.test(builtins.EQUAL, length(value), Literal(wanted))
        message = f"{value.name} must have {count(wanted, 'item')}"
        arithmetic.builder.check(fits, message)
        return tuple(_list_item(arithmetic, value, index) for index in range(wanted))
    if len(found := items(value)) != wanted:
        names = count(wanted, "name")
        raise LoweringError(f"cannot unpack {describe(found)} into {names}")
    return found


def sliced(value: Value, parts: Sequence[Value]) -> Value:
    if isinstance(value, ir.Buffer):
        message = "a tensor is read one element at a time, so it takes no slice"
        raise LoweringError(message)
    bounds = [constant_integer(part) for part in parts]
    if bounds.count(None) != sum(part is None for part in parts) or bounds[2] == 0:
        raise LoweringError("a slice takes integers that are known while generating")
    return items(value)[slice(*bounds)]


def check_subscript(arithmetic: Arithmetic, index: Value) -> None:
    if not arithmetic.default(index).is_int:
        raise LoweringError(f"a subscript is an integer, not {describe(index)}")


def item(arithmetic: Arithmetic, value: Value, index: Value) -> Value:
    if not isinstance(value, tuple | ListArgument):
        hint = "; test it with 'is None' first" if value is None else ""
        raise LoweringError(f"cannot subscript {describe(value)}{hint}")
    check_subscript(arithmetic, index)
    position = constant_integer(index)
    if isinstance(value, ListArgument):
        if position is None:
            raise LoweringError(f"a subscript of '{value.name}' must be a constant")
        needed = position + 1 if position >= 0 else -position
        enough = arithmetic.test(builtins.GREATER_EQUAL, length(value), Literal(needed))
        message = f"{value.name} must have at least {count(needed, 'item')}"
        arithmetic.builder.check(enough, message)
        return _list_item(arithmetic, value, position)
    if position is None and value and not arithmetic.builder.is_speculating:
        return _chosen_item(arithmetic, value, arithmetic.settle(index))
    if position is None or not -len(value) <= position < len(value):
        raise LoweringError(f"this subscript is out of range for {describe(value)}")
    return value[position]


def _list_item(arithmetic: Arithmetic, value: ListArgument, index: int) -> Value:
    def read(dtype: DType) -> ir.Expr:
        name = f"{value.name}_{index if index >= 0 else 'last'}"
        return ir.Read(value.position, name, dtype, ir.Field.ITEM, index)

    dtype = value.item
    return values.Weak(arithmetic.real, read) if dtype.is_float else read(dtype)


def _chosen_item(
    arithmetic: Arithmetic, value: tuple[Value, ...], at: ir.Expr
) -> Value:
    """The item at a run-time position, as a chain of choices."""
    builder, test = arithmetic.builder, arithmetic.test
    builder.widening.indices.append(at)
    at = builder.bind(at, "index")
    inside = (at >= 0) & test(builtins.LESS, at, Literal(len(value)))
    builder.check(inside, "IndexError: tuple index out of range")
    chosen = value[0]
    for position, candidate in enumerate(value[1:], start=1):
        branch = Branch(arithmetic, test(builtins.EQUAL, at, Literal(position)))
        chosen = values.usable(branch.join(candidate, chosen, "item"), "this item")
        branch.emit()
        chosen = arithmetic.name(chosen, "item")
    return chosen
