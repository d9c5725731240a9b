"""Typed tensor-level code.

An expression emits no statement of its own: one that needs some is an `Inline`. So
whatever Python would skip, after `and` or in a conditional expression, C++ skips too.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TypeAlias

from opforge.frontend.composite import types
from opforge.frontend.composite.types import Type
from opforge.spec import limits
from opforge.spec.schema import Schema


@dataclass(frozen=True)
class Identity:
    """A list, or a tensor's memory. See Note [Changes in place]."""

    depth: int
    """That of its type. A value can hold only what is no deeper than itself."""
    serial: int


Identities: TypeAlias = frozenset[Identity]


@dataclass(eq=False)
class Var:
    name: str
    type: Type
    origins: frozenset[str] = frozenset()
    """The inputs whose tensors this value may be, or be computed from."""
    is_mutable: bool = False
    shares: Identities = frozenset()
    """What this value may be, hold, or be a view of."""


@dataclass(frozen=True)
class Const:
    value: bool | int | float | str | None
    type: Type


@dataclass(frozen=True)
class Pack:
    """A tuple or a list, item by item."""

    items: tuple[Expr, ...]
    type: types.TupleOf | types.ListOf
    shares: Identities | None = None


@dataclass(frozen=True)
class Call:
    spelling: str
    """C++, in which `{0}` is an operand, `{T}` the type, and `{op}` the op's name."""
    operands: tuple[Expr, ...]
    type: Type
    origins: frozenset[str] | None = None
    shares: Identities | None = None
    """Here and in the other expressions, None stands for those of the operands."""


@dataclass(frozen=True)
class Invoke:
    """A call of one of the library's ops, with every argument."""

    schema: Schema
    operands: tuple[Expr, ...]
    type: Type
    shares: Identities | None = None


@dataclass(frozen=True, eq=False)
class Inline:
    """Statements that return a value."""

    body: Block
    type: Type
    origins: frozenset[str]
    shares: Identities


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
APPEND = "{0}.push_back({1})"
STEEP = "<steep>"
"""An origin of whatever may be infinite or NaN though the inputs are finite."""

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
            case Call(origins=frozenset(stated)):
                found |= stated
            case Pack(items) | Call(_, items) | Invoke(_, items):
                found |= origins(*items)
    return found


def steep(value: Call) -> Call:
    return replace(value, origins=origins(value) | {STEEP})


def shares(*values: Expr) -> Identities:
    found: set[Identity] = set()
    for value in values:
        if isinstance(value, Const) or (depth := types.depth(value.type)) < 0:
            continue
        match value:
            case (
                Pack(items, shares=None)
                | Call(_, items, shares=None)
                | Invoke(_, items, shares=None)
            ):
                held = shares(*items)
            case _:
                held = value.shares or frozenset()
        lowest = 0 if types.holds_tensors(value.type) else 1
        found |= {identity for identity in held if lowest <= identity.depth <= depth}
    return frozenset(found)


def sharing(value: Expr, identities: Identities) -> Expr:
    """The same value, but for what it shares."""
    if isinstance(value, Const) or types.depth(value.type) < 0:
        return value
    if isinstance(value, Var):
        return Call("{0}", (value,), value.type, shares=identities)
    return replace(value, shares=identities)


def let(block: Block, name: str, value: Expr) -> Expr:
    """An expression that is cheap to repeat, and keeps the value that this has now."""
    match value:
        case Const() | Var(is_mutable=False):
            return value
        case Pack(items, types.TupleOf()):
            return replace(value, items=tuple(let(block, name, i) for i in items))
    var = Var(name, value.type, origins(value), shares=shares(value))
    block.append(Let(var, value))
    return var


def inline(block: Block, value: Expr) -> Expr:
    """A value, after the statements that it needs."""
    if not block:
        return value
    return Inline([*block, Return(value)], value.type, origins(value), shares(value))
