"""Runs the interpreter on torch's tensors, with a given arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from opforge import ir
from opforge.ir.builtins import Builtin
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array, OutOfRange, ShapedMachine, Unwritten
from opforge.ir.numbers import Number
from opforge.ir.programs import Program
from opforge.spec.dtypes import DType
from opforge.testing.op_under_test import Variant
from opforge.testing.oracle.axes import Axes, Placed
from opforge.testing.oracle.expectations import Expected
from opforge.testing.oracle.rounding import Arithmetic, approximate, error_of
from opforge.testing.outcomes import Invalid
from opforge.testing.tensors import Arguments, leaves, mapped, torch_dtype

# These bound the time of a test, and keep an endless loop from reaching a kernel.
_CALL_STEPS = 150_000
_ELEMENT_STEPS = 10_000
# Each element that runs out of steps halves those of the rest, up to this many times.
_HALVINGS = 6
_ANYTHING = approximate(0, math.inf)


class TooLong(Invalid):
    """The interpreter has run out of steps."""


class _Interpreter(ShapedMachine):
    """Also knows the shapes of groups, and gives up after some steps."""

    def __init__(
        self, variant: Variant, arguments: Arguments, arithmetic: Arithmetic, steps: int
    ) -> None:
        self._given = list(arguments.values())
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

    def result(self, name: str) -> tuple[Tensor, Tensor]:
        """Its values, and their errors."""
        flat, dtype = self.results()[name].flat(), self._variant.dtype(name)
        written = [self._cast(value, dtype) for value in flat if value is not None]
        if len(written) < len(flat):
            raise Invalid(f"an element of {name} is never written")
        values, errors = _tensors(written, self._arithmetic.held_as(dtype))
        unflatten = self._placed[name].unflatten
        return unflatten(values), unflatten(errors)

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooLong("it takes too many steps to interpret")

    def _statement(self, statement: ir.Statement) -> None:
        try:
            if isinstance(statement, ir.Declare) and statement.buffer.base:
                self._axes.check_subview(statement.buffer)
            super()._statement(statement)
        except (CheckFailed, OutOfRange, Unwritten) as error:
            raise Invalid(error, statement) from None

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

    def _declare(self, declared: ir.Declare) -> None:
        buffer = declared.buffer
        places = [int(self._evaluate(at)) if at else None for at in declared.places]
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

    def _position(self, access: ir.Access) -> tuple[int, ...]:
        position, buffer = super()._position(access), access.buffer
        return self._axes.in_base(buffer, position) if buffer.base else position

    def _load(self, access: ir.Access) -> Number:
        value, dtype = super()._load(access), self._variant.dtype(access.buffer.name)
        if access.buffer.is_read_only or dtype is dtype.compute:
            return value
        return self._arithmetic.reloaded(value, dtype)

    def _read(self, read: ir.Read) -> Any:
        if read.field is ir.Field.WITHIN:
            return self._axes.is_within(read.position, read.detail)
        try:
            value = super()._read(read)
        except (IndexError, TypeError):
            value = None
        # What is missing may be read ahead of the test that keeps it from being used.
        return 0 if value is None else value


def run(variant: Variant, arguments: Arguments, arithmetic: Arithmetic) -> Expected:
    """The results of a call with CPU tensors, or `Invalid`."""
    if not isinstance(variant.code, Program):
        expected, refusals = elementwise(variant, arguments, arithmetic)
        if refusals:
            raise refusals[min(refusals)]
        return expected
    interpreter = _Interpreter(variant, arguments, arithmetic, _CALL_STEPS)
    interpreter.block(variant.code.body)
    values, errors = zip(*map(interpreter.result, variant.subject.results), strict=True)
    return Expected(list(values), list(errors), arithmetic.is_doubtful)


def elementwise(
    variant: Variant, arguments: Arguments, arithmetic: Arithmetic
) -> tuple[Expected, dict[int, Invalid]]:
    """The results of a pointwise call, and why some elements, left NaN, have none."""
    function, count = variant.code, len(variant.subject.results)
    assert isinstance(function, ir.Function)
    dtype = variant.subject.op.result_dtype(function.dtype)
    try:
        shape = reduce(torch.logical_or, leaves(arguments)).shape
    except RuntimeError as error:
        raise Invalid(error) from None
    if not shape.numel():  # The checks on scalars still hold, so try one element.
        run(variant, mapped(lambda x: x.new_ones(()), arguments), Arithmetic())
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    columns = {name: x.expand(shape).flatten().tolist() for name, x in tensors.items()}
    numbers, refusals, long = list[Number](), dict[int, Invalid](), 0
    for at in range(shape.numel()):
        given = arguments | {name: column[at] for name, column in columns.items()}
        steps = _ELEMENT_STEPS >> min(long, _HALVINGS)
        try:
            results = _Interpreter(variant, given, arithmetic, steps).element(function)
        except Invalid as invalid:
            refusals[at], long = invalid, long + isinstance(invalid, TooLong)
            numbers += [math.nan if dtype.is_float else 0] * count
        else:
            row = [arithmetic.cast(result, dtype) for result in results]
            numbers += [_ANYTHING] * count if arithmetic.is_doubtful else row
        arithmetic.is_doubtful = False
    values, errors = (
        [flat[at::count].clone().view(shape) for at in range(count)]
        for flat in _tensors(numbers, arithmetic.held_as(dtype))
    )
    return Expected(values, errors), refusals


def _tensors(numbers: list[Number], dtype: DType) -> tuple[Tensor, Tensor]:
    errors = torch.tensor(list(map(error_of, numbers)), dtype=torch.float64)
    return torch.tensor(numbers, dtype=torch_dtype(dtype)), errors
