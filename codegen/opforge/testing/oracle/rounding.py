"""Interprets with a bound on how far a right kernel may be from each value.

Most arithmetic has the same bits on every back end, and gets no slack at all. Error
enters at maths functions and at sums, whose order is free, and is carried from there.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from opforge import ir
from opforge.ir import builtins, numbers
from opforge.ir.builtins import Builtin
from opforge.ir.numbers import Number
from opforge.spec.dtypes import DType
from opforge.testing.op_under_test import Variant
from opforge.testing.oracle.expectations import Approximate, approximate, error_of
from opforge.testing.oracle.interpreted import Interpreter
from opforge.testing.tensors import Arguments, torch_dtype

_MATHS_ULPS = 8
_EPSILON = {dtype: torch.finfo(torch_dtype(dtype)).eps for dtype in numbers.FORMATS}
_TINY = {dtype: torch.finfo(torch_dtype(dtype)).tiny for dtype in numbers.FORMATS}


class Total(Approximate):
    """A sum so far. Its error holds for any order of its terms."""

    inherited: float
    mass: float
    terms: int


class Bounded(Interpreter):
    """Unless `is_literal`, a bound also covers the formula rounded in other ways."""

    def __init__(
        self, variant: Variant, given: Arguments, is_literal: bool = True
    ) -> None:
        super().__init__(variant, given)
        self._is_literal = is_literal and not variant.subject.op.handwritten

    def _apply(self, builtin: Builtin, values: list[Number], dtype: DType) -> Number:
        result = super()._apply(builtin, values, dtype)
        if not dtype.is_float:
            return result
        if builtin.result:  # Nothing decides the bits of a NaN.
            self._is_doubtful |= error_of(values[0]) != 0 or math.isnan(values[0])
            return result
        if builtin.is_predicate:
            error = sum(map(error_of, values))
            gap = abs(values[0] - values[-1]) if len(values) == 2 else math.inf
            self._is_doubtful |= error != 0 and gap <= 2 * error
            return result
        error = _propagated(builtin, values, result, dtype)
        if not math.isfinite(result):
            return approximate(result, error)
        unit = _EPSILON[dtype] * abs(result)
        if builtin.is_approximate:
            floor = _EPSILON[dtype] if builtin.cancels else _TINY[dtype]
            error += _MATHS_ULPS * (unit + floor)
        elif error or not self._is_literal:
            error += unit + (_TINY[dtype] * _EPSILON[dtype] if error else 0)
        return approximate(result, error)

    def _accumulate(self, way: Builtin, terms: list[Number], dtype: DType) -> Number:
        if not dtype.is_float or way in builtins.EXTREMES:
            return self._apply(way, terms, dtype)
        if way is not builtins.ADD or not all(map(math.isfinite, terms)):
            result = self._apply(way, terms, dtype)
            own = 2 * _EPSILON[dtype] * abs(result) + _TINY[dtype]
            error = error_of(result) + (own if math.isfinite(own) else 0)
            return approximate(result, error)
        old, term = terms
        total = Total(way.evaluate(terms, dtype))
        total.inherited = getattr(old, "inherited", error_of(old)) + error_of(term)
        total.mass = getattr(old, "mass", abs(old)) + abs(term)
        total.terms = getattr(old, "terms", 1) + 1
        total.error = total.inherited + total.terms * _EPSILON[dtype] * total.mass
        return total

    def _cast(self, value: Number, to: DType) -> Number:
        result, error = numbers.convert(value, to), error_of(value)
        near = (value - 2 * error, value + 2 * error) if error else ()
        spread = _spread(result, (numbers.convert(each, to) for each in near))
        if not to.is_float:
            self._is_doubtful |= bool(spread) or error == math.inf
            return result
        if not self._is_literal and math.isfinite(result):
            spread += _EPSILON[to] * (abs(result) + _TINY[to])
        return approximate(result, math.inf if error == math.inf else spread)

    def _load(self, access: ir.Access) -> Number:
        """A kernel may have stored the value as a half, or have kept it as it was."""
        value, dtype = super()._load(access), self._variant.dtype(access.buffer.name)
        is_exact = access.buffer.is_read_only or dtype is dtype.compute
        # Between two of its terms, a sum stays in f32.
        if is_exact or (isinstance(value, Total) and isinstance(access, ir.Store)):
            return value
        stored = self._cast(value, dtype)
        error = max(error_of(value), error_of(stored) + _spread(value, [stored]))
        return approximate(value, error)


def _spread(value: Number, others: Iterable[Number]) -> float:
    """How far the furthest of the others is."""
    worst = 0.0
    for other in others:
        if other != value and not (math.isnan(other) and math.isnan(value)):
            gap = abs(other - value)
            worst = max(worst, math.inf if math.isnan(gap) else gap)
    return worst


def _propagated(
    builtin: Builtin, values: list[Number], result: Number, dtype: DType
) -> float:
    """What the operands' errors can do to a result."""
    errors = list(map(error_of, values))
    if not any(errors) or math.inf in errors:
        return max(errors)
    if math.isfinite(result) and builtin.name in ("+", "-"):
        return sum(errors)
    if math.isfinite(result) and builtin is builtins.MULTIPLY:
        return errors[0] * (abs(values[1]) + errors[1]) + errors[1] * abs(values[0])
    if builtin in builtins.EXTREMES:
        return max(errors) if math.isfinite(result) else 0.0
    # Trying the two ends would miss a pole or a crest between them.
    if builtin is builtins.DIVIDE and 2 * errors[1] > abs(values[1]):
        return math.inf
    if builtin.is_approximate and max(errors) > 0.1:
        return math.inf
    total = 0.0
    for at, (value, error) in enumerate(zip(values, errors, strict=True)):
        ends = (value - error, value + error) if error else ()
        moved = ([*values[:at], end, *values[at + 1 :]] for end in ends)
        total += _spread(result, (builtin.evaluate(each, dtype) for each in moved))
    return total
