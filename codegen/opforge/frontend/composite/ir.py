"""Typed tensor-level code.

An expression emits no statement of its own: one that needs some is an `Inline`. So
whatever Python would skip, after `and` or in a conditional expression, C++ skips too.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeAlias

from opforge.frontend.composite import types
from opforge.frontend.composite.types import Type
from opforge.spec import limits
from opforge.spec.schema import Default, Schema


class Identity(NamedTuple):
    """A list, or a tensor's memory. See Note [Changes in place]."""

    depth: int
    """That of its type. A value can hold only what is no deeper than itself."""
    serial: int


Identities: TypeAlias = frozenset[Identity]


@dataclass(eq=False, kw_only=True)
class Expr:
    type: Type
    origins: frozenset[str] = frozenset()
    """The inputs whose tensors this value may be, or be computed from."""
    shares: Identities = frozenset()
    """What this value may be, hold, or be a view of."""

    def __post_init__(self) -> None:
        self.absorb()

    def absorb(self, *values: Expr) -> Self:
        """Adds the origins and shares of some values, as far as its type has any."""
        has_tensors = types.holds_tensors(self.type)
        depths = range(0 if has_tensors else 1, types.depth(self.type) + 1)
        self.origins = origins(self, *values) if has_tensors else frozenset()
        self.shares = frozenset(i for i in shares(self, *values) if i.depth in depths)
        return self


@dataclass(eq=False)
class Var(Expr):
    name: str
    is_mutable: bool = False


@dataclass
class Const(Expr):
    value: bool | int | float | str | None


@dataclass(eq=False)
class Pack(Expr):
    """A tuple or a list, item by item."""

    items: tuple[Expr, ...]


@dataclass(eq=False)
class Call(Expr):
    spelling: str
    """C++: `{0}` is an operand, `{*}` all, `{T}` the type, and `{op}` the op's name."""
    operands: tuple[Expr, ...]
    callee: Schema | None = None
    """The op of the library that `{callee}` stands for."""


@dataclass(eq=False)
class Inline(Expr):
    """Statements that return a value."""

    body: Block


@dataclass(frozen=True)
class Let:
    var: Var
    value: Expr | None


@dataclass(frozen=True)
class Assign:
    var: Var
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
    index: Var
    count: Expr | None


@dataclass
class Return:
    """Its value is converted once all the returns of its function are known."""

    value: Expr


Statement: TypeAlias = Let | Assign | If | Loop | Return | Expr
"""An expression as a statement runs for its effect, as `break` does."""
Block: TypeAlias = list[Statement]

APPEND = "{0}.push_back({1})"
STEEP = "<steep>"
"""An origin of whatever may be infinite or NaN though the inputs are finite."""

_CONSTANT_TYPES = {bool: types.BOOL, int: types.INT, float: types.FLOAT, str: types.STR}


def origins(*values: Expr) -> frozenset[str]:
    return frozenset().union(*(value.origins for value in values))


def shares(*values: Expr) -> Identities:
    return frozenset().union(*(value.shares for value in values))


def constant(value: bool | int | float | str | None) -> Const:
    return Const(value, type=_CONSTANT_TYPES.get(type(value), types.NONE))


NONE = constant(None)


def literal(value: Default) -> Expr:
    return pack(*map(constant, value)) if isinstance(value, tuple) else constant(value)


def call(spelling: str, kind: Type, *operands: Expr) -> Call:
    return Call(spelling, operands, type=kind).absorb(*operands)


def unwrap(value: Expr) -> Call:
    """An optional value that is known to be present."""
    return call("*{0}", types.present(value.type), value)


def pack(*items: Expr) -> Pack:
    kind = types.TupleOf(tuple(item.type for item in items))
    limits.check_steps(_leaves(kind))
    return Pack(items, type=kind).absorb(*items)


def _leaves(kind: Type) -> int:
    return sum(map(_leaves, kind.items)) if isinstance(kind, types.TupleOf) else 1


def list_of(kind: Type, values: Iterable[Expr]) -> Pack:
    items = tuple(values)
    return Pack(items, type=types.ListOf(kind)).absorb(*items)


def let(block: Block, name: str, value: Expr) -> Expr:
    """An expression that is cheap to repeat, and keeps the value that this has now."""
    match value:
        case Const() | Var(is_mutable=False):
            return value
        case Pack(items, type=types.TupleOf()):
            return replace(value, items=tuple(let(block, name, i) for i in items))
    var = Var(name, type=value.type).absorb(value)
    block.append(Let(var, value))
    return var


def inline(block: Block, value: Expr) -> Expr:
    """A value, after the statements that it needs."""
    body = [*block, Return(value)]
    return Inline(body, type=value.type).absorb(value) if block else value
