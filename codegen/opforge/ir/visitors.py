"""Walks and rebuilds the IR, by a table of what each statement's fields hold.

Every pass comes through these functions, so they test for the commonest nodes first.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from types import UnionType
from typing import Any, NamedTuple, TypeVar

from opforge import ir
from opforge.ir.expr import Call, Cast, Const, Expr, Select, Var, operands
from opforge.ir.nodes import Block, Let, Statement

_S = TypeVar("_S")


class _Fields(NamedTuple):
    reads: tuple[str, ...] = ()
    """Expressions, or tuples and records of them, in the order of evaluation."""
    holds: tuple[str, ...] = ()
    """Blocks."""
    defines: str = ""
    """The variable or variables that it leaves to the statements after it."""
    binds: str = ""
    """Those that only its own blocks see."""


class _Table(dict[type, _Fields]):
    def __missing__(self, kind: type) -> _Fields:
        """A kind of check has the fields of any other, and a number has none."""
        self[kind] = self[ir.Check] if issubclass(kind, ir.Check) else _Fields()
        return self[kind]


_FIELDS = _Table(
    {
        ir.Let: _Fields(("value",), defines="var"),
        ir.Check: _Fields(("condition", "values")),
        ir.If: _Fields(("condition",), ("then", "otherwise"), "results"),
        ir.Loop: _Fields(("initial",), ("test", "body"), "carried"),
        ir.For: _Fields(("start", "stop", "initial"), ("body",), "carried", "index"),
        ir.Invoke: _Fields(("operands", "where"), defines="results"),
        ir.Declare: _Fields(("sizes", "places", "start")),
        ir.Load: _Fields(("subscripts", "where"), defines="var"),
        ir.Store: _Fields(("subscripts", "value", "where")),
        ir.Stage: _Fields(("extents", "schedule"), ("body",), binds="indices"),
        ir.Schedule: _Fields(
            (
                *("takes_rows", "chunks", "inner_length"),
                *("row_stride", "repeats", "index_bound"),
            )
        ),
        ir.Routine: _Fields(("values",)),
        ir.Allocate: _Fields(("sizes",)),
        ir.Prefetch: _Fields(("subscripts", "stop")),
        ir.LookAhead: _Fields(("subscripts", "ownership"), defines="var"),
        ir.ForEachLane: _Fields(holds=("body",), defines="results"),
        ir.Speculate: _Fields(holds=("body",)),
        ir.Prefix: _Fields(
            ("first", "identity", "term", "scale", "resets"), defines="var"
        ),
        ir.Relay: _Fields(("first",), ("body",), "results"),
    }
)
_EXPRESSIONS = frozenset({Var, Const, Call, Cast, Select, ir.Read, ir.Undefined})


def map_operands(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    if type(expr) is Call:
        return Call(expr.builtin, tuple(map(change, expr.operands)))
    if type(expr) is Cast:
        return Cast(change(expr.operand), expr.to)
    if type(expr) is Select:
        return Select(change(expr.condition), change(expr.then), change(expr.otherwise))
    return expr


def with_values(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """The expression with some of its variables replaced."""
    if type(expr) is Var:
        return values.get(expr, expr)
    return map_operands(expr, lambda inner: with_values(inner, values))


def subexpressions(*roots: Expr) -> Iterator[Expr]:
    pending = list(reversed(roots))
    while pending:
        yield (expr := pending.pop())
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


def expressions(owner: object) -> tuple[Expr, ...]:
    """Those of a statement itself, without its blocks', or those of an operand."""
    if type(owner) is Let:
        return (owner.value,)
    if type(owner) in _EXPRESSIONS:
        return (owner,)  # type: ignore[return-value]
    if type(owner) is not tuple:
        owner = [getattr(owner, name) for name in _FIELDS[type(owner)].reads]
    found: list[Any] = []
    for part in owner:
        found += [part] if type(part) in _EXPRESSIONS else expressions(part)
    return tuple(found)


def blocks(statement: Statement) -> tuple[Block, ...]:
    names = _FIELDS[type(statement)].holds
    return tuple([getattr(statement, name) for name in names]) if names else ()


def _variables_in(statement: Statement, field: str) -> tuple[Var, ...]:
    found = getattr(statement, field) if field else ()
    return found if type(found) is tuple else (found,)


def defined(statement: Statement) -> tuple[Var, ...]:
    """The variables that a statement leaves to those after it."""
    return _variables_in(statement, _FIELDS[type(statement)].defines)


def introduced(statement: Statement) -> tuple[Var, ...]:
    """Those that only its own blocks see, and those that it defines."""
    binds = _FIELDS[type(statement)].binds
    own = defined(statement)
    return _variables_in(statement, binds) + own if binds else own


def definitions(*statements: Statement) -> dict[Var, Statement]:
    """Each variable that they introduce, at any depth."""
    return {var: s for s in within(*statements) for var in introduced(s)}


def incoming(statement: ir.If | ir.Loop | ir.For, var: Expr) -> tuple[Expr, Expr]:
    """What each side of a branch, or a loop's start and its body, give a variable."""
    at = defined(statement).index(var)
    if isinstance(statement, ir.If):
        return statement.then.yields[at], statement.otherwise.yields[at]
    return statement.initial[at], statement.body.yields[at]


def ranges(statement: Statement) -> list[ir.Range]:
    """Those of a counted loop, or of a stage's axes."""
    if isinstance(statement, ir.Stage):
        pairs = zip(statement.indices, statement.extents, strict=True)
        return [ir.Range(index, ir.ZERO, extent) for index, extent in pairs]
    return [statement.range] if isinstance(statement, ir.For) else []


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


def find(kind: type[_S], *statements: Statement) -> list[_S]:
    return [s for s in within(*statements) if isinstance(s, kind)]


def contains(kinds: type | UnionType, *statements: Statement) -> bool:
    return any(isinstance(s, kinds) for s in within(*statements))


def all_expressions(block: Block) -> list[Expr]:
    """Every expression at any depth of a block, each as a root."""
    found: list[Expr] = []
    for statement in block.statements:
        found += expressions(statement)
        for inner in blocks(statement):
            found += all_expressions(inner)
    return [*found, *block.yields]


def free_variables(code: Block | Statement) -> list[Var]:
    block = code if isinstance(code, Block) else Block((code,))
    local = definitions(*block.statements)
    used = dict.fromkeys(variables(*all_expressions(block)))
    return [var for var in used if var not in local]


def _map_reads(owner: Any, change: Callable[[Expr], Expr]) -> dict[str, Any]:
    def part(value: Any) -> Any:
        if type(value) in _EXPRESSIONS:
            return change(value)
        if type(value) is tuple:
            return tuple(map(part, value))
        is_record = type(value) is ir.Schedule
        return replace(value, **_map_reads(value, change)) if is_record else value

    return {name: part(getattr(owner, name)) for name in _FIELDS[type(owner)].reads}


def map_statement(
    statement: Statement, expr: Callable[[Expr], Expr], block: Callable[[Block], Block]
) -> Statement:
    """A statement with its own expressions and then its blocks changed, in order."""
    if type(statement) is Let:
        return Let(statement.var, expr(statement.value))
    fields = _map_reads(statement, expr)
    for name in _FIELDS[type(statement)].holds:
        fields[name] = block(getattr(statement, name))
    if type(statement) is ir.Loop:
        fields["over"] = None
    return replace(statement, **fields)


def map_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    if not _FIELDS[type(statement)].holds:
        return statement
    return map_statement(statement, lambda expr: expr, change)


def map_definitions(statement: _S, change: Callable[[Var], Var]) -> _S:
    """A statement that introduces other variables. Their uses are left as they are."""
    fields: dict[str, Any] = {}
    for name in filter(None, _FIELDS[type(statement)][2:]):
        own = getattr(statement, str(name))
        fields[str(name)] = change(own) if type(own) is Var else tuple(map(change, own))
    return replace(statement, **fields) if fields else statement  # type: ignore[type-var]


def map_expressions(block: Block, change: Callable[[Expr], Expr]) -> Block:
    """A block with every root expression, at any depth, changed."""
    statements = tuple(
        map_statement(statement, change, lambda inner: map_expressions(inner, change))
        for statement in block.statements
    )
    return Block(statements, tuple(map(change, block.yields)))


def substitute(block: Block, values: Mapping[Var, Expr]) -> Block:
    return map_expressions(block, lambda e: with_values(e, values)) if values else block


def rewrite(block: Block, change: Callable[[Statement], Iterable[Statement]]) -> Block:
    """A block with each statement, at any depth, replaced. Inner ones go first."""
    statements: list[Statement] = []
    for statement in block.statements:
        statements += change(map_blocks(statement, lambda b: rewrite(b, change)))
    return Block(tuple(statements), block.yields)


def rewrite_each(
    kind: type[_S], block: Block, change: Callable[[_S], Iterable[Statement]]
) -> Block:
    return rewrite(block, lambda s: change(s) if isinstance(s, kind) else [s])


def without(kinds: type | UnionType, *statements: Statement) -> tuple[Statement, ...]:
    kept = rewrite(Block(statements), lambda s: [] if isinstance(s, kinds) else [s])
    return kept.statements


def map_stages(host: Block, change: Callable[[ir.Stage], Iterable[Statement]]) -> Block:
    """The host's code with each stage replaced. The stages' bodies are not entered."""
    statements: list[Statement] = []
    for statement in host.statements:
        if isinstance(statement, ir.Stage):
            statements += change(statement)
        else:
            statements.append(map_blocks(statement, lambda b: map_stages(b, change)))
    return Block(tuple(statements), host.yields)


def map_versions(
    host: Block,
    change: Callable[[ir.Version], ir.Version],
    kinds: Collection[ir.VersionKind],
) -> Block:
    def in_stage(stage: ir.Stage) -> list[Statement]:
        new = tuple(change(v) if v.kind in kinds else v for v in stage.versions)
        return [stage if new == stage.versions else replace(stage, versions=new)]

    return map_stages(host, in_stage)
