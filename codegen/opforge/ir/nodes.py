"""The nodes of the IR.

Note [The shape of the IR]
  - Each variable is assigned once. A branch or a loop hands values on by yielding.
  - There are no jumps: `return`, `break` and `continue` have become flags.
  - Expressions are pure and total. They cannot fail or trap on any operand, so a pass
    may move, repeat or drop one freely. What can fail is a `Check` ahead of it.
  - The operands of a `Call` or a `Select` have one type. Every conversion is a `Cast`.
  - Memory is reached only by `Load` and `Store`, whose subscripts must be in range.
  - Types are concrete: a body is lowered once for each dtype and static value.

Note [Versions of a stage]
  A stage's `body` says what each point does. The last passes compile it into `versions`
  (scalar, vectorized along an axis, vectorized over rows), of which the launcher picks
  one at each call. Only those are printed. The visitors enter the body and not the
  versions, so a pass that works on versions goes through `vectorize.map_versions`.
"""

from __future__ import annotations

from collections.abc import Mapping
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
    repeats: Var | None = None
    """One with the same value in another scope. The C++ gives both one name."""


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

    `carried` start as `initial`, take what each iteration yields, and outlive the loop.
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


class MemorySpace(Enum):
    GLOBAL = auto()
    SHARED = auto()
    """On a GPU's chip, and seen only by the threads that share a point."""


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
    """The tensor of which this is the leading subview, with shorter groups."""
    limit: Expr | None = None
    """For a table of positions: each is between zero and this."""
    is_read_only: bool = False
    """Whether the kernel never writes it, so that its loads may be moved and merged."""
    space: MemorySpace = MemorySpace.GLOBAL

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


@dataclass(frozen=True, eq=False)
class Allocate:
    """Uninitialized memory in the buffer's space, until the end of the block."""

    buffer: Buffer
    sizes: tuple[Expr, ...] = ()
    home: Buffer | None = None
    """The global buffer that it stands in for, and is written back to at the end."""


@_common
class Load:
    """Touches no memory unless `where` holds."""

    var: Var
    buffer: Buffer
    subscripts: tuple[Expr, ...]
    where: Expr = TRUE


@_common
class Store:
    """Writes an element, or with `combine` accumulates into it."""

    buffer: Buffer
    subscripts: tuple[Expr, ...]
    value: Expr
    combine: Builtin | None = None
    span: Span | None = None
    where: Expr = TRUE
    is_safe: bool = False
    """Whether the element is in range even at a point that has failed a check."""
    spare: Const | Buffer | None = None
    """The starting value that such a point leaves, where no earlier stage has."""
    collides: frozenset[Var] = frozenset()
    """Indices of grids. Points that differ in one may accumulate into one element."""
    is_atomic: bool = False
    is_watched: bool = False
    """Whether a NaN stored here makes the enclosing `Speculate` run again."""


@dataclass(frozen=True, eq=False)
class Prefetch:
    """Requests what the subscripts address at `index + 1`, if that is below `stop`."""

    buffer: Buffer
    subscripts: tuple[Expr, ...]
    index: Var
    stop: Expr


@dataclass(frozen=True, eq=False)
class LookAhead:
    """Guesses the key that a load will give some iterations later, for a prefetch."""

    var: Var
    buffer: Buffer
    subscripts: tuple[Expr, ...]
    ownership: tuple[Expr, ...] = ()
    """Where threads divide the rows by key: the current key, and how many they are."""


class Order(Enum):
    SEQUENTIAL = auto()
    ANY = auto()
    LANES = auto()
    """A schedule runs several iterations at once, and `index` is that of the first."""


class Specialization(Enum):
    """The further copies that a vector loop is compiled in."""

    NONE = auto()
    DENSE = auto()
    """One for whole vectors of unit stride, which runs if `Version.dense` holds."""
    BROAD = auto()
    """That, and one that is several vectors wide, to overlap its inner loops."""


@_common
class For:
    """Runs `body` for each index from `start` up to `stop`, carrying as `Loop` does.

    With `combine` it is a reduction: the one carried value starts as the identity, and
    is combined with what each iteration yields.
    """

    index: Var
    start: Expr
    stop: Expr
    body: Block
    order: Order = Order.SEQUENTIAL
    carried: tuple[Var, ...] = ()
    initial: tuple[Expr, ...] = ()
    combine: Builtin | None = None
    specialization: Specialization = Specialization.NONE

    @property
    def is_grid(self) -> bool:
        return self.order is Order.ANY and not self.carried


@dataclass(frozen=True, eq=False)
class ForEachLane:
    """Runs a block of `Let`s to its end for one lane, and then for the next."""

    body: Block
    results: tuple[Var, ...]
    """The body's variables that outlive it, as vectors. The others are scalars."""


@dataclass(frozen=True, eq=False)
class Speculate:
    """Runs `body` with its `SPECULATIVE` calls as plain arithmetic.

    If a watched store then writes a NaN, it runs again with their strong zeros.
    """

    body: Block


@dataclass(frozen=True)
class LayoutGuide:
    """A tensor, and the axis of it that each of the stage's indices moves along."""

    buffer: Buffer
    axes: Mapping[Var, int]


_ONE = Const(1, DType.i64)
_EMPTY = Block()


@dataclass(frozen=True, eq=False)
class Schedule:
    """How a stage may run, and the sizes from which its launcher decides."""

    guides: tuple[LayoutGuide, ...] = ()
    """The access with the most traffic, then the main store."""
    vector_axes: tuple[Var, ...] = ()
    """The stage's indices that have unit stride in some usual layout."""
    row_loops: frozenset[Var] = frozenset()
    """Inner loops that can be vectorized instead, and shared by a point's threads."""
    is_shareable: bool = False
    """Whether the iterations of inner loops may go to different threads."""
    is_binned: bool = False
    """Whether its one store goes through shared memory. See `reduce/privatize.py`."""
    private: tuple[Buffer, ...] = ()
    """Matrices with a row for each point, each of whose elements has one thread."""
    is_split: bool = False
    """Whether its first axis is over chunks of reductions. See `loops/rfactor.py`."""
    inner_length: Expr = _ONE
    """The trip count of its longest inner loop, or an estimate."""
    row_stride: Expr = _ONE
    """The largest stride along which its row loops walk."""
    repeats: Expr = _ONE
    """How often each point runs those loops."""
    index_bound: tuple[Expr, ...] = ()
    """Values whose magnitudes add up to a bound on every index that is narrowed."""


class VersionKind(Enum):
    SCALAR = auto()
    """A point at a time, with 64-bit indices. It serves any call."""
    BINNED = auto()
    """The same, but each point hands its one term to the runtime's private bins."""
    AXIS = auto()
    """Vectorized along one of the stage's axes."""
    ROWS = auto()
    """With the row loops vectorized. On a GPU, a team of threads shares each point."""


@dataclass(frozen=True, eq=False)
class Version:
    """One way to run a stage. See Note [Versions of a stage]."""

    kind: VersionKind
    indices: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    axis: int | None = None
    """The vectorized axis. The body has the loop over it."""
    prologue: Block = _EMPTY
    """What the host runs first."""
    vectors: frozenset[Var] = frozenset()
    """Once it is predicated, the variables that have a value for each lane."""
    is_regular: bool = True
    """Whether all lanes step evenly through memory."""
    jammed_axis: int | None = None
    jammed_points: int = 1
    """How many points along that axis the body takes at once."""
    dense: tuple[tuple[Buffer, int], ...] | None = None
    """The axes that must have unit stride for its specialized loops, if it has any."""
    raw: frozenset[Var] = frozenset()
    """Vectors that are loaded only to be stored, and so keep their bits."""


@dataclass(frozen=True, eq=False)
class LaunchInfo:
    """What one back end's launcher is told about a stage, besides its schedule."""

    cost: int
    """Instructions for one point, with one iteration of each loop."""
    held_values: int
    """An estimate of the registers that each lane takes."""
    has_loop: bool
    can_fail: bool
    raises_alarm: bool = False
    """Whether a fault makes every float result NaN."""
    keeps_target: Expr | None = None
    """Whether a fault must leave an in-place target alone."""
    spaces_lanes: bool = False
    """Whether a thread's lanes lie apart, so that a warp's atomics are adjacent."""
    adds_in_order: bool = False
    """Whether its points accumulate in sequential loops."""


@dataclass(frozen=True, eq=False)
class Stage:
    """One launch: `body` at every point of a grid. What is outside runs on the host."""

    indices: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    schedule: Schedule | None = None
    versions: tuple[Version, ...] = ()
    """The last one serves any call."""
    launch: LaunchInfo | None = None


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
Lowered: TypeAlias = Allocate | Prefetch | LookAhead | ForEachLane | Speculate
"""The statements that only the passes in `target/` make."""
Statement: TypeAlias = (
    Let | Check | If | Loop | Invoke | Declare | For | Access | Launch | Lowered
)
Effect: TypeAlias = Check | Declare | Store | Invert | Routine | Allocate | Prefetch
"""A statement that matters even if nothing reads a variable of its."""


@dataclass(frozen=True, eq=False)
class Function:
    """Maps one element of each input, keyed by argument position, to the results'."""

    dtype: DType
    inputs: dict[int, Var]
    body: Block
