"""The types of tensor-level code, and where two of them meet."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import reduce
from typing import TypeAlias

from opforge.frontend.values import LoweringError
from opforge.spec.schema import Parameter


class Base(Enum):
    """What a message calls a type, and how C++ spells it."""

    TENSOR = "a tensor", "Tensor"
    DESCRIBED = "a tensor", "of::Described"
    """A formula's. Its sizes, dtype and device are free, but its data must be saved."""
    BOOL = "a bool", "bool"
    INT = "an int", "int64_t"
    SYMINT = "an int", "c10::SymInt"
    """An int that may be symbolic under torch.compile, as a SYMFLOAT is a float."""
    POWER = "an int", "at::Scalar"
    """What is made from `a ** b` of ints: an int, or a float if `b` was negative."""
    FLOAT = "a float", "double"
    SYMFLOAT = "a float", "c10::SymFloat"
    SCALAR = "a Scalar", "at::Scalar"
    STR = "a str", "std::string"
    DTYPE = "a dtype", "at::ScalarType"
    DEVICE = "a device", "at::Device"
    LAYOUT = "a layout", "at::Layout"
    MEMORY_FORMAT = "a memory format", "at::MemoryFormat"
    GENERATOR = "a generator", "at::Generator"
    NONE = "None", "std::monostate"

    def __init__(self, description: str, cpp: str) -> None:
        self.description, self.cpp = description, cpp


@dataclass(frozen=True)
class ListOf:
    item: Type

    @property
    def items(self) -> tuple[Type]:
        return (self.item,)


@dataclass(frozen=True)
class Maybe:
    inner: Type


@dataclass(frozen=True)
class TupleOf:
    """A sequence whose length is known while generating."""

    items: tuple[Type, ...]


Sequence: TypeAlias = ListOf | TupleOf
Type: TypeAlias = Base | Sequence | Maybe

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


def of_parameter(parameter: Parameter, tensor: Base = TENSOR) -> Type:
    """A schema's kinds and these types go by the same names."""
    item = tensor if parameter.is_tensor else Base[parameter.kind.name]
    whole: Type = item
    if parameter.is_list:
        whole = ListOf(Maybe(item) if parameter.has_gaps else item)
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
    return kind.description


def present(kind: Type) -> Type:
    """The type of a value once it is known not to be None."""
    return kind.inner if isinstance(kind, Maybe) else kind


def item_of(kind: Type) -> Type:
    """The type that holds each item of a sequence."""
    assert isinstance(kind, Sequence)
    return join(*kind.items) if kind.items else INT


def holds_tensors(kind: Type) -> bool:
    if isinstance(kind := present(kind), Sequence):
        return any(map(holds_tensors, kind.items))
    return kind in TENSORS


def depth(kind: Type) -> int:
    """0 for a tensor, 1 for a list, 2 for a list of lists; -1 for a number or such."""
    if isinstance(kind := present(kind), Sequence):
        return 1 + max([0, *map(depth, kind.items)])
    return 0 if kind in TENSORS else -1


def promote(*numbers: Type) -> Type:
    """The type in which numbers meet in arithmetic."""
    widest = max(INT, *numbers, key=NUMBERS.index)
    may_be_symbolic = SYMINT in numbers or POWER in numbers
    return SYMFLOAT if widest is FLOAT and may_be_symbolic else widest


def join(*kinds: Type) -> Type:
    """The type of a value that may have any of some types."""
    return reduce(_join, kinds)


def _join(a: Type, b: Type) -> Type:
    match a, b:
        case _ if a == b:
            return a
        case (Base.NONE, other) | (other, Base.NONE):
            return Maybe(present(other))
        case (Maybe(inner), other) | (other, Maybe(inner)):
            return Maybe(join(inner, present(other)))
        case TupleOf(these), TupleOf(those) if len(these) == len(those):
            return TupleOf(tuple(map(join, these, those)))
    if isinstance(a, Sequence) and isinstance(b, Sequence):
        return ListOf(join(*a.items, *b.items))
    if a in NUMBERS and b in NUMBERS:
        # An int must stay one, since `x * 1` and `x * 1.0` may differ in dtype.
        return SCALAR if (a in FLOATS) != (b in FLOATS) else promote(a, b)
    if a in TENSORS + NUMBERS and b in TENSORS + NUMBERS:
        return TENSOR
    raise LoweringError(f"one value cannot be both {describe(a)} and {describe(b)}")
