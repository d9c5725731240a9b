"""Common subexpression elimination, by value numbering within each scope.

Note [Passes may repeat a variable]
A derivative recomputes many values, and does so by emitting the same statements again.
A variable then means its nearest definition. Value numbering restores single
assignment, by giving each later definition a new variable, so such a pass ends with it.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import replace

from opforge import ir
from opforge.ir import builder as build
from opforge.ir.equality import structural_key
from opforge.opt.dead_stores import eliminate_dead_stores


def simplify(block: ir.Block, results: Collection[ir.Buffer] | None = None) -> ir.Block:
    """Computes equal values once, and drops what the yields and results do not need."""
    return eliminate_dead_stores(number_values(block), results)


def number_values(block: ir.Block) -> ir.Block:
    """Removes repeated expressions, repeated loads of read-only buffers, and copies."""
    return _ValueNumbering(set(), {}, {}).block(block)


def rename_definitions(statement: ir.Statement, variables: set[ir.Var]) -> ir.Statement:
    """The statement, defining new variables in place of `variables`."""
    if variables.isdisjoint(ir.defined(statement)):
        return statement
    if isinstance(statement, ir.Let):
        return ir.Let(ir.Var(statement.var.name, statement.var.type), statement.value)
    return (
        _ValueNumbering(set(variables), {}, {})
        .block(ir.Block((statement,)))
        .statements[0]
    )


class _ValueNumbering:
    """One scope. A variable keeps its identity where it is first defined."""

    def __init__(
        self,
        seen: set[ir.Var],
        replacements: dict[ir.Var, ir.Expr],
        available: dict[Hashable, ir.Var],
    ) -> None:
        self._seen, self._replacements, self._available = seen, replacements, available

    def block(self, block: ir.Block) -> ir.Block:
        statements = [new for s in block.statements if (new := self._statement(s))]
        return ir.Block(tuple(statements), tuple(map(self._expr, block.yields)))

    def _inner(self) -> _ValueNumbering:
        return _ValueNumbering(
            self._seen, dict(self._replacements), dict(self._available)
        )

    def _expr(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Var):
            return self._replacements.get(expr, expr)
        if isinstance(expr, ir.Select):
            return build.select(*map(self._expr, ir.operands(expr)))
        return ir.map_operands(expr, self._expr)

    def _define(self, var: ir.Var) -> ir.Var:
        own = ir.Var(var.name, var.type) if var in self._seen else var
        self._seen.add(var)
        self._replacements[var] = own
        return own

    def _define_once(self, var: ir.Var, value: Hashable) -> ir.Var | None:
        """The variable to define, unless another has the value already."""
        if value in self._available:
            self._replacements[var] = self._available[value]
            return None
        self._available[value] = self._define(var)
        return self._available[value]

    def _statement(self, statement: ir.Statement) -> ir.Statement | None:
        if isinstance(statement, ir.For | ir.Loop):
            return self._loop(statement)
        new = ir.map_statement(statement, self._expr, lambda b: self._inner().block(b))
        match new:
            case ir.Let(var, ir.Var() | ir.Const() as value):
                self._replacements[var] = value
                return None
            case ir.Let(var, value):
                own = self._define_once(var, structural_key(value))
                return ir.Let(own, value) if own else None
            case ir.Load(var, buffer, subscripts) if buffer.is_read_only:
                own = self._define_once(var, (buffer, *map(structural_key, subscripts)))
                return replace(new, var=own) if own else None
            case ir.Load(var):
                return replace(new, var=self._define(var))
            case ir.If() | ir.Invoke():
                return replace(new, results=tuple(map(self._define, new.results)))
        return new

    def _loop(self, loop: ir.For | ir.Loop) -> ir.Statement:
        initial = tuple(map(self._expr, loop.initial))
        if isinstance(loop, ir.For):
            loop = replace(
                loop, start=self._expr(loop.start), stop=self._expr(loop.stop)
            )
        carried = tuple(map(self._define, loop.carried))
        inner = self._inner()
        if isinstance(loop, ir.For):
            loop = replace(loop, index=inner._define(loop.index))
        else:
            loop = replace(loop, test=inner.block(loop.test))
        body = inner.block(loop.body)
        return replace(loop, carried=carried, initial=initial, body=body)
