"""The nodes of the IR.

Note [The shape of the IR]
  - Each variable is assigned once. A branch or a loop hands values on by yielding.
  - There are no jumps: `return`, `break` and `continue` have become flags.
  - Expressions are pure and total. They cannot fail or trap on any operand, so a pass
    may move, repeat or drop one freely. What can fail is a `Check` ahead of it.
  - The operands of a `Call` or a `Select` have one type. Every conversion is a `Cast`.
  - Memory is reached only by `Load` and `Store`, whose subscripts must be in range.
  - Types are concrete: a body is lowered once for each dtype and static value.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias, TypeVar, dataclass_transform

from opforge.ir.builtins import Builtin
from opforge.ir.numbers import Number
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Span
from opforge.spec.dtypes import DType

_Node = TypeVar("_Node")


@dataclass_transform(eq_default=False, frozen_default=True)
def _common(node: type[_Node]) -> type[_Node]:
    """For the nodes that every pass makes anew.

    mypy keeps them frozen. Freezing them at run time would triple the cost of each.
    """
    return dataclass(eq=False, slots=True)(node)


@_common
class Var:
    """Identified by the object. The name is the author's, and need not be unique."""

    name: str
    type: DType


@_common
class Const:
    value: Number
    type: DType


@dataclass(frozen=True, eq=False)
class Undefined:
    """Yielded where nothing will read it, such as by a branch that has returned."""

    type: DType


class Field(Enum):
    VALUE = auto()
    ITEM = auto()
    LENGTH = auto()
    EQUALS = auto()
    PRESENT = auto()
    SIZE = auto()
    """Of the declared axis `detail` of the tensor in slot `position`."""
    STRIDE = auto()
    WITHIN = auto()
    """Whether group `position` is nowhere longer than group `detail`."""
    OVERWRITTEN = auto()
    """Whether a result is being written straight into this argument."""
    SETTING = auto()
    """The flag of the call itself that the name gives. See runtime/core/call.h."""
    UNKNOWN = auto()
    """A result's length that depends on data. `position` numbers these."""


@dataclass(frozen=True, eq=False)
class Read:
    """A fact about an argument, other than a tensor's elements. Only the host has it.

    Reading a `Scalar` as an integer type that cannot hold it fails the call.
    """

    position: int
    name: str
    type: DType
    field: Field = Field.VALUE
    detail: int | str | None = None


@_common
class Call:
    builtin: Builtin
    operands: tuple[Expr, ...]

    @property
    def type(self) -> DType:
        return DType.bool if self.builtin.is_predicate else self.operands[-1].type


@_common
class Cast:
    """To a half type, this rounds, and the value stays an f32."""

    operand: Expr
    to: DType

    @property
    def type(self) -> DType:
        return self.to.compute


@_common
class Select:
    """A choice between values that are cheap enough to compute both."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @property
    def type(self) -> DType:
        return self.then.type


Expr: TypeAlias = Var | Const | Undefined | Read | Call | Cast | Select

TRUE = Const(True, DType.bool)
FALSE = Const(False, DType.bool)


@_common
class Block:
    statements: tuple[Statement, ...] = ()
    yields: tuple[Expr, ...] = ()


@_common
class Let:
    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Check:
    """Fails the call unless the condition holds.

    With `values`, the message has a `{}` for each, and its own `{` are doubled.
    """

    condition: Expr
    message: str
    values: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Assumption(Check):
    """Unless it holds, the call belongs to another variant."""

    has_general: bool = False
    """Whether one serves every value, so that a symbolic size need not be settled."""


@_common
class If:
    """`results` take what the chosen block yields."""

    condition: Expr
    then: Block
    otherwise: Block
    results: tuple[Var, ...]


@_common
class Loop:
    """Runs `body` while `test` yields true. The body sees the test's variables.

    `carried` start as `initial`, take what each pass yields, and outlive the loop.
    """

    carried: tuple[Var, ...]
    initial: tuple[Expr, ...]
    test: Block
    body: Block
    span: Span | None = None
    over: tuple[Expr, Expr, Expr] | None = None
    """What the first carried value counts through, until a pass rebuilds the loop."""
    is_while: bool = False
    """Whether the author wrote a `while`, whose condition is at `span`."""


@dataclass(frozen=True)
class Forwarded:
    """One of the caller's own arguments, handed on as it came."""

    position: int


Operand: TypeAlias = Expr | Forwarded | str | tuple[Expr, ...] | None


@dataclass(frozen=True, eq=False)
class Invoke:
    """A call of a library op that stays a call, so that autograd records it."""

    op: Op
    dtype: DType
    operands: tuple[Operand, ...]
    results: tuple[Var, ...]
    span: Span
    where: Expr = TRUE
    """The elements that make the call. The others' results mean nothing."""


@dataclass(frozen=True, eq=False)
class Group:
    """Any number of axes, which the IR sees as one of length `count`."""

    name: str
    number: int
    count: Var


class Role(Enum):
    ARGUMENT = auto()
    RESULT = auto()
    TEMPORARY = auto()
    SCRATCH = auto()
    """Made by a schedule, so the shape function does not know it."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor of a shaped kernel. Slots count arguments, results, then the rest."""

    name: str
    role: Role
    element: DType | str
    """Its dtype, or the name of the variable that gives it."""
    type: DType
    """What an element loads as."""
    shape: tuple[Expr, ...]
    groups: tuple[Group | None, ...]
    slot: int = -1
    base: Buffer | None = None
    """The tensor of which this is the leading corner, with shorter groups."""
    limit: Expr | None = None
    """For a table of positions: each is between zero and this."""
    is_read_only: bool = False
    """Whether the kernel never writes it, so that its loads may be moved and merged."""

    @property
    def root(self) -> Buffer:
        return self.base or self


@dataclass(frozen=True, eq=False)
class Declare:
    """Matches an argument with its axes, or makes a tensor that starts as `start`."""

    buffer: Buffer
    sizes: tuple[Expr, ...]
    """The lengths of a new tensor's axes, followed for a table by its limit."""
    places: tuple[Expr | None, ...] = ()
    """For each axis, the position that `@` gives it."""
    start: Expr | Buffer | None = None
    text: str = ""
    span: Span | None = None
    is_authored: bool = False
    """Whether it is in the source. The compiler initializes and sizes its own."""


@_common
class Load:
    """Touches no memory unless `where` holds."""

    var: Var
    buffer: Buffer
    subscripts: tuple[Expr, ...]
    where: Expr = TRUE


@_common
class Store:
    """Writes a cell, or with `combine` accumulates into it."""

    buffer: Buffer
    subscripts: tuple[Expr, ...]
    value: Expr
    combine: Builtin | None = None
    span: Span | None = None
    where: Expr = TRUE
    is_safe: bool = False
    """Whether the cell is in range even at a point that has failed a check."""
    spare: Const | Buffer | None = None
    """The starting value that such a point leaves, where no earlier pass has."""
    collides: frozenset[Var] = frozenset()
    """Indices of grids. Points that differ in one may accumulate into one cell."""
    is_atomic: bool = False


class Order(Enum):
    SEQUENTIAL = auto()
    ANY = auto()
    LANES = auto()
    """A schedule runs several passes at once, and `index` is that of the first."""


@_common
class For:
    """Runs `body` for each index from `start` up to `stop`, carrying as `Loop` does.

    With `combine` it is a reduction: the one carried value starts as the identity, and
    is combined with what each pass yields.
    """

    index: Var
    start: Expr
    stop: Expr
    body: Block
    order: Order = Order.SEQUENTIAL
    carried: tuple[Var, ...] = ()
    initial: tuple[Expr, ...] = ()
    combine: Builtin | None = None

    @property
    def is_grid(self) -> bool:
        return self.order is Order.ANY and not self.carried


@dataclass(frozen=True, eq=False)
class Stage:
    """One launch: `body` at every point of a grid. What is outside runs on the host."""

    indices: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    hints: tuple[Expr, ...] = ()
    """What a schedule wants the launcher to know."""


@dataclass(frozen=True, eq=False)
class Inverse:
    """The positions at which `keys` holds each value. See runtime/core/inverse.h."""

    keys: Buffer
    starts: Buffer
    order: Buffer


@dataclass(frozen=True, eq=False)
class Invert:
    inverses: tuple[Inverse, ...]


@dataclass(frozen=True, eq=False)
class Routine:
    """The host calls a function of the runtime, which works on whole tensors."""

    name: str
    buffers: tuple[Buffer, ...]
    values: tuple[Expr, ...] = ()


Access: TypeAlias = Load | Store
Launch: TypeAlias = Stage | Invert | Routine
Statement: TypeAlias = (
    Let | Check | If | Loop | Invoke | Declare | For | Access | Launch
)
Effect: TypeAlias = Check | Declare | Store | Invert | Routine
"""A statement that matters even if nothing reads a variable of its."""


@dataclass(frozen=True, eq=False)
class Function:
    """Maps one element of each input, keyed by argument position, to the results'."""

    dtype: DType
    inputs: dict[int, Var]
    body: Block
