"""Typed tensor-level code.

An expression emits no statement of its own: one that needs some is an `Inline`. So
whatever Python would skip, after `and` or in a conditional expression, C++ skips too.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from opforge.lang import limits
from opforge.lang.tensors import types
from opforge.lang.tensors.types import Type
from opforge.spec.schema import Schema


@dataclass(eq=False)
class Var:
    name: str
    type: Type
    origins: frozenset[str] = frozenset()
    """The inputs whose tensors this value may be, or be computed from."""
    is_mutable: bool = False


@dataclass(frozen=True)
class Const:
    value: bool | int | float | str | None
    type: Type


@dataclass(frozen=True)
class Pack:
    """A tuple or a list, item by item."""

    items: tuple[Expr, ...]
    type: types.TupleOf | types.ListOf


@dataclass(frozen=True)
class Call:
    spelling: str
    """C++, in which `{0}` is an operand, `{T}` the type, and `{op}` the op's name."""
    operands: tuple[Expr, ...]
    type: Type


@dataclass(frozen=True)
class Invoke:
    """A call of one of the library's ops, with every argument."""

    schema: Schema
    operands: tuple[Expr, ...]
    type: Type


@dataclass(frozen=True, eq=False)
class Inline:
    """Statements that return a value."""

    body: Block
    type: Type
    origins: frozenset[str]


Expr: TypeAlias = Var | Const | Pack | Call | Invoke | Inline


@dataclass(frozen=True)
class Let:
    var: Var
    value: Expr | None


@dataclass(frozen=True)
class Assign:
    var: Var
    value: Expr


@dataclass(frozen=True)
class Do:
    value: Expr


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Block
    otherwise: Block = field(default_factory=list)


@dataclass(frozen=True)
class Loop:
    """Counts `index` from 0 to `count`, or runs until it is left."""

    body: Block
    index: Var | None = None
    count: Expr | None = None


@dataclass(frozen=True)
class Jump:
    keyword: str


@dataclass
class Return:
    """Its value is converted once all the returns of its function are known."""

    value: Expr


Statement: TypeAlias = Let | Assign | Do | If | Loop | Jump | Return
Block: TypeAlias = list[Statement]

NONE = Const(None, types.NONE)

_CONSTANT_TYPES = {bool: types.BOOL, int: types.INT, float: types.FLOAT, str: types.STR}


def constant(value: bool | int | float | str | None) -> Const:
    return Const(value, _CONSTANT_TYPES.get(type(value), types.NONE))


def call(spelling: str, kind: Type, *operands: Expr) -> Call:
    return Call(spelling, operands, kind)


def pack(*items: Expr) -> Pack:
    kind = types.TupleOf(tuple(item.type for item in items))
    limits.check_steps(_leaves(kind))
    return Pack(items, kind)


def _leaves(kind: Type) -> int:
    return sum(map(_leaves, kind.items)) if isinstance(kind, types.TupleOf) else 1


def origins(*values: Expr) -> frozenset[str]:
    found: frozenset[str] = frozenset()
    for value in (value for value in values if types.holds_tensors(value.type)):
        match value:
            case Var() | Inline():
                found |= value.origins
            case Pack(items) | Call(_, items) | Invoke(_, items):
                found |= origins(*items)
    return found


def let(block: Block, name: str, value: Expr) -> Expr:
    """An expression that is cheap to repeat, and keeps the value that this has now."""
    match value:
        case Const() | Var(is_mutable=False):
            return value
        case Pack(items, types.TupleOf()):
            return pack(*(let(block, name, item) for item in items))
    var = Var(name, value.type, origins(value))
    block.append(Let(var, value))
    return var


def inline(block: Block, value: Expr) -> Expr:
    """A value, after the statements that it needs."""
    if not block:
        return value
    return Inline([*block, Return(value)], value.type, origins(value))
