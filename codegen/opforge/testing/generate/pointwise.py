"""Draws the arguments of a pointwise op."""

from __future__ import annotations

import math
from random import Random

import torch
from torch import Tensor

from opforge.spec.dtypes import DType
from opforge.testing.generate.arguments import TAILS, Profile, Sampler
from opforge.testing.tensors import torch_dtype

# Every pair of this many values is tried.
_POOL = 14
_SHAPES = {
    Profile.EMPTY: (2, 0, 3),
    Profile.SCALAR: (),
    Profile.TAIL: (TAILS[-1],),
    Profile.ORDINARY: (2, 3, 4),
}


class PointwiseSampler(Sampler):
    def _shape(self, name: str) -> tuple[int, ...]:
        tensors = self.subject.tensors
        if self.recipe.profile is Profile.BROADCAST:
            if name in self.subject.written:
                return (2, 5, 3)
            return [(2, 1, 3), (5, 1), (), (3,)][tensors.index(name) % 4]
        return _SHAPES.get(self.recipe.profile, (_POOL ** min(len(tensors), 2),))

    def _specials(self, dtype: DType) -> list[float]:
        match self.recipe.profile:
            case Profile.SPECIAL:
                not_finite = [math.inf, -math.inf, math.nan]
                return [*not_finite, -0.0, *self._round_numbers(dtype)]
            case Profile.EXTREME if dtype.is_float:
                info = torch.finfo(torch_dtype(dtype))
                ends = [info.max, info.tiny, info.max**0.5, 100, info.tiny * info.eps]
                return [0, 3, 1 + info.eps, info.eps, *ends, *(-end for end in ends)]
            case Profile.EXTREME:
                return [*super()._specials(dtype), -1, 0, 1, 3]
        return super()._specials(dtype)

    def _with_specials(
        self, name: str, values: Tensor, pool: Tensor, random: Random
    ) -> Tensor:
        if len(pool) > _POOL:
            pool = pool[[0, 1, 2, 3, *random.sample(range(4, len(pool)), _POOL - 4)]]
        pool = torch.cat([pool, values])[:_POOL]
        if (place := self.subject.tensors.index(name)) < 2:
            return pool[torch.arange(len(values)) // _POOL**place % _POOL]
        return pool[random.choices(range(_POOL), k=len(values))]
