"""What a call should give, and whether it did."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opforge.testing.op_under_test import Arguments, OpUnderTest, Variant
from opforge.testing.oracle import composites, interpreted
from opforge.testing.oracle.interpreted import ResultValues
from opforge.testing.oracle.rounding import Bounded, error_of
from opforge.testing.tensors import leaves, mapped, on_host, torch_dtype

# Within torch's own functions, the order of a sum may change from call to call.
_COMPOSITE_ULPS = 8


@dataclass(frozen=True)
class Expected:
    """Each result's tensors in one flat list, on the CPU."""

    values: list[Tensor]
    errors: list[Tensor]
    """How far each element may be. Infinity allows anything."""
    is_doubtful: bool = False
    """Whether a right kernel may differ by more, so that only agreement counts."""

    def changed(self, change: Callable[[Tensor], Tensor]) -> Expected:
        values, errors = mapped(change, self.values), mapped(change, self.errors)
        return replace(self, values=values, errors=errors)


def expected(
    subject: OpUnderTest,
    variant: Variant,
    arguments: Arguments,
    is_literal: bool = True,
) -> Expected:
    """Raises `Invalid` for a call that the body refuses. See `Bounded` for the flag."""
    if subject.is_composite:
        return near(composites.run(subject, arguments), _COMPOSITE_ULPS)
    arithmetic = Bounded(is_literal and subject.is_literal)
    results = interpreted.run(subject.op, variant, arguments, arithmetic)
    return replace(from_interpreter(results), is_doubtful=arithmetic.is_doubtful)


def from_interpreter(results: Sequence[ResultValues]) -> Expected:
    values, errors = [], []
    for result in results:
        numbers = torch.tensor(result.values, dtype=torch_dtype(result.dtype))
        bounds = torch.tensor(list(map(error_of, result.values)), dtype=torch.float64)
        values.append(numbers.reshape(result.shape))
        errors.append(bounds.reshape(result.shape))
    return Expected(values, errors)


def near(results: Any, ulps: float, share: float = 0) -> Expected:
    """Allows each float tensor some units in the last place of its largest element.

    It also gets a `share` of that element.
    """
    values = [on_host(tensor) for tensor in leaves(results)]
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


@dataclass(frozen=True)
class Difference:
    text: str
    index: tuple[int, ...] | None = None


def difference(
    results: Any, wanted: Expected, names: Sequence[str]
) -> Difference | None:
    """The first way in which some results are not as expected."""
    found = [on_host(tensor) for tensor in leaves(results)]
    if len(found) != len(wanted.values):
        return Difference(f"there are {len(found)} results, not {len(wanted.values)}")
    every = zip(found, wanted.values, wanted.errors, strict=True)
    for at, (actual, value, error) in enumerate(every):
        name = names[at] if len(names) == len(found) else f"result {at}"
        if actual.dtype != value.dtype:
            return Difference(f"{name} is {actual.dtype}, not {value.dtype}")
        if actual.shape != value.shape:
            shapes = f"{list(actual.shape)}, not {list(value.shape)}"
            return Difference(f"{name} has shape {shapes}")
        if len(indices := wrong(actual, value, error).nonzero()):
            index = tuple(indices[0].tolist())
            allowed = f" ± {error[index].item():.2g}" if error[index] else ""
            return Difference(
                f"{name}{list(index) or ''} is {actual[index].item()}, "
                f"not {value[index].item()}{allowed} "
                f"({len(indices)} of {value.numel()} elements differ)",
                index,
            )
    return None
