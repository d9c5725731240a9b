"""The typed IR that every back end and the interpreter read.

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

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TypeAlias, TypeVar, dataclass_transform

from opforge.lang.builtins import Builtin
from opforge.lang.numbers import Number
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
    """The condition, if the author wrote a `while`."""
    over: tuple[Expr, Expr, Expr] | None = None
    """What the first carried value counts through, until a pass rebuilds the loop."""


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


# Every pass comes through the functions below. They test for the common nodes first,
# and without `match`, which takes several times as long on classes.


def operands(expr: Expr) -> tuple[Expr, ...]:
    if type(expr) is Call:
        return expr.operands
    if type(expr) is Cast:
        return (expr.operand,)
    if type(expr) is Select:
        return (expr.condition, expr.then, expr.otherwise)
    return ()


def map_operands(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    if type(expr) is Call:
        return Call(expr.builtin, tuple(map(change, expr.operands)))
    if type(expr) is Cast:
        return Cast(change(expr.operand), expr.to)
    if type(expr) is Select:
        return Select(change(expr.condition), change(expr.then), change(expr.otherwise))
    return expr


def subexpressions(*roots: Expr) -> Iterator[Expr]:
    pending = list(reversed(roots))
    while pending:
        expr = pending.pop()
        yield expr
        pending += reversed(operands(expr))


def variables(*roots: Expr) -> list[Var]:
    """From left to right, with repeats."""
    found: list[Var] = []
    pending = list(roots)
    while pending:
        if type(expr := pending.pop()) is Var:
            found.append(expr)
        elif type(expr) is not Const:
            pending += operands(expr)
    return found[::-1]


def expressions(statement: Statement) -> tuple[Expr, ...]:
    """The expressions of a statement itself, without those of its blocks."""
    if isinstance(statement, Let):
        return (statement.value,)
    match statement:
        case Check():
            return (statement.condition, *statement.values)
        case If():
            return (statement.condition,)
        case Loop():
            return statement.initial
        case For():
            return (statement.start, statement.stop, *statement.initial)
        case Load():
            return (*statement.subscripts, statement.where)
        case Store():
            return (*statement.subscripts, statement.value, statement.where)
        case Stage():
            return statement.extents + statement.hints
        case Declare():
            given = (*statement.sizes, *statement.places, statement.start)
            return tuple(item for item in given if isinstance(item, Expr))
        case Invert():
            return ()
        case Routine():
            return statement.values
    items = (item for operand in statement.operands for item in items_of(operand))
    return (*items, statement.where)


def items_of(operand: Operand) -> tuple[Expr, ...]:
    if isinstance(operand, tuple):
        return operand
    return (operand,) if isinstance(operand, Expr) else ()


def blocks(statement: Statement) -> tuple[Block, ...]:
    if type(statement) is Let:
        return ()
    if type(statement) is If:
        return (statement.then, statement.otherwise)
    if type(statement) is Loop:
        return (statement.test, statement.body)
    if type(statement) is For or isinstance(statement, Stage):
        return (statement.body,)
    return ()


def defined(statement: Statement) -> tuple[Var, ...]:
    """The variables that a statement leaves to those after it."""
    if type(statement) is Let or type(statement) is Load:
        return (statement.var,)
    if type(statement) is If or type(statement) is Invoke:
        return statement.results
    if type(statement) is Loop or type(statement) is For:
        return statement.carried
    return ()


def introduced(statement: Statement) -> tuple[Var, ...]:
    """Those that it defines, and those that only its own blocks see."""
    if type(statement) is Let:
        return (statement.var,)
    if type(statement) is For:
        return (statement.index, *statement.carried)
    return statement.indices if isinstance(statement, Stage) else defined(statement)


def incoming(statement: If | Loop | For, var: Expr) -> tuple[Expr, Expr]:
    """What each side of a branch, or a loop's start and its body, give a variable."""
    at = defined(statement).index(var)
    if isinstance(statement, If):
        return statement.then.yields[at], statement.otherwise.yields[at]
    return statement.initial[at], statement.body.yields[at]


def walk(block: Block) -> Iterator[Statement]:
    return within(*block.statements)


def within(*statements: Statement) -> Iterator[Statement]:
    """Some statements, and all that they hold."""
    pending = list(reversed(statements))
    while pending:
        yield (statement := pending.pop())
        if type(statement) is not Let:
            for inner in reversed(blocks(statement)):
                pending += reversed(inner.statements)


def all_expressions(block: Block) -> list[Expr]:
    """Every expression at any depth of a block, each as a root."""
    found: list[Expr] = []
    for statement in block.statements:
        found += expressions(statement)
        for inner in blocks(statement):
            found += all_expressions(inner)
    return [*found, *block.yields]


def free_variables(block: Block) -> list[Var]:
    local = {var for statement in walk(block) for var in introduced(statement)}
    used = dict.fromkeys(variables(*all_expressions(block)))
    return [var for var in used if var not in local]


def map_statement(
    statement: Statement,
    expr: Callable[[Expr], Expr],
    block: Callable[[Block], Block],
) -> Statement:
    """A statement with its own expressions and its blocks changed, in order."""
    if isinstance(statement, Let):
        return Let(statement.var, expr(statement.value))
    match statement:
        case Check():
            condition, *values = map(expr, expressions(statement))
            return replace(statement, condition=condition, values=tuple(values))
        case If():
            condition = expr(statement.condition)
            return If(
                condition,
                block(statement.then),
                block(statement.otherwise),
                statement.results,
            )
        case Loop():
            initial = tuple(map(expr, statement.initial))
            test = block(statement.test)
            body = block(statement.body)
            return Loop(statement.carried, initial, test, body, statement.span)
        case For():
            start, stop, *first = map(expr, expressions(statement))
            body = block(statement.body)
            return replace(
                statement, start=start, stop=stop, initial=tuple(first), body=body
            )
        case Load():
            *at, where = map(expr, expressions(statement))
            return Load(statement.var, statement.buffer, tuple(at), where)
        case Store():
            *at, value, where = map(expr, expressions(statement))
            return replace(statement, subscripts=tuple(at), value=value, where=where)
        case Stage():
            extents = tuple(map(expr, statement.extents))
            hints, body = tuple(map(expr, statement.hints)), block(statement.body)
            return replace(statement, extents=extents, body=body, hints=hints)
        case Declare(sizes=sizes, places=places, start=begins):
            return replace(
                statement,
                sizes=tuple(map(expr, sizes)),
                places=tuple(place and expr(place) for place in places),
                start=expr(begins) if isinstance(begins, Expr) else begins,
            )
        case Invert():
            return statement
        case Routine():
            return replace(statement, values=tuple(map(expr, statement.values)))

    def operand(item: Operand) -> Operand:
        if isinstance(item, tuple):
            return tuple(map(expr, item))
        return expr(item) if isinstance(item, Expr) else item

    changed = tuple(map(operand, statement.operands))
    return replace(statement, operands=changed, where=expr(statement.where))


def map_expressions(block: Block, change: Callable[[Expr], Expr]) -> Block:
    """A block with every root expression, at any depth, changed."""
    statements = tuple(
        map_statement(statement, change, lambda inner: map_expressions(inner, change))
        for statement in block.statements
    )
    return Block(statements, tuple(map(change, block.yields)))


def substitute(block: Block, values: dict[Var, Expr]) -> Block:
    def change(expr: Expr) -> Expr:
        if type(expr) is Var:
            return values.get(expr, expr)
        return map_operands(expr, change)

    return map_expressions(block, change) if values else block


def rewrite(block: Block, change: Callable[[Statement], Iterable[Statement]]) -> Block:
    """A block with each statement, at any depth, replaced. Inner ones go first."""
    statements: list[Statement] = []
    for statement in block.statements:
        statements += change(
            map_blocks(statement, lambda inner: rewrite(inner, change))
        )
    return Block(tuple(statements), block.yields)


def map_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    if not blocks(statement):
        return statement
    return map_statement(statement, lambda expr: expr, change)
