"""The typed IR that every back end and the interpreter read.

Note [The shape of the IR]
  - Each variable is assigned once. A branch or a loop hands values on by yielding.
  - There are no jumps: `return`, `break` and `continue` have become flags.
  - Expressions are pure and total. They cannot fail or trap on any operand, so a pass
    may move, repeat or drop one freely. What can fail is a `Check` ahead of it.
  - The operands of a `Call` or a `Select` have one type. Every conversion is a `Cast`.
  - Types are concrete: a body is lowered once for each dtype and static value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TypeAlias

from opforge.lang.builtins import Builtin
from opforge.lang.numbers import Number
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Span
from opforge.spec.dtypes import DType


@dataclass(frozen=True, eq=False)
class Var:
    """Identified by the object. The name is the author's, and need not be unique."""

    name: str
    type: DType


@dataclass(frozen=True, eq=False)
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


@dataclass(frozen=True, eq=False)
class Read:
    """A fact about an argument that is not a tensor. Only the host can evaluate it.

    Reading a `Scalar` as an integer type that cannot hold it fails the call.
    """

    position: int
    name: str
    type: DType
    field: Field = Field.VALUE
    detail: int | str | None = None


@dataclass(frozen=True, eq=False)
class Call:
    builtin: Builtin
    operands: tuple[Expr, ...]

    @property
    def type(self) -> DType:
        return DType.bool if self.builtin.is_predicate else self.operands[-1].type


@dataclass(frozen=True, eq=False)
class Cast:
    """To a half type, this rounds, and the value stays an f32."""

    operand: Expr
    to: DType

    @property
    def type(self) -> DType:
        return self.to.compute


@dataclass(frozen=True, eq=False)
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


@dataclass(frozen=True, eq=False)
class Block:
    statements: tuple[Statement, ...] = ()
    yields: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Let:
    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Check:
    """Fails the call unless the condition holds."""

    condition: Expr
    message: str


@dataclass(frozen=True, eq=False)
class If:
    """`results` take what the chosen block yields."""

    condition: Expr
    then: Block
    otherwise: Block
    results: tuple[Var, ...]


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` while `test` yields true. The body sees the test's variables.

    `carried` start as `initial`, take what each pass yields, and outlive the loop.
    """

    carried: tuple[Var, ...]
    initial: tuple[Expr, ...]
    test: Block
    body: Block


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


Statement: TypeAlias = Let | Check | If | Loop | Invoke


@dataclass(frozen=True, eq=False)
class Function:
    """Maps one element of each input, keyed by argument position, to the results'."""

    dtype: DType
    inputs: dict[int, Var]
    body: Block


def operands(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Call():
            return expr.operands
        case Cast():
            return (expr.operand,)
        case Select():
            return (expr.condition, expr.then, expr.otherwise)
    return ()


def map_operands(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    match expr:
        case Call():
            return Call(expr.builtin, tuple(map(change, expr.operands)))
        case Cast():
            return Cast(change(expr.operand), expr.to)
        case Select():
            return Select(*map(change, operands(expr)))
    return expr


def subexpressions(*roots: Expr) -> Iterator[Expr]:
    pending = list(reversed(roots))
    while pending:
        expr = pending.pop()
        yield expr
        pending += reversed(operands(expr))


def variables(*roots: Expr) -> list[Var]:
    found: list[Var] = []
    for expr in roots:
        if isinstance(expr, Var):
            found.append(expr)
        elif inner := operands(expr):
            found += variables(*inner)
    return found


def expressions(statement: Statement) -> tuple[Expr, ...]:
    """The expressions of a statement itself, without those of its blocks."""
    match statement:
        case Let():
            return (statement.value,)
        case Check() | If():
            return (statement.condition,)
        case Loop():
            return statement.initial
    return tuple(item for operand in statement.operands for item in items_of(operand))


def items_of(operand: Operand) -> tuple[Expr, ...]:
    if isinstance(operand, tuple):
        return operand
    return (operand,) if isinstance(operand, Expr) else ()


def blocks(statement: Statement) -> tuple[Block, ...]:
    match statement:
        case If():
            return (statement.then, statement.otherwise)
        case Loop():
            return (statement.test, statement.body)
    return ()


def defined(statement: Statement) -> tuple[Var, ...]:
    """The variables that a statement leaves to those after it."""
    match statement:
        case Let():
            return (statement.var,)
        case If() | Invoke():
            return statement.results
        case Loop():
            return statement.carried
    return ()


def walk(block: Block) -> Iterator[Statement]:
    for statement in block.statements:
        yield statement
        for inner in blocks(statement):
            yield from walk(inner)


def all_expressions(block: Block) -> Iterator[Expr]:
    """Every expression at any depth of a block, each as a root."""
    for statement in block.statements:
        yield from expressions(statement)
        for inner in blocks(statement):
            yield from all_expressions(inner)
    yield from block.yields


def free_variables(block: Block) -> list[Var]:
    local = {var for statement in walk(block) for var in defined(statement)}
    used = dict.fromkeys(variables(*all_expressions(block)))
    return [var for var in used if var not in local]


def map_statement(
    statement: Statement,
    expr: Callable[[Expr], Expr],
    block: Callable[[Block], Block],
) -> Statement:
    """A statement with its own expressions and its blocks changed, in order."""
    match statement:
        case Let():
            return replace(statement, value=expr(statement.value))
        case Check():
            return replace(statement, condition=expr(statement.condition))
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
            return Loop(statement.carried, initial, test, block(statement.body))

    def operand(item: Operand) -> Operand:
        if isinstance(item, tuple):
            return tuple(map(expr, item))
        return expr(item) if isinstance(item, Expr) else item

    return replace(statement, operands=tuple(map(operand, statement.operands)))


def map_expressions(block: Block, change: Callable[[Expr], Expr]) -> Block:
    """A block with every root expression, at any depth, changed."""
    statements = tuple(
        map_statement(statement, change, lambda inner: map_expressions(inner, change))
        for statement in block.statements
    )
    return Block(statements, tuple(map(change, block.yields)))


def substitute(block: Block, values: dict[Var, Expr]) -> Block:
    def change(expr: Expr) -> Expr:
        if isinstance(expr, Var):
            return values.get(expr, expr)
        return map_operands(expr, change)

    return map_expressions(block, change) if values else block
