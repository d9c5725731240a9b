"""Tuples, lists, list arguments and ranges: their lengths, items and slices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TypeGuard

from opforge import ir
from opforge.frontend import values
from opforge.frontend.scalar import lists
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


def is_static_array(value: Value) -> TypeGuard[ir.Buffer]:
    shape = value.shape if isinstance(value, ir.Buffer) else ()
    return bool(shape) and all(isinstance(length, ir.Const) for length in shape)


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
    if is_static_array(value):
        hint = f"; {value.name}[:] is the tuple of its items"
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
        message = "a tensor takes no slice unless its sizes are static; loop over it"
        raise LoweringError(message)
    bounds = [constant_integer(part) for part in parts]
    if bounds.count(None) != sum(part is None for part in parts) or bounds[2] == 0:
        raise LoweringError("a slice takes integers that are known while generating")
    return lists.derived(items(value)[slice(*bounds)], value)


def repeated(value: tuple[Value, ...], times: Value) -> Value:
    if (copies := constant_integer(times)) is None:
        raise LoweringError(
            "a list is repeated by an integer that is known while generating, "
            "such as a literal, or a size or an argument that 'static' lists"
        )
    copies = max(copies, 0) if value else 0
    limits.check_steps(len(value) * copies)
    return lists.derived(value * copies, value)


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


def with_item(
    arithmetic: Arithmetic,
    value: Value,
    path: Sequence[Value],
    new: Value,
    changed: set[lists.Identity],
) -> Value:
    """Nested sequences with one item replaced. Its list is added to `changed`."""
    if not path:
        return new
    if not isinstance(value, tuple) or not (path[1:] or isinstance(value, lists.List)):
        message = f"cannot assign to an item of {describe(value)}"
        raise LoweringError(f"{message}; make it a list, with brackets or list()")
    if isinstance(value, lists.List) and not path[1:]:
        changed |= value.identities
    found, rest = list(value), path[1:]
    check_subscript(arithmetic, path[0])
    position = constant_integer(path[0])
    if position is None and value and not arithmetic.builder.is_speculating:
        at = _checked_position(arithmetic, value, arithmetic.settle(path[0]))
        for position, old in enumerate(value):
            is_here = arithmetic.test(builtins.EQUAL, at, Literal(position))
            branch = Branch(arithmetic, is_here)
            change = partial(with_item, arithmetic, old, rest, new, changed)
            found[position] = _joined(
                arithmetic, branch, branch.side(True, change), old
            )
    elif position is None or not -len(value) <= position < len(value):
        raise LoweringError(f"this subscript is out of range for {describe(value)}")
    else:
        found[position] = with_item(arithmetic, value[position], rest, new, changed)
    return lists.same_as(found, value)


def named(arithmetic: Arithmetic, value: Value, name: str) -> Value:
    """As `Arithmetic.name`, but a list stays the object that it is."""
    return lists.restored(arithmetic.name(value, name), value)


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
    at, test = _checked_position(arithmetic, value, at), arithmetic.test
    chosen = value[0]
    for position, candidate in enumerate(value[1:], start=1):
        branch = Branch(arithmetic, test(builtins.EQUAL, at, Literal(position)))
        chosen = _joined(arithmetic, branch, candidate, chosen)
    return chosen


def _checked_position(
    arithmetic: Arithmetic, value: tuple[Value, ...], at: ir.Expr
) -> ir.Expr:
    builder = arithmetic.builder
    builder.widening.indices.append(at)
    at = builder.bind(at, "index")
    inside = (at >= 0) & arithmetic.test(builtins.LESS, at, Literal(len(value)))
    builder.check(inside, "IndexError: tuple index out of range")
    return at


def _joined(arithmetic: Arithmetic, branch: Branch, a: Value, b: Value) -> Value:
    chosen = values.usable(branch.join(a, b, "item"), "this item")
    branch.emit()
    return named(arithmetic, chosen, "item")
