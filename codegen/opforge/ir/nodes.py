"""The statements of the IR. Its expressions are in `expr.py`.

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
  (see `VersionKind`), of which the launcher picks one at each call. Only those are
  printed. The visitors enter the body and not the versions, so a pass that works on
  versions goes through `map_versions`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from opforge.ir.builtins import Builtin
from opforge.ir.expr import ONE, TRUE, Const, Expr, Var, node
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Span
from opforge.spec.dtypes import DType


@node
class Block:
    statements: tuple[Statement, ...] = ()
    yields: tuple[Expr, ...] = ()

    @staticmethod
    def of(*statements: Statement, yields: Iterable[Expr] = ()) -> Block:
        return Block(statements, tuple(yields))


EMPTY = Block()


@node
class Let:
    var: Var
    value: Expr


@node
class Check:
    """Fails the call unless the condition holds.

    With `values`, the message has a `{}` for each, and its own `{` are doubled.
    """

    condition: Expr
    message: str
    values: tuple[Expr, ...] = ()


@node
class Assumption(Check):
    """Unless it holds, the call belongs to another variant."""

    has_general: bool = False
    """Whether one serves every value, so that a symbolic size need not be settled."""


@node
class If:
    """`results` take what the chosen block yields."""

    condition: Expr
    then: Block
    otherwise: Block
    results: tuple[Var, ...]


@node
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


@node
class Invoke:
    """A call of a library op that stays a call, so that autograd records it."""

    op: Op
    dtype: DType
    operands: tuple[Operand, ...]
    results: tuple[Var, ...]
    span: Span
    where: Expr = TRUE
    """The elements that make the call. The others' results mean nothing."""


@node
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
    PRIVATE = auto()
    """A row in registers or on the stack. A thread has its own lanes' elements."""


@node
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
    is_residual: bool = False
    """Whether a forward saves it for its backward. See Note [Residuals]."""
    like: str = ""
    """For a residual, the result whose layout it has."""

    @property
    def root(self) -> Buffer:
        return self.base or self

    @property
    def is_written(self) -> bool:
        """Whether it is an argument that the kernel may store into, or part of one."""
        return self.role is Role.ARGUMENT and not self.is_read_only


@node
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


@node
class Allocate:
    """Uninitialized memory in the buffer's space, until the end of the block."""

    buffer: Buffer
    sizes: tuple[Expr, ...] = ()
    home: Buffer | None = None
    """The global buffer that it stands in for, and is written back to at the end."""


@node
class Load:
    """Touches no memory unless `where` holds."""

    var: Var
    buffer: Buffer
    subscripts: tuple[Expr, ...]
    where: Expr = TRUE

    @staticmethod
    def of(buffer: Buffer, subscripts: Iterable[Expr], name: str = "") -> Load:
        var = Var(name or f"{buffer.name}_value", buffer.type)
        return Load(var, buffer, tuple(subscripts))


@node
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


@node
class Prefetch:
    """Requests an element, or else the one at `index + 1`, if that is below `stop`."""

    buffer: Buffer
    subscripts: tuple[Expr, ...]
    index: Var | None = None
    stop: Expr = ONE


@node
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
    UNROLLED = auto()
    """Only the one for whole vectors, once for each that a GPU's thread can keep."""


@node
class For:
    """Runs `body` for each index from `start` up to `stop`, carrying as `Loop` does.

    With `combine` it is a reduction: each carried value starts as its identity, and is
    combined with a term that each iteration yields. See `reductions.py`.
    """

    index: Var
    start: Expr
    stop: Expr
    body: Block
    order: Order = Order.SEQUENTIAL
    carried: tuple[Var, ...] = ()
    initial: tuple[Expr, ...] = ()
    combine: tuple[Builtin, ...] = ()
    specialization: Specialization = Specialization.NONE
    is_scan: bool = False
    """Whether the author lets a schedule regroup the iterations of a sequential loop.

    `analysis/recurrences.py` finds how, from the body as it then stands.
    """
    sweep: int = 0
    """Whether its vectors, and a team's, run in rising (1) or falling (-1) order."""

    @property
    def is_grid(self) -> bool:
        return self.order is Order.ANY and not self.carried

    @property
    def range(self) -> Range:
        return Range(self.index, self.start, self.stop)


@dataclass(frozen=True)
class Range:
    """The header of a loop, or one axis of a stage."""

    index: Var
    start: Expr
    stop: Expr

    def loop(self, *statements: Statement, order: Order = Order.SEQUENTIAL) -> For:
        return For(self.index, self.start, self.stop, Block(statements), order)


@node
class ForEachLane:
    """Runs a block of `Let`s to its end for one lane, and then for the next."""

    body: Block
    results: tuple[Var, ...]
    """The body's variables that outlive it, as vectors. The others are scalars."""


@node
class Prefix:
    """In a sweep, the value that each lane starts with, given that of the first.

    Each lane's update is as in `loops/updates.py`, and they are combined in a tree.
    """

    var: Var
    first: Expr
    way: Builtin
    identity: Expr
    term: Expr
    scale: Expr | None
    resets: Expr | None


@node
class Relay:
    """The same in order. `body` is `Let`s, and yields the next lane's `results`."""

    results: tuple[Var, ...]
    first: tuple[Expr, ...]
    body: Block


@node
class Barrier:
    """The threads that share a point wait here, and then see each other's stores."""


@node
class Speculate:
    """Runs `body` with its `SPECULATIVE` calls as plain arithmetic.

    If a watched store then writes a NaN, it runs again with their strong zeros.
    """

    body: Block


@dataclass(frozen=True)
class Sweeps:
    """How a GPU runs a stage whose row loops carry values. See `target/sweeps.py`."""

    largest_team: int
    has_one_lane: bool
    is_squad: bool
    """Whether every team is a whole squad, so that its exchanges need no branch."""


@dataclass(frozen=True)
class LayoutGuide:
    """A tensor, and the axis of it that each of the stage's indices moves along."""

    buffer: Buffer
    axes: Mapping[Var, int]


@node
class Schedule:
    """How a stage may run, and the sizes from which its launcher decides."""

    guides: tuple[LayoutGuide, ...] = ()
    """The access with the most traffic, then the main store."""
    vector_axes: tuple[Var, ...] = ()
    """The stage's indices that have unit stride in some usual layout."""
    row_loops: frozenset[Var] = frozenset()
    """Inner loops that can be vectorized instead, and shared by a point's threads."""
    takes_rows: Expr | None = None
    """Whether they are. With None the launcher chooses, and may count the points."""
    is_shareable: bool = False
    """Whether the iterations of inner loops may go to different threads."""
    has_barriers: bool = False
    """Whether the threads that share a point must wait for each other's stores."""
    sweeps: Sweeps | None = None
    is_binned: bool = False
    """Whether its one store goes through shared memory. See `reduce/privatize.py`."""
    ordered_axes: int = 0
    """Along so many last axes, its one store runs in order. See `reduce/in_turn.py`."""
    is_listing: bool = False
    """Whether it fills tables in the order of its points, which no guide may change."""
    private: tuple[Buffer, ...] = ()
    """Matrices with a row for each point, each of whose elements has one thread."""
    is_split: bool = False
    """Whether its first axis is over chunks of reductions. See `loops/rfactor.py`."""
    chunks: Expr = ONE
    """How many those are, whether or not each is a point."""
    inner_length: Expr = ONE
    """The trip count of its longest inner loop, or an estimate."""
    row_stride: Expr = ONE
    """The largest stride along which its row loops walk. See `choose_schedule`."""
    repeats: Expr = ONE
    """A point's iterations, in multiples of `inner_length`."""
    index_bound: tuple[Expr, ...] = ()
    """Values whose magnitudes add up to a bound on every index that is narrowed."""


class VersionKind(Enum):
    SCALAR = auto()
    """A point at a time, with 64-bit indices. It serves any call."""
    BINNED = auto()
    """The same, but each point hands its one term to the runtime's private bins."""
    ORDERED = auto()
    """The same, but the runtime applies each point's one store when its turn comes."""
    AXIS = auto()
    """Vectorized along one of the stage's axes."""
    ROWS = auto()
    """With the row loops vectorized. On a GPU, a team of threads shares each point."""
    POINTS = auto()
    """With no lanes, but with 32-bit indices. A tile stands in for other versions."""


@node
class Version:
    """One way to run a stage. See Note [Versions of a stage]."""

    kind: VersionKind
    indices: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    axis: int | None = None
    """The vectorized axis. The body has the loop over it."""
    prologue: Block = EMPTY
    """What the host runs first."""
    vectors: frozenset[Var] = frozenset()
    """Once it is predicated, the variables that have a value for each lane."""
    is_regular: bool = True
    """Whether all lanes step evenly through memory."""
    is_tile: bool = False
    """See `target/register_tiles.py`."""
    jammed_axis: int | None = None
    jammed_points: int = 1
    """How many points along that axis the body takes at once."""
    dense: tuple[tuple[Buffer, int], ...] | None = None
    """The axes that must have unit stride for its specialized loops, if it has any."""
    raw: frozenset[Var] = frozenset()
    """Vectors that are loaded only to be stored, and so keep their bits."""
    condition: Expr = TRUE
    """What the host must find. Otherwise the next version of its kind runs."""
    kept_rows: int = 0
    """The size of its private buffers, in rows of halves."""


@node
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
    lanes: int | None = None
    """Those of a GPU's thread, where they do not follow from the cost."""


@node
class Stage:
    """One launch: `body` at every point of a grid. What is outside runs on the host."""

    indices: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    schedule: Schedule | None = None
    versions: tuple[Version, ...] = ()
    """The last one serves any call."""
    launch: LaunchInfo | None = None

    @staticmethod
    def over(
        axes: Sequence[Range], body: Block, schedule: Schedule | None = None
    ) -> Stage:
        """Each axis starts at zero. A schedule that is given here is final."""
        indices, extents = (r.index for r in axes), (r.stop for r in axes)
        return Stage(tuple(indices), tuple(extents), body, schedule)


@node
class Inverse:
    """The positions at which `keys` holds each value. See runtime/core/inverse.h."""

    keys: Buffer
    starts: Buffer
    order: Buffer


@node
class Invert:
    inverses: tuple[Inverse, ...]


@node
class Routine:
    """The host calls a function of the runtime, which works on whole tensors."""

    name: str
    buffers: tuple[Buffer, ...]
    values: tuple[Expr, ...] = ()


Access: TypeAlias = Load | Store
Launch: TypeAlias = Stage | Invert | Routine
Handover: TypeAlias = Prefix | Relay
Lowered: TypeAlias = (
    Allocate | Prefetch | LookAhead | ForEachLane | Speculate | Barrier | Handover
)
"""The statements that only the passes in `target/` make."""
Statement: TypeAlias = (
    Let | Check | If | Loop | Invoke | Declare | For | Access | Launch | Lowered
)
Effect: TypeAlias = (
    Check | Declare | Store | Invert | Routine | Allocate | Prefetch | Barrier
)
"""A statement that matters even if nothing reads a variable of its."""


@node
class Function:
    """Maps one element of each input, keyed by argument position, to the results'."""

    dtype: DType
    inputs: dict[int, Var]
    body: Block
