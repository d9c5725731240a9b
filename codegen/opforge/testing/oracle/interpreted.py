"""Runs the interpreter on torch's tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from opforge import ir
from opforge.ir import numbers
from opforge.ir.builtins import Builtin
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array, OutOfRange, ShapedMachine, Unwritten
from opforge.ir.numbers import Number
from opforge.ir.programs import Program
from opforge.lower.races import insert_offset_checks
from opforge.spec.declarations import AXES
from opforge.spec.dtypes import DType
from opforge.testing.op_under_test import Variant
from opforge.testing.oracle.axes import Axes, Placed
from opforge.testing.oracle.expectations import Expected, approximate, error_of
from opforge.testing.outcomes import Invalid
from opforge.testing.tensors import Arguments, leaves, mapped, torch_dtype

# These bound the time of a test, and keep an endless loop from reaching a kernel.
_CALL_STEPS = 180_000
_ELEMENT_STEPS = 10_000
# Each element that runs out of steps halves those of the rest, up to this many times.
_HALVINGS = 6
_ANYTHING = approximate(0, math.inf)


class TooLong(Invalid):
    """The interpreter has run out of steps."""


@cache
def _checked_body(program: Program) -> ir.Block:
    return insert_offset_checks(program.body, program.sizes)


class Interpreter(ShapedMachine):
    """Runs one call, on the CPU. It knows the shapes of groups, and may give up."""

    def __init__(self, variant: Variant, given: Arguments) -> None:
        self._given = list(given.values())
        super().__init__(self._given)
        self._variant, self._call = variant, given
        self._steps = _CALL_STEPS
        self._axes = Axes()
        self._placed: dict[str, Placed] = {}
        # Whether rounding alone may have decided a branch or an integer.
        self._is_doubtful = False

    def run(self) -> Expected:
        """The results, or `Invalid`."""
        if not isinstance(self._variant.code, Program):
            expected, refusals = self.elementwise()
            if refusals:
                raise refusals[min(refusals)]
            return expected
        self.block(_checked_body(self._variant.code))
        names = self._variant.subject.given_results(self._call)
        results = [
            self._result(name) for name in names if name in self._variant.declared
        ]
        values, errors = ([result[at] for result in results] for at in range(2))
        return Expected(values, errors, self._is_doubtful)

    def elementwise(self) -> tuple[Expected, dict[int, Invalid]]:
        """A pointwise call's results, and why some elements, left NaN, have none."""
        function, subject = self._variant.code, self._variant.subject
        assert isinstance(function, ir.Function)
        dtypes, count = subject.op.output_dtypes(function.dtype), len(subject.results)
        try:
            shape = reduce(torch.logical_or, leaves(self._call)).shape
        except RuntimeError as error:
            raise Invalid(error) from None
        if not shape.numel():  # The checks on scalars still hold, so try one element.
            Interpreter(
                self._variant, mapped(lambda x: x.new_ones(()), self._call)
            ).run()
        tensors = list(self._given)
        if AXES in self._call:
            counted = shape[len(shape) - self._call[AXES] :]
            tensors[-1] = torch.arange(math.prod(counted)).view(counted)
        columns = {
            var: tensors[position].expand(shape).flatten().tolist()
            for position, var in function.inputs.items()
        }
        found, refusals, long = list[Number](), dict[int, Invalid](), 0
        for at in range(shape.numel()):
            self._steps, self._is_doubtful = (
                _ELEMENT_STEPS >> min(long, _HALVINGS),
                False,
            )
            for var, column in columns.items():
                self._values[var] = (
                    float(column[at]) if var.type.is_float else column[at]
                )
            try:
                row = list(map(self._cast, self.block(function.body), dtypes))
                found += [_ANYTHING] * count if self._is_doubtful else row
            except Invalid as invalid:
                refusals[at], long = invalid, long + isinstance(invalid, TooLong)
                found += [math.nan if dtype.is_float else 0 for dtype in dtypes]
        given = map(subject.results.index, subject.given_results(self._call))
        pairs = [self._tensors(found[at::count], dtypes[at]) for at in given]
        values, errors = ([pair[at].view(shape) for pair in pairs] for at in range(2))
        return Expected(values, errors), refusals

    def _result(self, name: str) -> list[Tensor]:
        flat, dtype = self.results()[name].flat(), self._variant.dtype(name)
        written = [self._cast(value, dtype) for value in flat if value is not None]
        if len(written) < len(flat):
            raise Invalid(f"an element of {name} is never written")
        return list(map(self._placed[name].unflatten, self._tensors(written, dtype)))

    def _tensors(self, found: list[Number], dtype: DType) -> tuple[Tensor, Tensor]:
        """Their values, and their errors."""
        errors = torch.tensor(list(map(error_of, found)), dtype=torch.float64)
        return torch.tensor(found, dtype=torch_dtype(self._held_as(dtype))), errors

    def _held_as(self, dtype: DType) -> DType:
        return dtype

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
        return builtin.evaluate(values, self._held_as(dtype))

    def _accumulate(self, way: Builtin, terms: list[Number], dtype: DType) -> Number:
        return self._apply(way, terms, dtype)

    def _cast(self, value: Number, to: DType) -> Number:
        return numbers.convert(value, self._held_as(to))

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
            self._placed[buffer.name] = placed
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

    def _read(self, read: ir.Read) -> Any:
        if read.field is ir.Field.WITHIN:
            return self._axes.is_within(read.position, read.detail)
        # What is missing may be read ahead of the test that keeps it from being used.
        with suppress(IndexError, TypeError):
            if (value := super()._read(read)) is not None:
                return value
        return 0
