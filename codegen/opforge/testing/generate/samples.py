"""The calls that an op is tested on. They depend on nothing but the YAML files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import cycle, islice

import torch
from torch import Tensor

from opforge.ir.programs import Choice, Presence
from opforge.testing.generate import recording, search
from opforge.testing.generate.arguments import Profile, Recipe
from opforge.testing.generate.search import Sample, Search
from opforge.testing.op_under_test import (
    Arguments,
    Failure,
    Inapplicable,
    Invalid,
    OpUnderTest,
    Typing,
    Untested,
    Variant,
)
from opforge.testing.tensors import mapped, torch_dtype

# Ordinary calls at the most precise dtypes, and at the others.
_THOROUGH, _BRIEF = 10, 3
# The sizes that take a turn at being empty and long, likewise.
_ALL_SIZES, _FEW_SIZES = 8, 3


@dataclass(frozen=True)
class Samples:
    """Those of one typing."""

    found: list[Sample]
    reason: str
    """Why a call was refused, if none was found."""
    gaps: list[str]
    """What the author should know was left out."""

    def of(self, *profiles: Profile) -> list[Sample]:
        return [sample for sample in self.found if sample.profile in profiles]

    @property
    def typical(self) -> list[Sample]:
        """A private op's formulas need hold only for what the library passes it."""
        return self.of(Profile.CALLED) or self.of(Profile.ORDINARY)


def exist(subject: OpUnderTest, typing: Typing) -> bool:
    return bool(_samples(subject, typing).found)


def of(subject: OpUnderTest, typing: Typing) -> Samples:
    """At least one is typical."""
    samples, op = _samples(subject, typing), subject.op
    if samples.found:
        return samples
    is_open = subject.is_composite and not op.declares_types
    if is_open and any(exist(subject, other) for other in subject.typings):
        raise Inapplicable(f"the body takes no {typing}")
    message = f"no valid input for '{op.name}' could be made; state one under 'inputs'"
    last = f"The last that was tried, at {typing}: {samples.reason}"
    raise Untested.at(op.schema.span, message, last)


@lru_cache(maxsize=128)
def _samples(subject: OpUnderTest, typing: Typing) -> Samples:
    searcher, name = Search(subject), subject.op.name
    count = _THOROUGH if _is_thorough(subject, typing) else _BRIEF
    try:
        found = _drawn(searcher, typing, count) + _called(subject, typing, count)
    except RecursionError:
        message = "this and the shapes of the arguments depend on each other"
        raise Failure.at(subject.op.inputs[0].span, message) from None
    gaps = [
        f"no valid input was found for '{name}' {_described(subject, variant)}"
        for variant in typing.variants
        if all(sample.variant is not variant for sample in found)
    ]
    if searcher.flaw:
        gaps.append(f"the backward of '{name}' refuses some inputs: {searcher.flaw}")
    return Samples(found, searcher.reason, gaps)


def _is_thorough(subject: OpUnderTest, typing: Typing) -> bool:
    first = subject.typings[0]
    return typing is first or typing.precision == first.precision > 0


def _drawn(searcher: Search, typing: Typing, count: int) -> list[Sample]:
    """One call for each variant and block of `inputs`, which the rest take after."""
    subject, found = searcher.subject, list[Sample]()
    seeds = (f"{subject.op.name}/{typing}/{number}" for number in range(1 << 30))

    def add(recipe: Recipe) -> None:
        found.extend(filter(None, [searcher.find(replace(recipe, seed=next(seeds)))]))

    for variant in typing.variants:
        for rules in subject.rules:
            add(Recipe(variant, rules, Profile.ORDINARY, ""))
    if found:
        models = cycle([sample.recipe for sample in found])
        for model in islice(models, max(count - len(found), 0)):
            add(model)
        for profile, focus in _edges(searcher, typing):
            add(replace(next(models), profile=profile, focus=focus))
    return found


def _edges(searcher: Search, typing: Typing) -> Iterator[tuple[Profile, str | None]]:
    subject = searcher.subject
    profiles = [Profile.SCALAR, Profile.TIES, Profile.SPECIAL]
    if subject.is_pointwise:
        profiles += [Profile.EXTREME, Profile.EMPTY, Profile.TAIL, Profile.BROADCAST]
    elif typing.dtypes[0].is_int and not subject.is_composite:
        profiles.append(Profile.EXTREME)
    if not subject.is_literal:  # Another algorithm overflows elsewhere.
        profiles = [each for each in profiles if each is not Profile.EXTREME]
    yield from ((profile, None) for profile in profiles)
    count = _ALL_SIZES if _is_thorough(subject, typing) else _FEW_SIZES
    for size in searcher.sizes[::-1][:count]:
        yield from ((Profile.EMPTY, size), (Profile.TAIL, size))


def _described(subject: OpUnderTest, variant: Variant) -> str:
    names = [argument.name for argument in subject.op.schema.arguments]
    fixed = [
        f"{names[at]} {c.name.lower() if isinstance(c, Presence) else f'= {c!r}'}"
        for at, c in variant.choices.items()
    ]
    return f"with {', '.join(fixed)}" if fixed else "at one of its static sizes"


@lru_cache(maxsize=4)
def _recorded(subject: OpUnderTest) -> list[Arguments]:
    found: list[Arguments] = []
    for caller in subject.callers:
        with suppress(Failure, StopIteration):
            typing = next(t for t in caller.typings if exist(caller, t))
            for sample in of(caller, typing).typical:
                found += recording.calls(caller, sample.arguments, subject)
    return found


def _called(subject: OpUnderTest, typing: Typing, count: int) -> list[Sample]:
    """What the library's public ops pass to a private one, at these dtypes."""
    found: list[Sample] = []
    for variant in typing.variants if not subject.op.inputs else ():
        own: list[Sample] = []
        for number, arguments in enumerate(_recorded(subject)):
            choices = variant.choices.items()
            if len(own) < count and all(_is(arguments[at], c) for at, c in choices):
                recipe = Recipe(variant, {}, Profile.CALLED, str(number))
                given = _converted(subject, variant, arguments)
                with suppress(Invalid):
                    own.append(search.evaluated(subject, recipe, given))
        found += [sample for sample in own if sample.is_informative]
    return found


def _is(argument: object, choice: Choice) -> bool:
    if isinstance(choice, Presence):
        return (argument is None) == (choice is Presence.ABSENT)
    return argument == ([] if choice == () else choice)


def _converted(
    subject: OpUnderTest, variant: Variant, arguments: Arguments
) -> Arguments:
    def converted(name: str, value: object) -> object:
        def change(tensor: Tensor) -> Tensor:
            dtype = variant.dtypes.get(name, variant.dtype)
            is_kept = (
                subject.is_composite and tensor.is_floating_point() != dtype.is_float
            )
            return tensor if is_kept else tensor.to(torch_dtype(dtype))

        return mapped(change, value)

    return [converted(*each) for each in subject.named(arguments).items()]


def repeated(sample: Sample, length: int) -> Sample:
    """A pointwise sample with its elements over and over, and their results."""
    shape = sample.expected.values[0].shape
    picks = torch.arange(length) % shape.numel()

    def resized(tensor: Tensor) -> Tensor:
        return tensor.expand(shape).flatten()[picks]

    arguments = mapped(resized, sample.arguments)
    return Sample(sample.recipe, arguments, sample.expected.changed(resized))
