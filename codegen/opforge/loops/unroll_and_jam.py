"""Unroll and jam: runs a few values of one index side by side, to share their work.

On the CPU, working out where each lane of a gather reads costs more than the reading.
An axis that plays no part in it, such as an image's channels, can spread that cost.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Range, accesses
from opforge.ir import index_math as at

COPIES = 4


def can_jam(body: ir.Block, index: ir.Var) -> bool:
    """Whether the index is a subscript, and decides no other, nor a branch or loop."""
    dependent = _dependent(body, index)
    subscripts = [s for access in accesses(*body.statements) for s in access.subscripts]
    deciding = [s for s in subscripts if s is not index]
    for statement in ir.walk(body):
        match statement:
            case ir.If(condition) | ir.Loop(test=ir.Block(_, (condition,))):
                deciding.append(condition)
            case ir.For(_, start, stop):
                deciding += [start, stop]
    return index in subscripts and dependent.isdisjoint(ir.variables(*deciding))


def unroll_and_jam(body: ir.Block, axis: Range) -> ir.Block:
    """The body for `COPIES` values of the index, from the one that it is given."""
    return _Jam(_dependent(body, axis.index), axis).whole(body)


def _dependent(body: ir.Block, index: ir.Var) -> set[ir.Var]:
    found, size = {index}, 0
    while size != len(found):
        size = len(found)
        for statement in ir.walk(body):
            for var, *values in _flows(statement):
                if not found.isdisjoint(ir.variables(*values)):
                    found.update(ir.variables(var))
    return found


def _flows(statement: ir.Statement) -> Iterator[tuple[ir.Expr, ...]]:
    """Each variable that a statement defines, then the values that it may take."""
    match statement:
        case ir.Let(var) | ir.Load(var):
            yield var, *ir.expressions(statement)
        case ir.If(_, then, otherwise, results):
            yield from zip(results, then.yields, otherwise.yields, strict=True)
        case ir.Loop(carried=own, initial=first, body=body) | ir.For(
            carried=own, initial=first, body=body
        ):
            yield from zip(own, first, body.yields, strict=True)


class _Jam:
    def __init__(self, dependent: set[ir.Var], axis: Range) -> None:
        self._dependent, self._axis = dependent, axis
        self._copies: list[dict[ir.Var, ir.Var]] = [
            {var: ir.Var(var.name, var.type) for var in dependent}
            for _ in range(COPIES)
        ]

    def whole(self, body: ir.Block) -> ir.Block:
        index = self._axis.index
        indices = (
            ir.Let(copy[index], at.add(index, at.integer(number)))
            for number, copy in enumerate(self._copies)
        )
        return ir.Block((*indices, *self._block(body, ()).statements))

    def _in(self, copy: dict[ir.Var, ir.Var], expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Var):
            return copy.get(expr, expr)
        return ir.map_operands(expr, lambda inner: self._in(copy, inner))

    def _repeated(self, own: tuple[ir.Var, ...]) -> tuple[ir.Var, ...]:
        return tuple(ir.variables(*self._values(own, own)))

    def _values(
        self, own: tuple[ir.Var, ...], values: tuple[ir.Expr, ...]
    ) -> tuple[ir.Expr, ...]:
        """The values of some variables, repeated for each copy that they have."""
        return tuple(
            self._in(copy, value)
            for var, value in zip(own, values, strict=True)
            for copy in (self._copies if var in self._dependent else [{}])
        )

    def _block(self, block: ir.Block, own: tuple[ir.Var, ...] | None) -> ir.Block:
        statements = tuple(new for s in block.statements for new in self._statement(s))
        yields = block.yields if own is None else self._values(own, block.yields)
        return ir.Block(statements, yields)

    def _statement(self, statement: ir.Statement) -> list[ir.Statement]:
        match statement:
            case ir.If(condition, then, otherwise, own):
                sides = self._block(then, own), self._block(otherwise, own)
                return [ir.If(condition, *sides, self._repeated(own))]
            case ir.For(carried=own) | ir.Loop(carried=own):
                if isinstance(statement, ir.Loop):
                    statement = replace(
                        statement, test=self._block(statement.test, None)
                    )
                initial = self._values(own, statement.initial)
                body, carried = self._block(statement.body, own), self._repeated(own)
                return [replace(statement, carried=carried, initial=initial, body=body)]
        if self._dependent.isdisjoint(ir.variables(*ir.expressions(statement))):
            return [statement]
        return [self._copy(statement, copy) for copy in self._copies]

    def _copy(
        self, statement: ir.Statement, copy: dict[ir.Var, ir.Var]
    ) -> ir.Statement:
        statement = ir.map_statement(
            statement, lambda e: self._in(copy, e), lambda b: b
        )
        if isinstance(statement, ir.Let | ir.Load):
            statement = replace(statement, var=copy[statement.var])
        if isinstance(statement, ir.Let) or copy is self._copies[0]:
            return statement
        # The axis may end before the last copy.
        exists = at.less(copy[self._axis.index], self._axis.stop)
        if isinstance(statement, ir.Load):
            return replace(statement, where=at.every([statement.where, exists]))
        return ir.If(exists, ir.Block((statement,)), ir.Block(), ())
