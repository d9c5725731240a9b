"""Builds statements, and collects them into blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from opforge import ir
from opforge.spec.dtypes import DType


class Builder:
    def __init__(self, *, binds_reads: bool = False) -> None:
        self._binds_reads = binds_reads
        self.statements: list[ir.Statement] = []
        self.hint = "value"
        """The name of what is being computed, for the temporaries that it needs."""

    def emit(self, statement: ir.Statement) -> None:
        self.statements.append(statement)

    def bind(self, value: ir.Expr, name: str | None = None) -> ir.Expr:
        """The same value, as an expression that costs nothing to use again."""
        is_read = self._binds_reads and isinstance(value, ir.Read)
        if not ir.operands(value) and not is_read:
            return value
        var = ir.Var(name or self.hint, value.type)
        self.emit(ir.Let(var, value))
        return var

    def check(self, condition: ir.Expr, message: str, *values: ir.Expr) -> None:
        if ir.known(condition) is not True:
            self.emit(ir.Check(condition, message, values))

    @contextmanager
    def block(self) -> Iterator[list[ir.Statement]]:
        """Diverts statements to a new list."""
        outer, self.statements = self.statements, []
        try:
            yield self.statements
        finally:
            self.statements = outer


def when(condition: ir.Expr, *statements: ir.Statement) -> list[ir.Statement]:
    if ir.known(condition):
        return list(statements)
    return [ir.If(condition, ir.Block(statements), ir.EMPTY, ())]


def nest(
    loops: Sequence[ir.Range], *body: ir.Statement, order: ir.Order = ir.Order.ANY
) -> tuple[ir.Statement, ...]:
    """The loops come outermost first."""
    for loop in reversed(loops):
        body = (loop.loop(*body, order=order),)
    return body


def scratch(
    name: str, dtype: DType, shape: Iterable[ir.Expr], limit: ir.Expr | None = None
) -> ir.Buffer:
    sizes = tuple(shape)
    groups = (None,) * len(sizes)
    return ir.Buffer(name, ir.Role.SCRATCH, dtype, dtype, sizes, groups, limit=limit)


def declare(buffer: ir.Buffer) -> ir.Declare:
    return ir.Declare(buffer, (*buffer.shape, *filter(None, [buffer.limit])))


def cost(*roots: ir.Expr) -> int:
    """Roughly, instructions."""
    total, pending = 0, list(roots)
    while pending:
        if operands := ir.operands(expr := pending.pop()):
            total += expr.builtin.cost if type(expr) is ir.Call else 1
            pending += operands
    return total
