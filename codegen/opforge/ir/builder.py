"""Collects statements, and builds expressions with constants folded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from opforge import ir
from opforge.ir import builtins, numbers
from opforge.ir.builtins import Builtin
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
        if known(condition) is not True:
            self.emit(ir.Check(condition, message, values))

    @contextmanager
    def block(self) -> Iterator[list[ir.Statement]]:
        """Diverts statements to a new list."""
        outer, self.statements = self.statements, []
        try:
            yield self.statements
        finally:
            self.statements = outer


def known(condition: object) -> bool | None:
    """A condition's value, if it is a constant."""
    return bool(condition.value) if isinstance(condition, ir.Const) else None


def implied(condition: ir.Expr, holds: bool) -> Iterator[tuple[ir.Expr, bool]]:
    """The simplest conditions that follow from one, each with whether it holds."""
    builtin = condition.builtin if isinstance(condition, ir.Call) else None
    if builtin is builtins.INVERT or builtin is (
        builtins.AND if holds else builtins.OR
    ):
        for operand in ir.operands(condition):
            yield from implied(operand, holds != (builtin is builtins.INVERT))
    else:
        yield condition, holds


def constant(value: numbers.Number, dtype: DType) -> ir.Const:
    return ir.Const(numbers.convert(value, dtype), dtype.compute)


def call(builtin: Builtin, *operands: ir.Expr) -> ir.Expr:
    expr = ir.Call(builtin, operands)
    values = [operand.value for operand in operands if isinstance(operand, ir.Const)]
    if len(values) == len(operands):
        return ir.Const(builtin.evaluate(values, operands[0].type), expr.type)
    match operands:
        case [ir.Const(b, dtype), a] | [a, ir.Const(b, dtype)] if _is_neutral(
            builtin, b, dtype
        ):
            return a
        case [a, ir.Const(int(b), dtype)] if b > 0 and b.bit_count() == 1:
            # No back end has vector division, and floor division is what bits do.
            if builtin is builtins.MODULO:
                return call(builtins.AND, a, constant(b - 1, dtype))
            if builtin is builtins.FLOOR_DIVIDE:
                return call(
                    builtins.SHIFT_RIGHT, a, constant(b.bit_length() - 1, dtype)
                )
    return expr


def _is_neutral(builtin: Builtin, value: numbers.Number, dtype: DType) -> bool:
    if dtype is DType.bool:
        return builtin is (builtins.AND if value else builtins.OR)
    return builtin is builtins.MULTIPLY and value == 1


def cast(value: ir.Expr, to: DType) -> ir.Expr:
    if value.type is to:
        return value
    if isinstance(value, ir.Const):
        return constant(value.value, to)
    if to is DType.bool:
        return call(builtins.NOT_EQUAL, value, constant(0, value.type))
    if to is not to.compute:
        value = cast(value, to.compute)
    return ir.Cast(value, to)


def negation(condition: ir.Expr) -> ir.Expr:
    if isinstance(condition, ir.Call) and condition.builtin is builtins.INVERT:
        return condition.operands[0]
    return call(builtins.INVERT, condition)


def conjunction(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return select(a, b, ir.FALSE)


def disjunction(conditions: Iterable[ir.Expr]) -> ir.Expr:
    either: ir.Expr = ir.FALSE
    for condition in conditions:
        either = select(either, ir.TRUE, condition)
    return either


def select(condition: ir.Expr, then: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
    if (decided := known(condition)) is not None:
        return then if decided else otherwise
    if isinstance(then, ir.Undefined) or _are_same(then, otherwise):
        return otherwise
    if isinstance(otherwise, ir.Undefined):
        return then
    if then.type is not DType.bool:
        return ir.Select(condition, then, otherwise)
    match known(then), known(otherwise):
        case (True, False):
            return condition
        case (False, True):
            return negation(condition)
        case (True, None):
            return call(builtins.OR, condition, otherwise)
        case (False, None):
            return call(builtins.AND, negation(condition), otherwise)
        case (None, True):
            return call(builtins.OR, negation(condition), then)
        case (None, False):
            return call(builtins.AND, condition, then)
    return ir.Select(condition, then, otherwise)


def _are_same(a: ir.Expr, b: ir.Expr) -> bool:
    if isinstance(a, ir.Const) and isinstance(b, ir.Const):
        return repr(a.value) == repr(b.value)  # The zeros are equal, but differ.
    return a is b


def cost(*roots: ir.Expr) -> int:
    total, pending = 0, list(roots)
    while pending:
        if operands := ir.operands(expr := pending.pop()):
            total += expr.builtin.cost if type(expr) is ir.Call else 1
            pending += operands
    return total
