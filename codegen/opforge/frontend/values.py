"""What a name or an expression can stand for while a body is lowered.

Only an `ir.Expr` exists at run time. Tuples, strings, dtypes, functions and `None`
are resolved here, and leave no trace in the IR.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

from opforge import ir
from opforge.frontend.syntax import Code
from opforge.ir.builtins import Builtin
from opforge.spec.diagnostics import AlreadyReported
from opforge.spec.dtypes import DType
from opforge.spec.schema import Default

_V = TypeVar("_V")


class LoweringError(Exception):
    """A user's error with no position yet. `located` gives it one."""


@contextmanager
def located(code: Code, node: ast.expr | ast.stmt) -> Iterator[None]:
    """Turns a `LoweringError` into a diagnostic that points at a node."""
    try:
        yield
    except LoweringError as error:
        raise code.error(node, str(error)) from None


@contextmanager
def scoped(owner: object, **attributes: object) -> Iterator[None]:
    """Gives some attributes other values for a while."""
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)


@dataclass(frozen=True)
class Literal:
    """A number written in the source, or folded from such. It has no type yet."""

    value: int | float


@dataclass(frozen=True, eq=False)
class Weak:
    """A run-time number that, like a literal, takes the type of what it meets.

    A `float` or `Scalar` argument is one, as are a choice between literals, a power
    of integers, and arithmetic on such. `build` gives the expression in the type that
    is settled on.
    """

    default: DType
    build: Callable[[DType], ir.Expr]
    integers: tuple[int, ...] | None = None
    """For a choice between integer literals, the literals."""
    name: str | None = None
    is_whole: ir.Expr | None = None
    """If it is made with powers of integers, whether no exponent is negative."""


@dataclass(frozen=True)
class TextArgument:
    position: int
    name: str


@dataclass(frozen=True)
class ObjectArgument:
    """A device, a generator or the like, which a body can only test for None."""

    name: str
    kind: str


@dataclass(frozen=True)
class ListArgument:
    position: int
    name: str
    item: DType


@dataclass(frozen=True, eq=False)
class OptionalArgument:
    """A number that may be None at run time. A test of that reveals its value."""

    present: ir.Read
    value: Value


@dataclass(frozen=True)
class Undeclared:
    """A tensor of the schema, ahead of its declaration."""

    name: str


@dataclass(frozen=True)
class GroupIndex:
    """A position in a group of axes. It is good only as a subscript."""

    index: ir.Var
    group: ir.Group


@dataclass(frozen=True, eq=False)
class Grid:
    axes: tuple[ir.Group | Range, ...]


@dataclass(frozen=True, eq=False)
class Range:
    start: Value
    stop: Value
    step: Value = Literal(1)


class Scan(Range):
    """A range over which a `for` statement's iterations may be regrouped."""


@dataclass(eq=False)
class Scope(Generic[_V]):
    """The names of one running function, inside those of the one that defined it."""

    parent: Scope[_V] | None = None
    local: Collection[str] = ()
    names: dict[str, _V] = field(default_factory=dict)

    def owner(self, name: str) -> Scope[_V] | None:
        """The innermost scope that has a name, or will. A global has none."""
        if name in self.names or name in self.local:
            return self
        return self.parent and self.parent.owner(name)


@dataclass(frozen=True, eq=False)
class Closure(Generic[_V]):
    node: ast.FunctionDef
    code: Code
    scope: Scope[_V] | None = None
    """None for a helper."""
    defaults: Mapping[str, _V] = field(default_factory=dict)
    """As the `def` found them. A helper's are the same whenever they are evaluated."""
    seen: int = 0
    """In tensor code, how many changes in place there had been by then."""


@dataclass(frozen=True)
class Special:
    """A function that lowering itself carries out, such as `len` or `check`."""

    name: str


@dataclass(frozen=True)
class OpName:
    name: str


@dataclass(frozen=True)
class Namespace:
    """`torch`, in a formula."""


@dataclass(frozen=True, eq=False)
class Method:
    """`x.exp`, which calls `function` with `x` first."""

    function: Value
    receiver: Value


@dataclass(frozen=True)
class Unusable:
    """A name that is an error to read. With no reason, the error is reported."""

    reason: str | None = None


UNASSIGNED = Unusable("may be read before it is assigned")

Numeric: TypeAlias = ir.Expr | Literal | Weak
Value: TypeAlias = (
    "Numeric | tuple[Value, ...] | str | DType | TextArgument | ListArgument"
    " | Range | Closure[Value] | Builtin | Special | OpName | Namespace | Method | Grid"
    " | ir.Buffer | ir.Group | GroupIndex | OptionalArgument | Undeclared | Unusable"
    " | ObjectArgument | None"
)


def constant(value: Default) -> Value:
    """A literal, a default or a static value, as a body sees it."""
    if isinstance(value, tuple):
        return tuple(map(constant, value))
    if isinstance(value, bool):
        return ir.TRUE if value else ir.FALSE
    return Literal(value) if isinstance(value, int | float) else value


def leaves(value: Value) -> list[Value]:
    """The items of nested tuples, from left to right."""
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def map_leaves(change: Callable[..., Value], *trees: Value) -> Value:
    """Like `map`, through tuples that nest alike."""
    if tuples := [tree for tree in trees if isinstance(tree, tuple)]:
        return tuple(map_leaves(change, *items) for items in zip(*tuples, strict=True))
    return change(*trees)


_NOUNS: dict[type, str] = {
    str: "a string",
    TextArgument: "a string",
    type(None): "None",
    DType: "a dtype",
    ListArgument: "a list",
    ObjectArgument: "the {0.kind} '{0.name}'",
    Range: "a range",
    Scan: "a range",
    Grid: "a grid",
    Namespace: "a module",
    ir.Buffer: "the tensor '{0.name}'",
    Undeclared: "'{0.name}' ahead of its declaration",
    ir.Group: "the group of axes '{0.name}'",
    GroupIndex: "a position in the group '{0.group.name}'",
}


def describe(value: Value) -> str:
    """A value's type, as a message names it."""
    match value:
        case Literal(float()) | Weak(DType(is_float=True)):
            return "a float"
        case Literal() | Weak():
            return "an integer"
        case tuple():
            return f"a tuple of {len(value)}"
    if isinstance(value, ir.Expr):
        return str(value.type)
    return _NOUNS.get(type(value), "a function").format(value)


def usable(value: Value, subject: str) -> Value:
    if isinstance(value, Unusable) and value.reason:
        raise LoweringError(f"{subject} {value.reason}")
    if isinstance(value, Unusable):
        raise AlreadyReported
    return value


_HINTS = {
    type(None): "; test it with 'is None' first",
    ir.Buffer: "; subscript it",
    ir.Group: "; prod() gives its number of elements",
}


def number(value: Value) -> Numeric:
    if isinstance(value, Numeric):
        return value
    hint = _HINTS.get(type(value), "")
    raise LoweringError(f"expected a number, not {describe(value)}{hint}")
