"""Searches for valid calls of an op, with what each should give."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from random import Random
from typing import Any

import torch
from torch import Tensor

from opforge.lang import ir
from opforge.spec.diagnostics import Mistake
from opforge.testing import expectations, hints, machines, references
from opforge.testing.composite_drafts import CompositeDraft
from opforge.testing.drafts import Draft, Profile, Recipe
from opforge.testing.expectations import Expected
from opforge.testing.kernel_drafts import KernelDraft
from opforge.testing.machines import TooLong
from opforge.testing.pointwise_drafts import PointwiseDraft
from opforge.testing.rounding import Bounded
from opforge.testing.subjects import (
    Arguments,
    Failure,
    Inapplicable,
    Invalid,
    Subject,
    Typing,
    Untested,
    Variant,
)
from opforge.testing.tensors import leaves, mapped

# Ordinary calls at the most precise dtypes, and at the others.
_THOROUGH, _BRIEF = 10, 3
_ROUNDS = 30
_COMPOSITE_ROUNDS = 400
_REDRAWS = 150
_FOCUSES = 4
_LARGE_VOLUMES = (1 << 10, 1 << 13, 1 << 16, 1 << 19)
# A call that takes longer than this is large enough.
_LARGE_SECONDS = 0.02


@dataclass(frozen=True)
class Sample:
    recipe: Recipe
    arguments: Arguments
    """With contiguous tensors on the CPU."""
    expected: Expected

    @property
    def profile(self) -> Profile:
        return self.recipe.profile

    @property
    def variant(self) -> Variant:
        return self.recipe.variant

    @property
    def is_telling(self) -> bool:
        """Whether some number in the results could be wrong."""
        pairs = zip(self.expected.values, self.expected.errors, strict=True)
        return any((v.isfinite() & error.isfinite()).any() for v, error in pairs)


@dataclass
class Samples:
    """Those of one typing. They depend on nothing but the op."""

    subject: Subject
    typing: Typing
    found: list[Sample] = field(default_factory=list)
    missed: list[Variant] = field(default_factory=list)
    """The variants for which there is none."""
    reason: str = "every result is empty or not finite"
    _sizes: list[str] = field(default_factory=list)
    _searches: int = 0

    def of(self, *profiles: Profile) -> list[Sample]:
        return [sample for sample in self.found if sample.profile in profiles]

    def fill(self) -> None:
        subject, typing = self.subject, self.typing
        kinds = [(v, rules) for v in typing.variants for rules in subject.rules]
        for variant, rules in kinds:
            self._add(Recipe(variant, rules, Profile.ORDINARY, ""))
        reached = {sample.variant for sample in self.found}
        self.missed = [variant for variant in typing.variants if variant not in reached]
        models = [sample.recipe for sample in self.found]
        if not models:
            return
        is_first = typing.precision == subject.typings[0].precision
        more = (_THOROUGH if is_first else _BRIEF) - len(models)
        wanted: list[tuple[Profile, str | None]] = [(Profile.ORDINARY, None)] * more
        wanted += self._edges(is_first)
        for number, (profile, focus) in enumerate(wanted):
            model = models[number % len(models)]
            self._add(replace(model, profile=profile, focus=focus))

    def _edges(self, is_thorough: bool) -> Iterator[tuple[Profile, str | None]]:
        profiles = [Profile.SCALAR, Profile.TIES, Profile.SPECIAL, Profile.EXTREME]
        if self.subject.is_pointwise:
            profiles += [Profile.EMPTY, Profile.TAIL, Profile.BROADCAST]
        elif not any(dtype.is_int for dtype in self.typing.dtypes[:1]):
            profiles.remove(Profile.EXTREME)
        yield from ((profile, None) for profile in profiles)
        for size in self._sizes[::-1][: 2 * _FOCUSES if is_thorough else _FOCUSES]:
            yield from ((Profile.EMPTY, size), (Profile.TAIL, size))

    def _add(self, model: Recipe) -> None:
        """Starts from what has worked, and now and then tries other domains."""
        self._searches += 1
        seed = f"{self.subject.op.name}/{self.typing}/{self._searches}"
        recipe, random = replace(model, seed=seed), Random(seed)
        names = [tensor.name for tensor in self.subject.op.schema.tensors]
        tastes = dict(model.tastes)
        if self.found:
            tastes |= {n: random.randrange(3) for n in names if random.random() < 0.4}
        rounds = _ROUNDS
        if self.subject.is_composite:
            rounds = _COMPOSITE_ROUNDS // (4 if self.found else 1)
        fallback, strikes = None, 0
        for number in range(rounds):
            try:
                draft = self._screened(
                    replace(recipe, tastes=tastes, round=number), random
                )
            except Invalid as invalid:
                self.reason = str(invalid) or self.reason
                break
            recipe, blamed = draft.recipe, names
            try:
                sample = self._evaluated(draft)
            except Invalid as invalid:
                self.reason, blamed = str(invalid), _blamed(draft, invalid) or names
                strikes += isinstance(invalid, TooLong)
            else:
                if _is_finite(sample) or recipe.profile is not Profile.ORDINARY:
                    fallback = sample
                    break
                fallback = sample if sample.is_telling else fallback
            if strikes > 3 or (fallback and number > 8):
                break
            tastes = tastes | {
                name: (
                    model.tastes.get(name, 0)
                    if number < 2 and self.found
                    else random.randrange(16)
                )
                for name in blamed
                if len(blamed) == 1 or number < 2 or random.random() < 0.6
            }
            if self.subject.is_composite or number % 3 == 2 or strikes:
                recipe = self._redrawn(draft, model, number, random)
        if fallback:
            self.found.append(fallback)

    def _redrawn(
        self, draft: Draft, model: Recipe, number: int, random: Random
    ) -> Recipe:
        """A fresh start, with more of its choices free as the rounds pass."""
        seed = f"{draft.recipe.seed.partition('#')[0]}#{number}"
        guesses = [n for n in draft.drawn if not n.startswith("<size") or number > 200]
        free = guesses if self.subject.is_composite else []
        chosen = {name: 1 for name in free if random.random() < 0.7}
        return replace(draft.recipe, seed=seed, retries={**model.retries, **chosen})

    def _screened(self, recipe: Recipe, random: Random) -> Draft:
        """Changes a size or a number at a time, and keeps what gets no less far."""
        best = draft_of(self.subject, recipe)
        progress, problem = best.screen()
        for _ in range(_REDRAWS * (1 if self.found else 4)):
            if not problem or not best.drawn:
                break
            names = random.choices(best.drawn, k=random.choice((1, 1, 2, 3)))
            retries = {name: random.getrandbits(30) for name in names}
            changed = replace(best.recipe, retries={**best.recipe.retries, **retries})
            draft = draft_of(self.subject, changed)
            reached, other = draft.screen()
            if reached >= progress or not other:
                best, progress, problem = draft, reached, other
        if problem:
            raise problem
        return best

    def _evaluated(self, draft: Draft) -> Sample:
        subject, recipe, arguments = self.subject, draft.recipe, draft.arguments()
        if subject.is_pointwise and len({t.shape for t in leaves(arguments)}) == 1:
            arguments, expected = _repaired(subject, recipe, arguments)
        elif subject.is_composite:
            expected = _of_composite(subject, recipe.variant, arguments)
        else:
            expected = expectations.expected(subject, recipe.variant, arguments)
        if recipe.profile is Profile.ORDINARY:
            self._sizes += [size for size in draft.sizes if size not in self._sizes]
        return Sample(recipe, arguments, expected)

    def large(self) -> Arguments:
        """A call that fills many threads and blocks. The interpreter does not see it."""
        subject, model = self.subject, self.of(Profile.ORDINARY)[0]
        if subject.is_pointwise:
            return repeated(model, _LARGE_VOLUMES[-2] * 2 + 3).arguments
        found = max(self.found, key=_volume).arguments
        if hints.of(subject, model.variant).may_not_end:
            return found
        sizes = draft_of(subject, model.recipe)
        sizes.arguments()
        for volume in _LARGE_VOLUMES:
            length = int(volume ** (1 / max(len(sizes.sizes), 1)))
            recipe = replace(model.recipe, profile=Profile.LARGE, length=length)
            try:
                arguments = self._screened(recipe, Random(0)).arguments()
                started = time.perf_counter()
                subject.call(arguments)
            except (Invalid, RuntimeError, IndexError):
                break
            found = arguments
            if time.perf_counter() - started > _LARGE_SECONDS:
                break
        return found


def draft_of(subject: Subject, recipe: Recipe) -> Draft:
    if subject.is_pointwise:
        return PointwiseDraft(subject, recipe)
    return (CompositeDraft if subject.is_composite else KernelDraft)(subject, recipe)


@lru_cache(maxsize=128)
def _searched(subject: Subject, typing: Typing) -> Samples:
    samples = Samples(subject, typing)
    try:
        samples.fill()
    except RecursionError:
        message = "this and the shapes of the arguments depend on each other"
        raise Failure(str(Mistake(subject.op.inputs[0].span, message))) from None
    return samples


def exist(subject: Subject, typing: Typing) -> bool:
    return bool(_searched(subject, typing).found)


def of(subject: Subject, typing: Typing) -> Samples:
    """At least one is ordinary."""
    samples = _searched(subject, typing)
    if samples.found:
        return samples
    is_open = subject.is_composite and not subject.op.declares_types
    if is_open and any(exist(subject, other) for other in subject.typings):
        raise Inapplicable(f"the body takes no {typing}")
    message = f"no valid input for '{subject.op.name}' could be made; state one under 'inputs'"
    raise Untested(
        f"{Mistake(subject.op.schema.span, message)}\n"
        f"The last that was tried, at {typing}: {samples.reason}"
    )


def repeated(sample: Sample, length: int) -> Sample:
    """A pointwise sample with its elements over and over, at no cost in interpreting."""
    shape = sample.expected.values[0].shape
    picks = torch.arange(length) % shape.numel()

    def resized(tensor: Tensor) -> Tensor:
        return tensor.expand(shape).flatten()[picks]

    arguments = mapped(resized, sample.arguments)
    return Sample(sample.recipe, arguments, sample.expected.changed(resized))


def _volume(sample: Sample) -> int:
    is_plain = sample.profile in (Profile.ORDINARY, Profile.TAIL)
    return is_plain * sum(tensor.numel() for tensor in leaves(sample.arguments))


def _is_finite(sample: Sample) -> bool:
    return sample.is_telling and all(v.isfinite().all() for v in sample.expected.values)


def _blamed(draft: Draft, invalid: Invalid) -> list[str]:
    """The tensors that the failed statement depends on."""
    failed = invalid.statement
    values = failed.subscripts if isinstance(failed, ir.Access) else ()
    values = (failed.condition,) if isinstance(failed, ir.Check) else values
    tensors = draft.subject.op.schema.tensors
    return [t.name for t in tensors if t.name in draft.hints.sources(values)]


def _repaired(
    subject: Subject, recipe: Recipe, arguments: list[Any]
) -> tuple[list[Any], Expected]:
    """Replaces the elements that a pointwise body refuses with others that it takes."""
    op, variant = subject.op, recipe.variant
    shape, rows = machines.elements(op, variant, arguments, Bounded(is_literal=True))
    valid = {at: row for at, row in enumerate(rows) if not isinstance(row, Invalid)}
    if recipe.profile is Profile.ORDINARY:
        is_finite = {at: all(n - n == 0 for n in row) for at, row in valid.items()}
        valid = {at: row for at, row in valid.items() if is_finite[at]} or valid
    if 8 * len(valid) < len(rows) and not (valid and recipe.round > 8):
        raise next(
            (row for row in rows if isinstance(row, Invalid)),
            Invalid("hardly any result is finite"),
        )
    spares = list(valid)
    picks = [at if at in valid else spares[at % len(spares)] for at in range(len(rows))]
    results = machines.gathered(op, variant, shape, [valid[at] for at in picks])
    chosen = torch.tensor(picks, dtype=torch.int64)
    repaired = mapped(lambda tensor: tensor.flatten()[chosen].view(shape), arguments)
    return repaired, expectations.of_cells(results)


def _of_composite(subject: Subject, variant: Variant, arguments: list[Any]) -> Expected:
    """A composite's own checks say what is valid, and Python or `reference` what it gives."""
    try:
        subject.call(arguments)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise Invalid(str(error).partition("\n")[0]) from None
    try:
        return expectations.expected(subject, variant, arguments)
    except Invalid:
        if not subject.op.reference:
            raise
    return references.standing_in(subject, arguments)
