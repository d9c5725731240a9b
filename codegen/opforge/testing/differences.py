"""The derivatives that a body means, by finite differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from opforge.lang import builtins, numbers
from opforge.lang.builtins import Builtin
from opforge.lang.numbers import Number
from opforge.spec.dtypes import DType
from opforge.testing import composites, hints, machines
from opforge.testing.rounding import Arithmetic
from opforge.testing.search import Sample
from opforge.testing.subjects import Arguments, Invalid, Subject
from opforge.testing.tensors import leaves, mapped, on_host, widened

Function: TypeAlias = Callable[[Arguments], list[Tensor]]

_STEPS = {torch.float64: 1e-6, torch.float32: 2**-9}
# Far more than a step moves a value.
_TIE_SLACK = 1e-4
_ABS = builtins.FUNCTIONS["abs"]


class Wide(Arithmetic):
    """Every float is an f64, so that small steps are not lost in rounding.

    Where it chooses between two floats that are within `slack`, it takes them as equal.
    """

    def __init__(self, slack: float = 0) -> None:
        self._slack = slack
        self.has_tied = False

    def apply(self, builtin: Builtin, values: list[Number], dtype: DType) -> Number:
        chooses = builtin.is_predicate or builtin in builtins.EXTREMES
        if dtype.is_float and (builtin is _ABS or (chooses and len(values) == 2)):
            first, second = [0.0, *values][-2:]
            if abs(first - second) <= self._slack:
                self.has_tied, values = True, [first] * len(values)
        return builtin.evaluate(values, DType.f64 if dtype.is_float else dtype)

    def cast(self, value: Number, to: DType) -> Number:
        return numbers.convert(value, DType.f64 if to.is_float else to)


class Surrogate(Wide):
    """Makes `grad_as` move with its proxy, about the point of the first run.

    Later runs keep that run's decisions, which the moved value must not change.
    """

    def __init__(self, slack: float = 0) -> None:
        super().__init__(slack)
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

    def along(self, position: int, direction: list[Tensor]) -> Slopes:
        """Raises `Invalid` if a step leaves the op's domain."""
        dtype = leaves(self._arguments[position])[0].dtype
        step = _STEPS.get(dtype)
        if not step:
            raise Invalid(f"{dtype} is too coarse for finite differences")

        def at(distance: float) -> list[Tensor]:
            moves, moved = iter(direction), list(self._arguments)
            moved[position] = mapped(
                lambda x: x + distance * next(moves).to(dtype), moved[position]
            )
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


class _AtTie(Differences):
    """Also doubts what changes if each tie is kept, as a derived gradient keeps it.

    Kinks can hide one another: `min(max(x, 0), 0)` is flat, but at 0 it takes x twice.
    """

    def __init__(
        self, function: Function, tied: Function, arguments: Arguments
    ) -> None:
        super().__init__(function, arguments)
        self._tied = Differences(tied, arguments)

    def along(self, position: int, direction: list[Tensor]) -> Slopes:
        found = super().along(position, direction)
        kept = self._tied.along(position, direction).values
        each = zip(found.values, found.doubts, kept, strict=True)
        doubts = [doubt + (slope - other).abs() for slope, doubt, other in each]
        return Slopes(found.values, doubts)


def of_body(subject: Subject, sample: Sample) -> Differences:
    wide = mapped(widened, sample.arguments)
    if subject.is_composite:

        def in_python(arguments: Arguments) -> list[Tensor]:
            return leaves(mapped(on_host, composites.run(subject, arguments)))

        with suppress(Invalid):
            return Differences(in_python, wide)
        return Differences(in_python, sample.arguments)

    def interpreted(arithmetic: Wide, arguments: Arguments) -> list[Tensor]:
        results = machines.run(subject.op, sample.variant, arguments, arithmetic)
        if isinstance(arithmetic, Surrogate):
            arithmetic.rewind()
        return [
            torch.tensor(each.values, dtype=torch.float64).reshape(each.shape)
            for each in results
        ]

    kind = Surrogate if hints.of(subject, sample.variant).has_proxy else Wide
    function = partial(interpreted, exact := kind())
    plain = Differences(function, wide)
    if not exact.has_tied:
        return plain
    return _AtTie(function, partial(interpreted, kind(_TIE_SLACK)), wide)


def dot(first: list[Tensor], second: list[Tensor], is_absolute: bool = False) -> float:
    """Elements at which the first is zero do not count, whatever the second holds."""
    total = 0.0
    for a, b in zip(first, second, strict=True):
        terms = (a.double() * on_host(b).double()).where(a != 0, 0)
        total += (terms.abs() if is_absolute else terms).sum().item()
    return total if math.isfinite(total) else math.nan
