"""Chooses the directional derivatives to check: at samples, and at ties.

Random inputs never land on a tie, a zero or a constant row, where a formula is most
often wrong. Results with a kink or a pole there get no seed. The rest are smooth, so
finite differences say what the derivative is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import cycle
from random import Random

import torch
from torch import Tensor

from opforge.spec.dtypes import DType
from opforge.testing.generate import input_inference, samples, search
from opforge.testing.generate.arguments import Profile, Recipe
from opforge.testing.generate.domains import Between
from opforge.testing.generate.search import Sample
from opforge.testing.op_under_test import Typing
from opforge.testing.oracle.derivatives import DirectionalDerivative
from opforge.testing.oracle.differences import flattened, of_body
from opforge.testing.outcomes import Invalid
from opforge.testing.tensors import as_tensors, mapped

# With the constants that the body compares with. Zero comes up twice as often.
_TIES = (0.0, 0.0, 1.0, -1.0, 0.5, 2.0)
# A hidden kink escapes about one pair of directions in five.
_KINK_DIRECTIONS = 8


@lru_cache(maxsize=128)
def at_samples(typing: Typing) -> dict[str, list[DirectionalDerivative]]:
    """For each argument that has a gradient at these dtypes."""
    every, found = samples.of(typing), defaultdict(list)
    edges = every.of(Profile.BROADCAST, Profile.SCALAR) + every.of(Profile.TAIL)[:2]
    others = [] if every.of(Profile.CALLED) else [s for s in edges if s.is_finite]
    for sample in every.typical + others:
        for probe in _at(sample):
            found[probe.name].append(probe)
    # Once the reference has shown an untrue gradient, nothing else can judge one.
    for name, each in found.items():
        if any(p.by_reference and not p.by_reference.is_true for p in each):
            found[name] = [probe for probe in each if probe.by_reference]
    return dict(found)


@lru_cache(maxsize=16)
def at_ties(typing: Typing) -> dict[str, list[DirectionalDerivative]]:
    """For the arguments whose gradient is meant to be the true one."""
    found: dict[str, list[DirectionalDerivative]] = {}
    models: dict[str, Recipe] = {}
    for name, each in at_samples(typing).items():
        ordinary = [p.sample for p in each if p.sample.profile is Profile.ORDINARY]
        if ordinary and all(map(_is_true, each)):
            found[name] = []
            models |= {sample.recipe.seed: sample.recipe for sample in ordinary}
    for recipe in _tied(typing, list(models.values())):
        with suppress(Invalid):
            for probe in _at(search.drawn(search.sampler_for(recipe))):
                if probe.name in found:
                    found[probe.name] += _where_smooth(probe)
    return found


def without_kinks(probe: DirectionalDerivative) -> DirectionalDerivative:
    """With seeds only where the results are differentiable by every argument."""
    sample, vector = probe.sample, partial(_vector, Random(probe.sample.recipe.seed))
    for names in (sample.subject.with_gradients(sample.arguments), [probe.name]):
        moving = {name: sample.arguments[name] for name in names}
        directions = [mapped(vector, moving) for _ in range(_KINK_DIRECTIONS)]
        with suppress(Invalid):
            return probe.within(probe.differences.differentiable(directions))
    return probe


def _at(sample: Sample) -> Iterator[DirectionalDerivative]:
    """One for each argument that has a gradient."""
    random, given = Random(sample.recipe.seed), sample.arguments
    if flattened(u := seeds_of(sample)).any():
        body = of_body(sample.recipe.variant, given, sample.has_proxy)
        for name in sample.subject.with_gradients(given):
            v = mapped(partial(_vector, random), given[name])
            yield DirectionalDerivative(sample, name, v, u, body, not sample.is_finite)


def _vector(random: Random, like: Tensor) -> Tensor:
    """Of numbers that the tensor's float dtype holds exactly, and none near zero."""
    sizes = Between(32, 96).draw(like.shape, DType.i64, random).double() / 64
    if like.is_floating_point():
        sizes = sizes.to(like.dtype).double()
    return sizes * (2 * Between(0, 1).draw(like.shape, DType.i64, random) - 1)


def seeds_of(sample: Sample) -> list[Tensor]:
    """They are zero where a result has no derivative."""
    subject, random = sample.subject, Random(f"{sample.recipe.seed}/seeds")
    schema, names = subject.op.schema, subject.results
    if any(r.is_list or r.optional for r in schema.results):
        returned = subject.overload(schema)(**sample.arguments)
        parts = zip(names, returned if len(names) > 1 else [returned], strict=True)
        names = [name for name, part in parts for _ in as_tensors(part)]
    constant, seeds = subject.library.entry(subject.op).constant_results, []
    constant |= {result.name for result in schema.results if not result.is_tensor}
    for name, value in zip(names, sample.expected.values, strict=True):
        varies = value.is_floating_point() and name not in constant
        seeds.append(_vector(random, value) * value.isfinite() * varies)
    return seeds


def _is_true(probe: DirectionalDerivative) -> bool:
    if probe.sample.has_proxy:
        return False
    meant, true = probe.expected, probe.by_differences
    return not meant or not true or true.admits(meant.value)


def _tied(typing: Typing, models: list[Recipe]) -> Iterator[Recipe]:
    """Ordinary calls with other floats: ties, all zeros, all ones, and some zeros."""
    names, is_pointwise = typing.subject.tensors, typing.subject.is_pointwise
    for model in models:
        ties = (*_TIES, *input_inference.of(model.variant).floats[:6])
        profile = Profile.TAIL if is_pointwise else model.profile
        yield replace(model, levels=dict.fromkeys(names, ties), profile=profile)
    if not is_pointwise:
        flat = [dict.fromkeys(names, (level,)) for level in (0.0, 1.0)]
        flat += [{name: (0.0,)} for name in names if len(names) > 1]
        for levels, model in zip(flat, cycle(models)):
            yield replace(model, levels=levels)


def _where_smooth(probe: DirectionalDerivative) -> Iterator[DirectionalDerivative]:
    """With all of the results in use, and then with each alone.

    Elements with no seed may spoil the gradient, as they do in torch. That is so
    outside a tensor-level formula's domain, and at any pole of torch's own.
    """
    subject, values = probe.sample.subject, probe.sample.expected.values
    try:
        smooth = probe.differences.smooth_along({probe.name: probe.direction})
    except Invalid:
        return
    follows_torch = subject.is_composite and not subject.has_entry
    harmless = smooth if follows_torch else flattened(values).isfinite()
    owners = flattened([torch.full(y.shape, at) for at, y in enumerate(values)])
    seeded = [at for at, seed in enumerate(probe.seeds) if seed.any()]
    for results in [seeded, *([at] for at in seeded if len(subject.results) > 1)]:
        used = torch.isin(owners, torch.tensor(results))
        excused = not subject.is_pointwise and not harmless[used].all()
        yield replace(probe.within(smooth & used), is_at_tie=True, may_be_nan=excused)
