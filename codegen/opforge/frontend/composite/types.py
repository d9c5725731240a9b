"""The types of tensor-level code, and where two of them meet."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from opforge.frontend.values import LoweringError
from opforge.spec.schema import Kind, Parameter


class Base(Enum):
    TENSOR = "a tensor"
    DESCRIBED = "a formula's tensor"
    """Its sizes, dtype and device are free. Reading its data makes autograd save it."""
    BOOL = "a bool"
    INT = "an int"
    SYMINT = "a size"
    """An int that may be symbolic under torch.compile, as a SYMFLOAT is a float."""
    POWER = "a power of an int"
    """What is made from `a ** b` of ints: an int, or a float if `b` was negative."""
    FLOAT = "a float"
    SYMFLOAT = "a float made from a size"
    SCALAR = "a Scalar"
    STR = "a str"
    DTYPE = "a dtype"
    DEVICE = "a device"
    NONE = "None"


@dataclass(frozen=True)
class ListOf:
    item: Type


@dataclass(frozen=True)
class Maybe:
    inner: Type


@dataclass(frozen=True)
class TupleOf:
    """A sequence whose length is known while generating."""

    items: tuple[Type, ...]


Type: TypeAlias = Base | ListOf | Maybe | TupleOf

TENSOR, DESCRIBED = Base.TENSOR, Base.DESCRIBED
BOOL, INT, SYMINT = Base.BOOL, Base.INT, Base.SYMINT
POWER, FLOAT, SYMFLOAT, SCALAR = Base.POWER, Base.FLOAT, Base.SYMFLOAT, Base.SCALAR
STR, DTYPE, DEVICE, NONE = Base.STR, Base.DTYPE, Base.DEVICE, Base.NONE

TENSORS = (TENSOR, DESCRIBED)
INTEGERS = (BOOL, INT, SYMINT)
FLOATS = (FLOAT, SYMFLOAT)
NUMBERS = (*INTEGERS, POWER, *FLOATS, SCALAR)
SCALARS = (POWER, SCALAR)
"""The numbers that are only known at run time to be ints or floats."""

_OF_KIND = {
    Kind.SCALAR: SCALAR,
    Kind.FLOAT: FLOAT,
    Kind.INT: INT,
    Kind.SYMINT: SYMINT,
    Kind.BOOL: BOOL,
    Kind.STR: STR,
}
_SHOWN_AS = {DESCRIBED: TENSOR, SYMINT: INT, POWER: INT, SYMFLOAT: FLOAT}


def of_parameter(parameter: Parameter, tensor: Base = TENSOR) -> Type:
    item = _OF_KIND.get(parameter.kind, tensor)
    whole: Type = ListOf(item) if parameter.is_list else item
    return Maybe(whole) if parameter.optional else whole


def describe(kind: Type) -> str:
    match kind:
        case ListOf(Base() as item):
            return f"a list of {describe(item).split()[-1]}s"
        case ListOf():
            return "a list"
        case Maybe(inner):
            return f"{describe(inner)} or None"
        case TupleOf(items):
            return f"({', '.join(map(describe, items))})" if items else "an empty list"
    return _SHOWN_AS.get(kind, kind).value


def holds_tensors(kind: Type) -> bool:
    match kind:
        case ListOf(inner) | Maybe(inner):
            return holds_tensors(inner)
        case TupleOf(items):
            return any(map(holds_tensors, items))
    return kind in TENSORS


def depth(kind: Type) -> int:
    """0 for a tensor, 1 for a list, 2 for a list of lists; -1 for a number or such."""
    match kind:
        case Maybe(inner):
            return depth(inner)
        case ListOf() | TupleOf():
            return 1 + max([0, *map(depth, item_types(kind))])
    return 0 if kind in TENSORS else -1


def promote(*numbers: Type) -> Type:
    """The type in which numbers meet in arithmetic."""
    widest = max(INT, *numbers, key=NUMBERS.index)
    may_be_symbolic = SYMINT in numbers or POWER in numbers
    return SYMFLOAT if widest is FLOAT and may_be_symbolic else widest


def join(a: Type, b: Type) -> Type:
    """The type of a value that is either an `a` or a `b`."""
    match a, b:
        case _ if a == b:
            return a
        case (Base.NONE, other) | (other, Base.NONE):
            return other if isinstance(other, Maybe) else Maybe(other)
        case (Maybe(inner), other) | (other, Maybe(inner)):
            return Maybe(
                join(inner, other.inner if isinstance(other, Maybe) else other)
            )
        case TupleOf(these), TupleOf(those) if len(these) == len(those):
            return TupleOf(tuple(map(join, these, those)))
        case ((TupleOf() | ListOf()) as one, (TupleOf() | ListOf()) as other):
            return ListOf(join_all([*item_types(one), *item_types(other)]))
    if a in NUMBERS and b in NUMBERS:
        # An int must stay one, since `x * 1` and `x * 1.0` may differ in dtype.
        return SCALAR if (a in FLOATS) != (b in FLOATS) else promote(a, b)
    if a in TENSORS + NUMBERS and b in TENSORS + NUMBERS:
        return TENSOR
    raise LoweringError(f"one value cannot be both {describe(a)} and {describe(b)}")


def join_all(kinds: Iterable[Type]) -> Type:
    found, *others = kinds
    for other in others:
        found = join(found, other)
    return found


def item_types(kind: ListOf | TupleOf) -> tuple[Type, ...]:
    return (kind.item,) if isinstance(kind, ListOf) else kind.items
