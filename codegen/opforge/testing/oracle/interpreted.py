"""Runs the interpreter on torch's tensors, with a given arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from opforge import ir
from opforge.ir.builtins import Builtin
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import (
    Array,
    OutOfRange,
    Position,
    ShapedMachine,
    Unwritten,
)
from opforge.ir.numbers import Number
from opforge.ir.programs import Program
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.testing.op_under_test import Arguments, Invalid, Variant
from opforge.testing.oracle.axes import Axes, Placed
from opforge.testing.oracle.rounding import Arithmetic, approximate

# These bound the time of a test, and keep an endless loop from reaching a kernel.
_CALL_STEPS = 150_000
_ELEMENT_STEPS = 10_000
# Each element that runs out of steps halves those of the rest, up to this many times.
_HALVINGS = 6


class TooLong(Invalid):
    def __init__(self) -> None:
        super().__init__("it takes too many steps to interpret")


@dataclass(frozen=True)
class ResultValues:
    """A result, as the interpreter's numbers."""

    dtype: DType
    shape: tuple[int, ...]
    values: Sequence[Number]


class TensorInterpreter(ShapedMachine):
    """Also knows the shapes of groups, and gives up after some steps."""

    def __init__(
        self, variant: Variant, arguments: Arguments, arithmetic: Arithmetic, steps: int
    ) -> None:
        self._given = list(arguments)
        super().__init__(self._given)
        self._variant = variant
        self._arithmetic = arithmetic
        self._steps = steps
        self._axes = Axes()
        self._placed: dict[str, Placed] = {}

    def element(self, function: ir.Function) -> list[Number]:
        for position, var in function.inputs.items():
            value = self._given[position]
            self._values[var] = float(value) if var.type.is_float else value
        return self.block(function.body)

    def result(self, name: str) -> ResultValues:
        placed, dtype = self._placed[name], self._variant.dtypes[name]
        flat = self.results()[name].flat()
        order = placed.order
        positions = torch.arange(len(flat)).reshape([placed.shape[at] for at in order])
        positions = positions.permute([order.index(at) for at in range(len(order))])
        values = []
        for position in positions.flatten().tolist():
            if (value := flat[position]) is None:
                raise Invalid(f"an element of {name} is never written")
            values.append(self._cast(value, dtype))
        return ResultValues(dtype, placed.shape, values)

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooLong

    def _statement(self, statement: ir.Statement) -> None:
        try:
            if isinstance(statement, ir.Declare) and statement.buffer.base:
                self._check_subview(statement.buffer)
            super()._statement(statement)
        except (CheckFailed, OutOfRange, Unwritten) as error:
            raise Invalid(str(error), statement) from None

    def _apply(self, builtin: Builtin, values: list[Number], dtype: DType) -> Number:
        self._spend(1)
        return self._arithmetic.apply(builtin, values, dtype)

    def _accumulate(self, way: Builtin, terms: list[Number], dtype: DType) -> Number:
        return self._arithmetic.accumulate(way, terms, dtype)

    def _cast(self, value: Number, to: DType) -> Number:
        return self._arithmetic.cast(value, to)

    def _iterations(self, loop: ir.For) -> Sequence[int]:
        start, stop = self._integers((loop.start, loop.stop))
        self._spend(max(stop - start, 0))
        return range(start, stop)

    def _places(self, declared: ir.Declare) -> list[int | None]:
        return [int(self._evaluate(at)) if at else None for at in declared.places]

    def _declare(self, declared: ir.Declare) -> None:
        buffer, places = declared.buffer, self._places(declared)
        if buffer.role is ir.Role.ARGUMENT:
            tensor = self._given[buffer.slot]
            placed = self._axes.match(buffer, places, tuple(tensor.shape))
            values = tensor.permute(placed.order).flatten().tolist()
            self._given[buffer.slot] = Array.of(placed.lengths, values)
        else:
            lengths = self._integers(declared.sizes)
            self._spend(math.prod(max(length, 1) for length in lengths))
            self._placed[buffer.name] = self._axes.create(buffer, places, lengths)
        super()._declare(declared)

    def _check_subview(self, subview: ir.Buffer) -> None:
        for part, whole in zip(subview.groups, subview.root.groups, strict=True):
            if part and whole and not self._axes.is_within(part.number, whole.number):
                raise Invalid(f"*{part.name} does not fit within *{whole.name}")

    def _position(self, access: ir.Access) -> Position:
        position, buffer = super()._position(access), access.buffer
        if not buffer.base:
            return position
        groups = zip(position, buffer.groups, buffer.base.groups, strict=True)
        return tuple(
            self._axes.position(at, part.number, whole.number) if part and whole else at
            for at, part, whole in groups
        )

    def _load(self, access: ir.Access) -> Number:
        value, buffer = super()._load(access), access.buffer
        dtype = self._variant.dtypes[buffer.name]
        if buffer.is_read_only or dtype is dtype.compute:
            return value
        return self._arithmetic.reloaded(value, dtype)

    def _read(self, read: ir.Read) -> Any:
        if read.field is ir.Field.WITHIN:
            assert isinstance(read.detail, int)
            return self._axes.is_within(read.position, read.detail)
        try:
            value = super()._read(read)
        except (IndexError, TypeError):
            value = None
        # What is missing may be read ahead of the test that keeps it from being used.
        return 0 if value is None else value


def run(
    op: Op, variant: Variant, arguments: Arguments, arithmetic: Arithmetic
) -> list[ResultValues]:
    """The results of a call with CPU tensors, or `Invalid`."""
    if isinstance(variant.code, Program):
        interpreter = TensorInterpreter(variant, arguments, arithmetic, _CALL_STEPS)
        interpreter.block(variant.code.body)
        return [interpreter.result(result.name) for result in op.schema.results]
    shape, rows = elements(op, variant, arguments, arithmetic)
    valid = []
    for row in rows:
        if isinstance(row, Invalid):
            raise row
        valid.append(row)
    return gathered(op, variant, shape, valid)


def gathered(
    op: Op, variant: Variant, shape: tuple[int, ...], rows: list[list[Number]]
) -> list[ResultValues]:
    """The results of a pointwise op, from those of each element."""
    dtype, count = _result_dtype(op, variant), len(op.schema.results)
    return [
        ResultValues(dtype, shape, [row[at] for row in rows]) for at in range(count)
    ]


def elements(
    op: Op, variant: Variant, arguments: Arguments, arithmetic: Arithmetic
) -> tuple[tuple[int, ...], list[list[Number] | Invalid]]:
    """The shape of a pointwise call, and each element's results or why it has none."""
    function, dtype = variant.code, _result_dtype(op, variant)
    assert isinstance(function, ir.Function)
    tensors = {at: a for at, a in enumerate(arguments) if isinstance(a, Tensor)}
    try:
        shape = tuple(reduce(torch.logical_or, tensors.values()).shape)
    except RuntimeError as error:
        raise Invalid(str(error)) from None
    if not math.prod(shape):  # The checks on scalars still hold, so try one element.
        ones = [a.new_ones(()) if isinstance(a, Tensor) else a for a in arguments]
        run(op, variant, ones, Arithmetic())
    columns = [tensor.expand(shape).flatten().tolist() for tensor in tensors.values()]
    given, rows, long = list(arguments), list[list[Number] | Invalid](), 0
    for values in zip(*columns, strict=True):
        for position, value in zip(tensors, values, strict=True):
            given[position] = value
        steps = _ELEMENT_STEPS >> min(long, _HALVINGS)
        try:
            results = TensorInterpreter(variant, given, arithmetic, steps).element(
                function
            )
        except Invalid as invalid:
            long += isinstance(invalid, TooLong)
            rows.append(invalid)
        else:
            row = [arithmetic.cast(result, dtype) for result in results]
            rows.append(
                [approximate(0, math.inf)] * len(row) if arithmetic.is_doubtful else row
            )
        arithmetic.is_doubtful = False
    return shape, rows


def _result_dtype(op: Op, variant: Variant) -> DType:
    assert isinstance(variant.code, ir.Function)
    return op.result_dtype(variant.code.dtype)
