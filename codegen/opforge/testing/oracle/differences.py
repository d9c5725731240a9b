"""The derivatives that a body means, by finite differences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.ir.numbers import Number
from opforge.spec.dtypes import DType
from opforge.testing.op_under_test import Variant
from opforge.testing.oracle import composites
from opforge.testing.oracle.interpreted import Interpreter
from opforge.testing.outcomes import Invalid
from opforge.testing.tensors import Arguments, Function, leaves, on_host, widened

_STEPS = {torch.float64: 1e-6, torch.float32: 2**-9}
# The share of an element's slope that may be in doubt, for it to count as smooth.
_SMOOTH = {torch.float64: 1e-4, torch.float32: 3e-2}
# A jump or a cube root's pole looks alike from both sides, but not at a longer step.
_LONGER = 16


class _Wide(Interpreter):
    """Every float is an f64, so that small steps are not lost in rounding."""

    def _held_as(self, dtype: DType) -> DType:
        return DType.f64 if dtype.is_float else dtype


class _Surrogate(_Wide):
    """Makes `grad_as` move with its proxy, about the point of the first run.

    That run fills the tape with its decisions, which the moved value must not change.
    """

    def __init__(self, variant: Variant, given: Arguments, tape: list[Number]) -> None:
        super().__init__(variant, given)
        self._tape = tape
        self._replay: Iterator[Number] | None = iter(tape) if tape else None

    def _kept(self, value: Number) -> Number:
        if self._replay:
            return next(self._replay)
        self._tape.append(value)
        return value

    def _apply(self, builtin: Builtin, values: list[Number], dtype: DType) -> Number:
        if builtin is builtins.GRAD_AS:
            return self._kept(values[0]) + (values[1] - self._kept(values[1]))
        result = super()._apply(builtin, values, dtype)
        decides = (
            builtin.is_predicate or builtin.result or builtin in builtins.ROUNDINGS
        )
        return self._kept(result) if decides else result

    def _cast(self, value: Number, to: DType) -> Number:
        result = super()._cast(value, to)
        return result if to.is_float else self._kept(result)


def flattened(tree: Any) -> Tensor:
    """All its tensors' elements in one vector of doubles, on the CPU."""
    vectors = [on_host(tensor).double().flatten() for tensor in leaves(tree)]
    return torch.cat([torch.empty(0, dtype=torch.float64), *vectors])


class Differences:
    """Of one function about one point, with all results' elements in one vector.

    A direction moves some arguments. A step out of the domain raises `Invalid`.
    """

    def __init__(self, function: Function, arguments: Arguments) -> None:
        self._function = function
        self._arguments = arguments

    @cached_property
    def _results(self) -> list[Tensor]:
        return self._function(self._arguments)

    def along(self, direction: Arguments, steps: float = 1) -> tuple[Tensor, Tensor]:
        """Each element's slope, and how far the two sides disagree about it.

        That is little, but at a kink, a jump or a pole.
        """
        here, step = flattened(self._results), steps * _STEPS[self._coarsest(direction)]
        low, high = self._at(direction, -step), self._at(direction, step)
        noise = 8 * flattened([_roundoff(result) for result in self._results])
        doubts = (high - here - (here - low)).abs() + noise
        return (high - low) / (2 * step), doubts / step

    def smooth_along(self, direction: Arguments) -> Tensor:
        """The elements that have one finite slope along a direction."""
        return self._confirms(direction, self.along(direction, _LONGER)[0])

    def differentiable(self, directions: Sequence[Arguments]) -> Tensor:
        """The elements whose slopes add up as these directions do.

        Kinks can hide one another. The median of three equal numbers has the same slope
        on both sides of any line, and yet it has no gradient.
        """
        slopes = pairwise((each, self.along(each)[0]) for each in directions)
        sums = ((tree_map(torch.add, u, v), a + b) for (u, a), (v, b) in slopes)
        return torch.stack([self._confirms(*each) for each in sums]).all(0)

    def _confirms(self, direction: Arguments, estimates: Tensor) -> Tensor:
        """Where both sides agree with each other, and with some other estimates."""
        slopes, doubts = self.along(direction)
        sizes = slopes.abs() + flattened(self._results).abs() + 0.1
        share = _SMOOTH[self._coarsest(direction)]
        return doubts + (slopes - estimates).abs() < share * sizes

    def _at(self, direction: Arguments, distance: float) -> Tensor:
        start = {name: self._arguments[name] for name in direction}
        moved = tree_map(lambda x, v: x + distance * v.to(x.dtype), start, direction)
        results = self._function(self._arguments | moved)
        if [y.shape for y in results] != [y.shape for y in self._results]:
            raise Invalid("a small step changes a shape")
        return flattened(results)

    def _coarsest(self, direction: Arguments) -> torch.dtype:
        dtypes = (x.dtype for name in direction for x in leaves(self._arguments[name]))
        if (dtype := min(dtypes, key=lambda each: each.itemsize)) not in _STEPS:
            raise Invalid(f"{dtype} is too coarse for finite differences")
        return dtype


def _roundoff(result: Tensor) -> Tensor:
    share = torch.finfo(result.dtype).eps if result.is_floating_point() else 0
    return share * result.double().abs()


def of_body(variant: Variant, arguments: Arguments, has_proxy: bool) -> Differences:
    subject, wide, tape = variant.subject, widened(arguments), list[Number]()
    if subject.is_composite:
        point = wide if composites.takes(subject, wide) else arguments
        return Differences(partial(composites.run, subject), point)

    def results_of(given: Arguments) -> list[Tensor]:
        body = _Surrogate(variant, given, tape) if has_proxy else _Wide(variant, given)
        # One element that leaves the domain spoils no other.
        return (body.elementwise()[0] if subject.is_pointwise else body.run()).values

    return Differences(results_of, wide)
