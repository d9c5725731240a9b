"""The derivatives that a body means, by finite differences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.ir.numbers import Number
from opforge.spec.dtypes import DType
from opforge.testing.op_under_test import Variant
from opforge.testing.oracle import composites, interpreted
from opforge.testing.oracle.rounding import Arithmetic
from opforge.testing.outcomes import Invalid
from opforge.testing.tensors import (
    Arguments,
    Function,
    leaves,
    mapped,
    on_host,
    widened,
)

_STEPS = {torch.float64: 1e-6, torch.float32: 2**-9}
# The share of an element's slope that may be in doubt, for it to count as smooth.
_SMOOTH = {torch.float64: 1e-4, torch.float32: 3e-2}
# A jump or a cube root's pole looks alike from both sides, but not at a longer step.
_LONGER = 16


class _Wide(Arithmetic):
    """Every float is an f64, so that small steps are not lost in rounding."""

    def held_as(self, dtype: DType) -> DType:
        return DType.f64 if dtype.is_float else dtype


class _Surrogate(_Wide):
    """Makes `grad_as` move with its proxy, about the point of the first run.

    That run fills the tape with its decisions, which the moved value must not change.
    """

    def __init__(self, tape: list[Number]) -> None:
        self._tape = tape
        self._replay: Iterator[Number] | None = iter(tape) if tape else None

    def _kept(self, value: Number) -> Number:
        if self._replay:
            return next(self._replay)
        self._tape.append(value)
        return value

    def apply(self, builtin: Builtin, values: list[Number], dtype: DType) -> Number:
        if builtin is builtins.GRAD_AS:
            return self._kept(values[0]) + (values[1] - self._kept(values[1]))
        result = super().apply(builtin, values, dtype)
        decides = builtin.is_predicate or builtin in builtins.ROUNDINGS
        return self._kept(result) if decides else result

    def cast(self, value: Number, to: DType) -> Number:
        result = super().cast(value, to)
        return result if to.is_float else self._kept(result)


class Slopes(NamedTuple):
    """Of the elements of all results, in one vector."""

    values: Tensor
    doubts: Tensor
    """How far the two sides disagree: little, but at a kink, a jump or a pole."""


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    """All their elements in one vector of doubles, on the CPU."""
    vectors = [on_host(tensor).double().flatten() for tensor in tensors]
    return torch.cat([torch.empty(0, dtype=torch.float64), *vectors])


class Differences:
    """Of one function about one point. A direction moves some of the arguments."""

    def __init__(self, function: Function, arguments: Arguments) -> None:
        self._function = function
        self._arguments = arguments
        results = function(arguments)
        self._shapes = [result.shape for result in results]
        self._here = flattened(results)
        self._noise = 8 * flattened([_unit_roundoff(result) for result in results])

    def along(self, direction: Arguments, steps: float = 1) -> Slopes:
        """Raises `Invalid` if a step leaves the op's domain."""
        step = steps * _STEPS[self._coarsest(direction)]
        low, here, high = (
            self._at(direction, -step),
            self._here,
            self._at(direction, step),
        )
        doubts = (high - here - (here - low)).abs() + self._noise
        return Slopes((high - low) / (2 * step), doubts / step)

    def smooth_along(self, direction: Arguments) -> Tensor:
        """The elements that have one finite slope along a direction."""
        near, far = self.along(direction), self.along(direction, _LONGER)
        return self._confirmed(direction, near, far.values)

    def differentiable(self, directions: Sequence[Arguments]) -> Tensor:
        """The elements whose slopes add up as these directions do.

        Kinks can hide one another. The median of three equal numbers has the same slope
        on both sides of any line, and yet it has no gradient.
        """
        found = torch.ones_like(self._here, dtype=torch.bool)
        for (u, a), (v, b) in pairwise((each, self.along(each)) for each in directions):
            both = tree_map(torch.add, u, v)
            found &= self._confirmed(both, self.along(both), a.values + b.values)
        return found

    def _at(self, direction: Arguments, distance: float) -> Tensor:
        start = {name: self._arguments[name] for name in direction}
        moved = tree_map(lambda x, v: x + distance * v.to(x.dtype), start, direction)
        results = self._function(self._arguments | moved)
        if [result.shape for result in results] != self._shapes:
            raise Invalid("a small step changes a shape")
        return flattened(results)

    def _confirmed(self, direction: Arguments, slopes: Slopes, other: Tensor) -> Tensor:
        """Where both sides agree, and so does another estimate."""
        doubts = slopes.doubts + (slopes.values - other).abs()
        sizes = slopes.values.abs() + self._here.abs() + 0.1
        return doubts < _SMOOTH[self._coarsest(direction)] * sizes

    def _coarsest(self, direction: Arguments) -> torch.dtype:
        dtypes = (x.dtype for name in direction for x in leaves(self._arguments[name]))
        if (dtype := min(dtypes, key=lambda each: each.itemsize)) not in _STEPS:
            raise Invalid(f"{dtype} is too coarse for finite differences")
        return dtype


def _unit_roundoff(result: Tensor) -> Tensor:
    share = torch.finfo(result.dtype).eps if result.is_floating_point() else 0
    return share * result.double().abs()


def of_body(variant: Variant, arguments: Arguments, has_proxy: bool) -> Differences:
    subject, wide, tape = variant.subject, mapped(widened, arguments), list[Number]()
    if subject.is_composite:
        with suppress(Invalid):
            return Differences(partial(composites.run, subject), wide)
        return Differences(partial(composites.run, subject), arguments)

    def results_of(given: Arguments) -> list[Tensor]:
        arithmetic = _Surrogate(tape) if has_proxy else _Wide()
        if subject.is_pointwise:  # One element that leaves the domain spoils no other.
            return interpreted.elementwise(variant, given, arithmetic)[0].values
        return interpreted.run(variant, given, arithmetic).values

    return Differences(results_of, wide)
