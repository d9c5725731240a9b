"""Walks and rebuilds the IR.

Every pass comes through these functions. They test for the common nodes first, and
without `match`, which takes several times as long on classes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from opforge.ir.nodes import (
    Allocate,
    Block,
    Call,
    Cast,
    Check,
    Const,
    Declare,
    Expr,
    For,
    ForEachLane,
    If,
    Invert,
    Invoke,
    Let,
    Load,
    LookAhead,
    Loop,
    Operand,
    Prefetch,
    Routine,
    Schedule,
    Select,
    Speculate,
    Stage,
    Statement,
    Store,
    Var,
)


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
        case Stage(_, extents, _, schedule):
            return extents + _launch_sizes(schedule) if schedule else extents
        case Declare():
            given = (*statement.sizes, *statement.places, statement.start)
            return tuple(item for item in given if isinstance(item, Expr))
        case Invert() | ForEachLane() | Speculate():
            return ()
        case Allocate():
            return statement.sizes
        case Prefetch():
            return (*statement.subscripts, statement.stop)
        case LookAhead():
            return statement.subscripts + statement.ownership
        case Routine():
            return statement.values
    items = (item for operand in statement.operands for item in items_of(operand))
    return (*items, statement.where)


def _launch_sizes(schedule: Schedule) -> tuple[Expr, ...]:
    sizes = schedule.inner_length, schedule.row_stride, schedule.repeats
    return sizes + schedule.index_bound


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
    if isinstance(statement, (For, Stage, ForEachLane, Speculate)):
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
    if type(statement) is ForEachLane:
        return statement.results
    return (statement.var,) if type(statement) is LookAhead else ()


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
            return replace(statement, initial=initial, test=test, body=body, over=None)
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
            if schedule := statement.schedule:
                length, stride, repeats, *bound = map(expr, _launch_sizes(schedule))
                schedule = replace(
                    schedule,
                    inner_length=length,
                    row_stride=stride,
                    repeats=repeats,
                    index_bound=tuple(bound),
                )
            body = block(statement.body)
            return replace(statement, extents=extents, body=body, schedule=schedule)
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
        case ForEachLane() | Speculate():
            return replace(statement, body=block(statement.body))
        case Allocate():
            return replace(statement, sizes=tuple(map(expr, statement.sizes)))
        case Prefetch():
            *at, stop = map(expr, expressions(statement))
            return replace(statement, subscripts=tuple(at), stop=stop)
        case LookAhead(_, _, subscripts, ownership):
            return replace(
                statement,
                subscripts=tuple(map(expr, subscripts)),
                ownership=tuple(map(expr, ownership)),
            )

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
