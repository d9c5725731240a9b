"""What a call should give, and whether it did."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.ir.numbers import Number
from opforge.testing.tensors import on_host


class Approximate(float):
    error: float


def approximate(value: Number, error: float) -> Number:
    if not error:
        return float(value)
    found = Approximate(value)
    found.error = error
    return found


def error_of(value: Number) -> float:
    return value.error if isinstance(value, Approximate) else 0.0


@dataclass(frozen=True)
class Expected:
    """Each result's tensors in one flat list, on the CPU."""

    values: list[Tensor]
    errors: list[Tensor]
    """How far each element may be. Infinity allows anything."""
    is_doubtful: bool = False
    """Whether a right kernel may differ by more, so that only agreement counts."""


def near(results: list[Tensor], ulps: float = 0, share: float = 0) -> Expected:
    """Allows each float tensor some units in the last place of its largest element.

    It also gets a `share` of that element.
    """
    values = list(map(on_host, results))
    errors = [torch.zeros(value.shape, dtype=torch.float64) for value in values]
    for value, error in zip(values, errors, strict=True):
        if ulps and value.is_floating_point() and value.numel():
            largest = value.double().nan_to_num(0, 0, 0).abs().max()
            error += (ulps * torch.finfo(value.dtype).eps + share) * largest
    return Expected(values, errors)


def wrong(actual: Tensor, value: Tensor, error: Tensor) -> Tensor:
    """The elements that are further from their value than its error."""
    if torch.equal(actual, value):
        return torch.zeros(actual.shape, dtype=torch.bool)
    is_same = (actual == value) | (actual.isnan() & value.isnan())
    is_near = (error > 0) & ((actual.double() - value.double()).abs() <= error)
    return ~(is_same | is_near | error.isinf())


class Mismatch(NamedTuple):
    text: str
    element: tuple[int, ...] | None = None


def mismatch(
    results: list[Tensor], wanted: Expected, names: Sequence[str] = ()
) -> Mismatch | None:
    """The first way in which some results are not as expected."""
    if len(results) != len(wanted.values):
        return Mismatch(f"there are {len(results)} results, not {len(wanted.values)}")
    every = zip(map(on_host, results), wanted.values, wanted.errors, strict=True)
    for at, (actual, value, error) in enumerate(every):
        name = names[at] if len(names) == len(results) else f"result {at}"
        if actual.dtype != value.dtype:
            return Mismatch(f"{name} is {actual.dtype}, not {value.dtype}")
        if actual.shape != value.shape:
            shapes = f"{list(actual.shape)}, not {list(value.shape)}"
            return Mismatch(f"{name} has shape {shapes}")
        if len(indices := wrong(actual, value, error).nonzero()):
            index = tuple(indices[0].tolist())
            allowed = f" ± {error[index].item():.2g}" if error[index] else ""
            return Mismatch(
                f"{name}{list(index) or ''} is {actual[index].item()}, "
                f"not {value[index].item()}{allowed} "
                f"({len(indices)} of {value.numel()} elements differ)",
                index,
            )
    return None
