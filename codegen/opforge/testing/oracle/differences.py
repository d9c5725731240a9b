"""The derivatives that a body means, by finite differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor

from opforge.ir import builtins, numbers
from opforge.ir.builtins import Builtin
from opforge.ir.numbers import Number
from opforge.spec.dtypes import DType
from opforge.testing.generate import input_inference
from opforge.testing.generate.search import Sample
from opforge.testing.op_under_test import Arguments, Invalid, OpUnderTest
from opforge.testing.oracle import composites, interpreted
from opforge.testing.oracle.rounding import Arithmetic
from opforge.testing.tensors import leaves, mapped, on_host, widened

Function: TypeAlias = Callable[[Arguments], list[Tensor]]

Directions: TypeAlias = Mapping[int, list[Tensor]]
"""By an argument's position, a direction for each of its tensors."""

_STEPS = {torch.float64: 1e-6, torch.float32: 2**-9}
# The share of an element's slope that may be in doubt, for it to count as smooth.
_SMOOTH = {torch.float64: 1e-4, torch.float32: 3e-2}
# A jump or a cube root's pole looks alike from both sides, but not at a longer step.
_LONGER = 16


class Wide(Arithmetic):
    """Every float is an f64, so that small steps are not lost in rounding."""

    def apply(self, builtin: Builtin, values: list[Number], dtype: DType) -> Number:
        return builtin.evaluate(values, DType.f64 if dtype.is_float else dtype)

    def cast(self, value: Number, to: DType) -> Number:
        return numbers.convert(value, DType.f64 if to.is_float else to)


class Surrogate(Wide):
    """Makes `grad_as` move with its proxy, about the point of the first run.

    Later runs keep that run's decisions, which the moved value must not change.
    """

    def __init__(self) -> None:
        self._tape: list[Number] = []
        self._replay: Iterator[Number] | None = None

    def rewind(self) -> None:
        self._replay = iter(self._tape)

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


@dataclass(frozen=True)
class Slopes:
    """Of each result's elements, along one direction."""

    values: list[Tensor]
    doubts: list[Tensor]
    """How far the two sides disagree: little, but at a kink, a jump or a pole."""


class Differences:
    """Of one function about one point."""

    def __init__(self, function: Function, arguments: Arguments) -> None:
        self._function = function
        self._arguments = arguments
        self._here = function(arguments)

    def along(self, directions: Directions, steps: float = 1) -> Slopes:
        """Raises `Invalid` if a step leaves the op's domain."""
        step = steps * _STEPS[self._coarsest(directions)]

        def at(distance: float) -> list[Tensor]:
            moved = list(self._arguments)
            for position, direction in directions.items():
                moved[position] = _stepped(moved[position], direction, distance)
            found = self._function(moved)
            if [t.shape for t in found] != [t.shape for t in self._here]:
                raise Invalid("a small step changes a shape")
            return found

        values, doubts = [], []
        for low, here, high in zip(at(-step), self._here, at(step), strict=True):
            noise = 8 * torch.finfo(here.dtype).eps if here.is_floating_point() else 0
            low, here, high = low.double(), here.double(), high.double()
            values.append((high - low) / (2 * step))
            doubts.append(
                ((high - here - (here - low)).abs() + noise * here.abs()) / step
            )
        return Slopes(values, doubts)

    def smooth_along(self, directions: Directions) -> list[Tensor]:
        """The results' elements that have one finite slope along a direction."""
        near, far = self.along(directions), self.along(directions, _LONGER)
        gaps = [a - b for a, b in zip(near.values, far.values, strict=True)]
        return self._certain(directions, near, gaps)

    def differentiable(self, directions: Sequence[Directions]) -> list[Tensor]:
        """The elements whose slopes add up as these directions do.

        Kinks can hide one another. The median of three equal numbers has the same slope
        on both sides of any line, and yet it has no gradient.
        """
        found = [torch.ones_like(value, dtype=torch.bool) for value in self._here]
        for (u, a), (v, b) in pairwise((each, self.along(each)) for each in directions):
            summed = {at: list(map(torch.add, u[at], v[at])) for at in u}
            both = self.along(summed)
            slopes = zip(both.values, a.values, b.values, strict=True)
            certain = self._certain(summed, both, [z - x - y for z, x, y in slopes])
            found = list(map(torch.logical_and, found, certain))
        return found

    def _certain(
        self, directions: Directions, slopes: Slopes, gaps: list[Tensor]
    ) -> list[Tensor]:
        share = _SMOOTH[self._coarsest(directions)]
        every = zip(slopes.values, slopes.doubts, gaps, self._here, strict=True)
        return [
            doubt + gap.abs() < share * (slope.abs() + here.double().abs() + 0.1)
            for slope, doubt, gap, here in every
        ]

    def _coarsest(self, directions: Directions) -> torch.dtype:
        dtypes = (x.dtype for at in directions for x in leaves(self._arguments[at]))
        if (dtype := min(dtypes, key=lambda each: each.itemsize)) not in _STEPS:
            raise Invalid(f"{dtype} is too coarse for finite differences")
        return dtype


def _stepped(value: Any, direction: list[Tensor], distance: float) -> Any:
    moves = iter(direction)
    return mapped(lambda x: x + distance * next(moves).to(x.dtype), value)


def of_body(subject: OpUnderTest, sample: Sample) -> Differences:
    wide = mapped(widened, sample.arguments)
    if subject.is_composite:

        def in_python(arguments: Arguments) -> list[Tensor]:
            return leaves(mapped(on_host, composites.run(subject, arguments)))

        with suppress(Invalid):
            return Differences(in_python, wide)
        return Differences(in_python, sample.arguments)

    def results_of(arithmetic: Wide, arguments: Arguments) -> list[Tensor]:
        op, variant = subject.op, sample.variant
        if subject.is_pointwise:  # One element that leaves the domain spoils no other.
            shape, rows = interpreted.elements(op, variant, arguments, arithmetic)
            lost: list[Number] = [math.nan] * len(op.schema.results)
            valid = [lost if isinstance(row, Invalid) else row for row in rows]
            results = interpreted.gathered(op, variant, shape, valid)
        else:
            results = interpreted.run(op, variant, arguments, arithmetic)
        if isinstance(arithmetic, Surrogate):
            arithmetic.rewind()
        return [
            torch.tensor(each.values, dtype=torch.float64).reshape(each.shape)
            for each in results
        ]

    kind = Surrogate if input_inference.of(subject, sample.variant).has_proxy else Wide
    return Differences(partial(results_of, kind()), wide)


def dot(first: list[Tensor], second: list[Tensor], is_absolute: bool = False) -> float:
    """Elements at which the first is zero do not count, whatever the second holds."""
    total = 0.0
    for a, b in zip(first, second, strict=True):
        terms = (a.double() * on_host(b).double()).where(a != 0, 0)
        total += (terms.abs() if is_absolute else terms).sum().item()
    return total if math.isfinite(total) else math.nan
