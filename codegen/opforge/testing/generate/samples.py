"""The calls that an op is tested on. They depend on nothing but the YAML files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import cycle, islice, product, starmap
from random import Random

import torch

from opforge.ir.programs import Presence
from opforge.testing.generate import search
from opforge.testing.generate.arguments import Profile, Recipe
from opforge.testing.generate.recording import Recorder, steps
from opforge.testing.generate.search import Sample
from opforge.testing.op_under_test import OpUnderTest, Typing, Variant
from opforge.testing.outcomes import REFUSALS, Failure, Inapplicable, Untested
from opforge.testing.tensors import Arguments

# Ordinary calls, and the sizes that take a turn at being empty and long.
_THOROUGH, _BRIEF = (10, 8), (3, 3)
_LARGE_VOLUMES = (1 << 9, 1 << 12, 1 << 15, 1 << 18)
_MOST_WORK = 1 << 26
_MOST_RESULTS = 100


class Samples:
    """Those of one typing. The most precise typings get the most."""

    def __init__(self, typing: Typing) -> None:
        subject, first = typing.subject, typing.subject.typings[0]
        is_thorough = typing is first or typing.precision == first.precision > 0
        ordinary, sizes = _THOROUGH if is_thorough else _BRIEF
        self._typing = typing
        self.search = search.Search()
        self.found: list[Sample] = []
        for number, recipe in enumerate(self._recipes(ordinary, sizes)):
            seeded = replace(recipe, seed=f"{subject.op.name}/{typing}/{number}")
            self.found += filter(None, [self.search.find(seeded)])
        is_recorded = subject.callers and not subject.op.inputs
        for variant in typing.variants if is_recorded else ():
            called = islice(_recorded(subject).samples(variant), ordinary)
            self.found += [sample for sample in called if sample.is_informative]

    def of(self, *profiles: Profile) -> list[Sample]:
        return [sample for sample in self.found if sample.profile in profiles]

    @property
    def typical(self) -> list[Sample]:
        """A private op's formulas need hold only for what the library passes it."""
        return self.of(Profile.CALLED) or self.of(Profile.ORDINARY)

    def gaps(self) -> Iterator[str]:
        """What the author should know was left out."""
        name = self._typing.subject.op.name
        for variant in self._typing.variants:
            if all(sample.recipe.variant is not variant for sample in self.found):
                yield f"no valid input was found for '{name}' {_described(variant)}"
        if self.search.flaw:
            yield f"the backward of '{name}' refuses some inputs: {self.search.flaw}"

    def _recipes(self, ordinary: int, sizes: int) -> Iterator[Recipe]:
        """One for each variant and block of `inputs`. The rest follow those."""
        typing, subject = self._typing, self._typing.subject
        yield from starmap(Recipe, product(typing.variants, subject.rules))
        if not self.found:
            return
        models = cycle([sample.recipe for sample in self.found])
        yield from islice(models, max(ordinary - len(self.found), 0))
        profiles = [Profile.SCALAR, Profile.TIES, Profile.SPECIAL]
        has_ends = subject.is_pointwise or typing.dtypes[0].is_int
        # Another algorithm than the interpreter's overflows elsewhere.
        if has_ends and not subject.is_composite and not subject.op.handwritten:
            profiles.append(Profile.EXTREME)
        if subject.is_pointwise:
            profiles += [Profile.EMPTY, Profile.TAIL, Profile.BROADCAST]
        yield from (replace(next(models), profile=profile) for profile in profiles)
        for size in list(self.search.sizes)[::-1][:sizes]:
            for profile in (Profile.EMPTY, Profile.TAIL):
                yield replace(next(models), profile=profile, focus=size)


@lru_cache(maxsize=128)
def _samples(typing: Typing) -> Samples:
    try:
        return Samples(typing)
    except RecursionError:
        message = "this and the shapes of the arguments depend on each other"
        raise Failure.at(typing.subject.op.inputs[0].span, message) from None


def of(typing: Typing) -> Samples:
    """At least one is typical."""
    samples, subject, op = _samples(typing), typing.subject, typing.subject.op
    if samples.found:
        return samples
    if subject.is_composite and not op.declares_types and first_typing(subject):
        raise Inapplicable(f"the body takes no {typing}")
    message = f"no valid input for '{op.name}' could be made; state one under 'inputs'"
    last = f"The last that was tried, at {typing}: {samples.search.reason}"
    raise Untested.at(op.schema.span, message, last)


def first_typing(subject: OpUnderTest) -> Typing | None:
    """The most precise one that has samples."""
    return next((each for each in subject.typings if _samples(each).found), None)


def _described(variant: Variant) -> str:
    fixed = [
        f"{name} {c.name.lower() if isinstance(c, Presence) else f'= {c!r}'}"
        for name, c in variant.choices.items()
    ]
    return f"with {', '.join(fixed)}" if fixed else "at one of its static sizes"


@lru_cache(maxsize=4)
def _recorded(subject: OpUnderTest) -> Recorder:
    recorder = Recorder(subject)
    for caller in subject.callers:
        with suppress(Failure):
            typing = first_typing(caller)
            for sample in of(typing).typical if typing else ():
                recorder.watch(sample)
    return recorder


def repeated(sample: Sample, length: int) -> Sample:
    """A pointwise sample with its elements over and over."""
    return sample.taken(torch.arange(length) % sample.expected.values[0].numel())


@lru_cache(maxsize=1)
def large(typing: Typing) -> Arguments:
    """A call that fills many threads and blocks. The interpreter does not see it."""
    model = (of(typing).of(Profile.ORDINARY) or of(typing).typical)[0]
    if (subject := typing.subject).is_pointwise:
        return repeated(model, _LARGE_VOLUMES[-1] + 3).arguments
    sampler = search.sampler_for(model.recipe)
    if model.profile is Profile.CALLED or sampler.inferred.may_not_end:
        return model.arguments
    sampler.arguments()
    largest = model.arguments
    with suppress(*REFUSALS):
        for volume in _LARGE_VOLUMES:
            length = int(volume ** (1 / max(len(sampler.sizes), 1)))
            recipe = replace(model.recipe, profile=Profile.LARGE, length=length)
            if (grown := search.screened(recipe, Random(0))).work() > _MOST_WORK:
                break
            if len(subject.call(arguments := grown.arguments())) > _MOST_RESULTS:
                break
            largest = arguments
            # The next call is 8 times as large, and its work may be quadratic.
            if subject.is_composite and steps(subject, largest) * 64 > _MOST_WORK:
                break
    return largest
