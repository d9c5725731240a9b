"""Common subexpression elimination, by value numbering within each scope.

Note [Passes may repeat a variable]
A derivative recomputes many values, and does so by emitting the same statements again.
A variable then means its nearest definition. Value numbering restores single
assignment, by giving each later definition a new variable, so such a pass ends with it.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace

from opforge import ir
from opforge.opt.dce import eliminate_dead_stores


def simplify(block: ir.Block, results: Collection[ir.Buffer] | None = None) -> ir.Block:
    """Computes equal values once, and drops what the yields and results do not need."""
    return eliminate_dead_stores(number_values(block), results)


def number_values(block: ir.Block) -> ir.Block:
    """Removes repeated expressions, repeated loads of read-only buffers, and copies."""
    return _Scope(set()).block(block)


def rename_definitions(statement: ir.Statement, variables: set[ir.Var]) -> ir.Statement:
    """The statement, defining new variables in place of `variables`."""
    if variables.isdisjoint(ir.defined(statement)):
        return statement
    if isinstance(statement, ir.Let):
        return ir.Let(replace(statement.var), statement.value)
    return _Scope(set(variables)).block(ir.Block.of(statement)).statements[0]


@dataclass
class _Scope:
    """A variable keeps its identity where it is first defined."""

    seen: set[ir.Var]
    replacements: dict[ir.Var, ir.Expr] = field(default_factory=dict)
    available: dict[Hashable, ir.Var] = field(default_factory=dict)

    def block(self, block: ir.Block) -> ir.Block:
        statements = [new for s in block.statements if (new := self._statement(s))]
        return ir.Block.of(*statements, yields=map(self._expr, block.yields))

    def _inner(self) -> _Scope:
        return _Scope(self.seen, dict(self.replacements), dict(self.available))

    def _expr(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Var):
            return self.replacements.get(expr, expr)
        if isinstance(expr, ir.Select):
            return ir.select(*map(self._expr, ir.operands(expr)))
        return ir.map_operands(expr, self._expr)

    def _define(self, var: ir.Var) -> ir.Var:
        own = self.replacements[var] = replace(var) if var in self.seen else var
        self.seen.add(var)
        return own

    def _statement(self, statement: ir.Statement) -> ir.Statement | None:
        if isinstance(statement, ir.For | ir.Loop):
            return self._loop(statement)
        new = ir.map_statement(statement, self._expr, lambda b: self._inner().block(b))
        match new:
            case ir.Let(var, ir.Var() | ir.Const() as value):
                self.replacements[var] = value
                return None
            case ir.Let(var, value):
                key = ir.structural_key(value)
            case ir.Load(var, buffer, subscripts) if buffer.is_read_only:
                key = buffer, *map(ir.structural_key, subscripts)
            case _:
                return ir.map_definitions(new, self._define)
        if key in self.available:
            self.replacements[var] = self.available[key]
            return None
        own = self.available[key] = self._define(var)
        return new if own is var else replace(new, var=own)

    def _loop(self, given: ir.For | ir.Loop) -> ir.Statement:
        loop = ir.map_statement(given, self._expr, lambda block: block)
        assert isinstance(loop, ir.For | ir.Loop)
        loop = replace(loop, carried=tuple(map(self._define, loop.carried)))
        inner = self._inner()
        if isinstance(loop, ir.For):
            loop = replace(loop, index=inner._define(loop.index))
        return ir.map_blocks(loop, inner.block)
