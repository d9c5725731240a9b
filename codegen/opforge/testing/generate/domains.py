"""Sets of values to draw from: those that `inputs` can name, and the usual ones."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from random import Random
from typing import Any

import torch
from torch import Tensor

from opforge.spec.dtypes import DType
from opforge.testing.outcomes import Invalid
from opforge.testing.tensors import torch_dtype

Shape = Sequence[int]


class Domain(ABC):
    @abstractmethod
    def draw(self, shape: Shape, dtype: DType, random: Random) -> Tensor: ...

    def edges(self, specials: list[float]) -> list[float]:
        """The special values that any one element may be given."""
        return []


@dataclass(frozen=True)
class Between(Domain):
    low: float
    high: float

    def draw(self, shape: Shape, dtype: DType, random: Random) -> Tensor:
        low, high, unit = self.low, self.high, _uniform(shape, random)
        if not dtype.is_float:
            whole = dtype.range
            low = high - 20 if low == -math.inf and high < math.inf else low
            low = math.ceil(max(-10 if low == -math.inf else low, whole[0]))
            high = math.floor(min(low + 20 if high == math.inf else high, whole[-1]))
        if unit.numel() and low > high:
            raise Invalid(f"there is no {dtype} between {self.low} and {self.high}")
        if not dtype.is_float:
            steps = (unit * min(high - low + 1, 2**62)).long()
            return (steps + low).to(torch_dtype(dtype))
        tail = -2 * torch.log1p(-unit)
        if math.isinf(low) and math.isinf(high):
            return Spread(2).draw(shape, dtype, random)
        values = low + tail if math.isinf(high) else low + unit * (high - low)
        values = (high - tail if math.isinf(low) else values).to(torch_dtype(dtype))
        # Rounding may have crossed a bound.
        values = _stepped(values, values.double() < low, math.inf)
        return _stepped(values, values.double() > high, -math.inf)

    def edges(self, specials: list[float]) -> list[float]:
        every = (*specials, self.low, self.high)
        return [value for value in every if self.low <= value <= self.high]


@dataclass(frozen=True)
class Rising(Domain):
    """Rows start at `low`, never fall, and if `is_closed` end at `high`."""

    low: float
    high: float
    is_closed: bool = True

    def draw(self, shape: Shape, dtype: DType, random: Random) -> Tensor:
        values = Between(self.low, self.high).draw(shape, dtype, random).sort().values
        if values.dim() and values.numel():
            if self.is_closed:
                values[..., -1] = self.high
            values[..., 0] = self.low
        return values


@dataclass(frozen=True)
class Distinct(Domain):
    """No row holds a value twice."""

    limit: int

    def draw(self, shape: Shape, dtype: DType, random: Random) -> Tensor:
        *rows, length = shape or (1,)
        if length > self.limit:
            raise Invalid(f"there are no {length} distinct values below {self.limit}")
        each = range(math.prod(rows))
        values = [random.sample(range(self.limit), length) for _ in each]
        return torch.tensor(values, dtype=torch_dtype(dtype)).reshape(shape)


@dataclass(frozen=True)
class OneOf(Domain):
    """Each element takes one of the choices, which may be domains themselves."""

    choices: tuple[Any, ...]

    def draw(self, shape: Shape, dtype: DType, random: Random) -> Tensor:
        fill = partial(torch.full, shape, dtype=torch_dtype(dtype))
        drawn = [
            each.draw(shape, dtype, random) if isinstance(each, Domain) else fill(each)
            for each in self.choices
            if each is not None
        ]
        picks = (_uniform(shape, random) * len(drawn)).long()
        return torch.stack(drawn).gather(0, picks[None])[0]

    def edges(self, specials: list[float]) -> list[float]:
        inner = (choice for choice in self.choices if isinstance(choice, Domain))
        return [value for domain in inner for value in domain.edges(specials)]


@dataclass(frozen=True)
class Spread(Domain):
    """Normal floats, some of them moved to near a landmark."""

    scale: float
    landmarks: tuple[float, ...] = ()

    def draw(self, shape: Shape, dtype: DType, random: Random) -> Tensor:
        values = torch.special.ndtri(_uniform(shape, random).clamp(1e-4, 1 - 1e-4))
        if self.landmarks:
            centres = OneOf(self.landmarks).draw(shape, DType.f64, random)
            is_moved = _uniform(shape, random) < 0.3
            values = (centres * (1 + values / 4) / self.scale).where(is_moved, values)
        found: Tensor = (values * self.scale).to(torch_dtype(dtype))
        return found


def number(stated: Any, dtype: DType, random: Random) -> Any:
    """A number or a list of them, with one drawn from each domain in what is stated."""
    if isinstance(stated, list | tuple):
        return [number(item, dtype, random) for item in stated]
    if isinstance(stated, OneOf):
        return number(random.choice(stated.choices), dtype, random)
    is_domain = isinstance(stated, Domain)
    return stated.draw((), dtype, random).item() if is_domain else stated


def below(limit: int) -> Domain:
    return Between(0, limit - 1)


FUNCTIONS: dict[str, Callable[..., Domain]] = {
    "between": Between,
    "below": below,
    "distinct": Distinct,
    "rising": Rising,
    "one_of": lambda *choices: OneOf(choices),
}


def usual(dtype: DType, landmarks: tuple[float, ...]) -> list[Domain]:
    """What to try for a tensor that nothing is known of, the most general first."""
    if dtype is DType.bool:
        return [Between(0, 1), Between(1, 1), Between(0, 0)]
    if dtype.is_int:
        whole = [Between(-9, 9), Between(0, 2), Between(-100, 100), Between(1, 9)]
        return [*whole, Between(0, 1), Rising(0, 9, is_closed=False)]
    signed = [Spread(1.5, landmarks), Spread(5, landmarks)]
    ranges = [(0.1, 4), (0.05, 0.95), (-0.95, 0.95), (1.1, 6), (-4, -0.1)]
    marks = sorted({*landmarks, *(-mark for mark in landmarks)})
    return [*signed, *(Between(*each) for each in [*ranges, *pairwise(marks)])]


def offsets(limit: int) -> list[Domain]:
    return [Rising(0, limit), Rising(0, limit, is_closed=False), Between(0, limit)]


def _uniform(shape: Shape, random: Random) -> Tensor:
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    return torch.rand(tuple(shape), dtype=torch.float64, generator=generator)


def _stepped(values: Tensor, where: Tensor, toward: float) -> Tensor:
    if values.itemsize == 1:  # torch has no nextafter for these.
        info, wide = torch.finfo(values.dtype), values.float()
        step = info.eps * (0.75 * wide.abs()).clamp_min(info.tiny)
        return (wide + step.copysign(toward)).where(where, wide).to(values.dtype)
    return values.nextafter(torch.full_like(values, toward)).where(where, values)
