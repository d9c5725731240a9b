"""Runs the IR on Python numbers, one element at a time. This is what it means."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from opforge import ir
from opforge.ir import numbers
from opforge.ir.builtins import Builtin
from opforge.ir.numbers import Number
from opforge.spec.dtypes import DType


class CheckFailed(Exception):
    """The element fails a `Check`, whose message this carries."""


def run(function: ir.Function, arguments: Sequence[Any]) -> tuple[Number, ...]:
    """The results for arguments in schema order, with a number for each tensor."""
    values = {
        var: numbers.convert(
            arguments[position],
            function.dtype if var.type is function.dtype.compute else var.type,
        )
        for position, var in function.inputs.items()
    }
    results = Machine(arguments, values).block(function.body)
    return tuple(
        numbers.convert(result, function.dtype) if isinstance(result, float) else result
        for result in results
    )


class Machine:
    """Runs scalar code."""

    def __init__(self, arguments: Sequence[Any], values: dict[ir.Var, Number]) -> None:
        self._arguments = arguments
        self._values = values

    def block(self, block: ir.Block) -> list[Number]:
        for statement in block.statements:
            self._statement(statement)
        return [self._evaluate(expr) for expr in block.yields]

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Let(var, value):
                self._values[var] = self._evaluate(value)
            case ir.Check(condition, message, values):
                if not self._evaluate(condition):
                    raise CheckFailed(_filled(message, map(self._evaluate, values)))
            case ir.If(condition, then, otherwise, results):
                taken = then if self._evaluate(condition) else otherwise
                self._assign(results, self.block(taken))
            case ir.Loop(carried, initial, test, body):
                self._assign(carried, [self._evaluate(expr) for expr in initial])
                while self.block(test)[0]:
                    self._assign(carried, self.block(body))
            case ir.Invoke():
                raise ValueError("only code whose calls are inlined can be interpreted")

    def _assign(self, variables: tuple[ir.Var, ...], values: list[Number]) -> None:
        self._values.update(zip(variables, values, strict=True))

    def _evaluate(self, expr: ir.Expr) -> Number:
        match expr:
            case ir.Var():
                return self._values[expr]
            case ir.Const(value):
                return value
            case ir.Undefined(dtype):
                return numbers.convert(0, dtype)
            case ir.Read():
                return numbers.convert(self._read(expr), expr.type)
            case ir.Call(builtin, operands):
                values = [self._evaluate(operand) for operand in operands]
                return self._apply(builtin, values, operands[-1].type)
            case ir.Cast(operand, to):
                return self._cast(self._evaluate(operand), to)
            case ir.Select(condition, then, otherwise):
                return self._evaluate(then if self._evaluate(condition) else otherwise)

    def _apply(self, builtin: Builtin, values: list[Number], dtype: DType) -> Number:
        return builtin.evaluate(values, dtype)

    def _cast(self, value: Number, to: DType) -> Number:
        return numbers.convert(value, to)

    def _read(self, read: ir.Read) -> Any:
        return fact(read, self._arguments[read.position])


def fact(read: ir.Read, argument: Any) -> Any:
    """What a `Read` gives for an argument that is not a tensor."""
    match read.field:
        case ir.Field.VALUE:
            return argument
        case ir.Field.ITEM:
            return argument[read.detail]
        case ir.Field.LENGTH:
            return len(argument)
        case ir.Field.EQUALS:
            return argument == read.detail
        case ir.Field.PRESENT:
            return argument is not None


def _filled(message: str, values: Iterable[Number]) -> str:
    """A check's message as the runtime writes it."""
    if not (shown := list(map(str, values))):
        return message
    return re.sub(r"\{[{}]", lambda m: "{" if m[0] == "{{" else shown.pop(0), message)
