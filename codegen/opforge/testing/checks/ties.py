"""Derivatives at ties, zeros and constant rows, where a formula is most often wrong.

Random inputs never land on such a point. Results with a kink or a pole there get no
seed. The rest are smooth, so finite differences say what the derivative is.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import cycle

from torch import Tensor

from opforge.testing.checks.directional_derivatives import (
    DirectionalDerivative,
    derivatives_at,
    derivatives_to_check,
)
from opforge.testing.generate import input_inference
from opforge.testing.generate.arguments import Profile, Recipe
from opforge.testing.generate.search import Search, sampler_for
from opforge.testing.op_under_test import Invalid, OpUnderTest, Typing

# With the constants that the body compares with. Zero comes up twice as often.
_TIES = (0.0, 0.0, 1.0, -1.0, 0.5, 2.0)


@lru_cache(maxsize=16)
def derivatives_at_ties(
    subject: OpUnderTest, typing: Typing
) -> dict[int, list[DirectionalDerivative]]:
    """By position, for the arguments whose gradient is meant to be the true one."""
    found: dict[int, list[DirectionalDerivative]] = {}
    models: dict[str, Recipe] = {}
    for position, each in derivatives_to_check(subject, typing).items():
        ordinary = [p for p in each if p.sample.profile is Profile.ORDINARY]
        if ordinary and all(map(_is_true, each)):
            found[position] = []
            models |= {p.sample.recipe.seed: p.sample.recipe for p in ordinary}
    for recipe in _recipes(subject, list(models.values())):
        with suppress(Invalid):
            sample = Search(subject).evaluated(sampler_for(subject, recipe))
            for probe in derivatives_at(subject, sample):
                if probe.position in found:
                    found[probe.position] += _where_smooth(probe)
    return found


def _is_true(probe: DirectionalDerivative) -> bool:
    if input_inference.of(probe.subject, probe.sample.variant).has_proxy:
        return False
    meant, true = probe.truth, probe.of_differences
    return not meant or not true or true.admits(meant.value)


def _recipes(subject: OpUnderTest, models: list[Recipe]) -> Iterator[Recipe]:
    """Ordinary calls with other floats: ties, all zeros, all ones, and some zeros."""
    names = [tensor.name for tensor in subject.op.schema.tensors]
    for model in models:
        ties = (*_TIES, *input_inference.of(subject, model.variant).floats[:6])
        profile = Profile.TAIL if subject.is_pointwise else model.profile
        yield replace(model, levels=dict.fromkeys(names, ties), profile=profile)
    if not subject.is_pointwise:
        flat = [dict.fromkeys(names, (level,)) for level in (0.0, 1.0)]
        flat += [{name: (0.0,)} for name in names if len(names) > 1]
        for levels, model in zip(flat, cycle(models)):
            yield replace(model, levels=levels)


def _where_smooth(probe: DirectionalDerivative) -> Iterator[DirectionalDerivative]:
    """With all of the results in use, and then with each alone."""
    if not probe.differences:
        return
    try:
        smooth = probe.differences.smooth_along({probe.position: probe.direction})
    except Invalid:
        return
    seeded = [at for at, seed in enumerate(probe.seeds) if seed.any()]
    has_several = len(probe.subject.op.schema.results) > 1
    for used in [seeded, *([at] for at in seeded if has_several)]:
        kept = [mask & (at in used) for at, mask in enumerate(smooth)]
        excused = _may_be_nan(probe, used, smooth)
        yield replace(probe.within(kept), is_at_tie=True, may_be_nan=excused)


def _may_be_nan(
    probe: DirectionalDerivative, used: list[int], smooth: list[Tensor]
) -> bool:
    """Whether elements with no seed may spoil the gradient, as they do in torch.

    That is so outside a tensor-level formula's domain, and at any pole of torch's own.
    """
    subject, values = probe.subject, probe.sample.expected.values
    if subject.is_composite and not subject.has_entry:
        return not all(smooth[at].all() for at in used)
    return not subject.is_pointwise and not all(
        values[at].isfinite().all() for at in used
    )
