"""Looks for one valid call, by drawing again whatever the body refuses."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import torch

from opforge import ir
from opforge.testing.generate import recording
from opforge.testing.generate.arguments import Profile, Recipe, Sampler
from opforge.testing.generate.composite import CompositeSampler
from opforge.testing.generate.kernel import KernelSampler
from opforge.testing.generate.pointwise import PointwiseSampler
from opforge.testing.op_under_test import (
    REFUSALS,
    Arguments,
    Invalid,
    OpUnderTest,
    Variant,
)
from opforge.testing.oracle import expectations, interpreted, references
from opforge.testing.oracle.expectations import Expected
from opforge.testing.oracle.interpreted import TooLong
from opforge.testing.oracle.rounding import Bounded
from opforge.testing.tensors import leaves, mapped

# These are for a search that starts from a call which has worked.
_ROUNDS = 20
_GUESSES = 60
_REDRAWS = 120
_FIRST_EFFORT = 6
# After this many rounds, a call that is valid will do.
_FUSSY_ROUNDS = 8
_LONG_CALLS = 3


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
    def is_informative(self) -> bool:
        """Whether some number in the results could be wrong."""
        pairs = zip(self.expected.values, self.expected.errors, strict=True)
        return any((v.isfinite() & error.isfinite()).any() for v, error in pairs)

    @property
    def is_finite(self) -> bool:
        return self.is_informative and all(
            v.isfinite().all() for v in self.expected.values
        )


@dataclass
class Search:
    subject: OpUnderTest
    reason: str = "every result is empty or not finite"
    """Why the latest call was refused."""
    sizes: list[str] = field(default_factory=list)
    """The names of those that ordinary calls have had."""
    flaw: str = ""
    """An error of the backward, on guessed arguments that the forward took."""
    _has_found: bool = False
    _has_hung: bool = False

    def find(self, model: Recipe) -> Sample | None:
        """It starts from the model's domains, but now and then tries others first."""
        random, is_composite = Random(model.seed), self.subject.is_composite
        names = [tensor.name for tensor in self.subject.op.schema.tensors]
        tried = {n: random.randrange(3) for n in names if random.random() < 0.4}
        recipe = replace(model, domain_choices={**model.domain_choices, **tried})
        recipe = recipe if self._has_found and not self._has_hung else model
        best, long = None, 0
        for number in range(self._effort * (_GUESSES if is_composite else _ROUNDS)):
            try:
                sampler = self.screened(replace(recipe, round=number), random)
            except Invalid as invalid:
                self.reason = str(invalid) or self.reason
                break
            blamed = names
            try:
                sample = self.evaluated(sampler)
            except Invalid as invalid:
                self.reason, blamed = str(invalid), _blamed(sampler, invalid) or names
                long += isinstance(invalid, TooLong)
                self._has_hung |= bool(long)
            else:
                is_wanted = sample.is_finite or model.profile is not Profile.ORDINARY
                if not self._has_flaw(sample):
                    if is_wanted:
                        return self._accepted(sample, sampler)
                    best = sample if sample.is_informative else best
                elif not best and not self._has_found and sample.is_informative:
                    best = sample
            if long >= _LONG_CALLS * self._effort or (
                best and not self.flaw and number > _FUSSY_ROUNDS
            ):
                break
            recipe = self._next(sampler, model, blamed, random, is_fresh=bool(long))
        return best

    @property
    def _effort(self) -> int:
        return 1 if self._has_found else _FIRST_EFFORT

    def _accepted(self, sample: Sample, sampler: Sampler) -> Sample:
        self._has_found = True
        if sample.profile is Profile.ORDINARY:
            self.sizes += [size for size in sampler.sizes if size not in self.sizes]
        return sample

    def _next(
        self,
        sampler: Sampler,
        model: Recipe,
        blamed: list[str],
        random: Random,
        is_fresh: bool,
    ) -> Recipe:
        """Other domains for the blamed tensors, and at times other sizes too."""
        recipe, domain_choices = sampler.recipe, dict(sampler.recipe.domain_choices)
        for name in blamed:
            if self._has_found and recipe.round % 4 < 2:
                domain_choices[name] = model.domain_choices.get(name, 0)
            elif len(blamed) == 1 and not self._has_found:
                domain_choices[name] = domain_choices.get(name, 0) + 1
            elif len(blamed) == 1 or random.random() < 0.6:
                domain_choices[name] = random.randrange(random.choice((3, 60)))
        if not (is_fresh or self.subject.is_composite or recipe.round % 3 == 2):
            return replace(recipe, domain_choices=domain_choices)
        free = {name: 1 for name in sampler.guesses() if random.random() < 0.7}
        seed, retries = f"{model.seed}#{recipe.round}", {**model.retries, **free}
        return replace(
            recipe, seed=seed, retries=retries, domain_choices=domain_choices
        )

    def screened(self, recipe: Recipe, random: Random) -> Sampler:
        """Changes a size or a number at a time, and keeps what gets no less far."""
        best = sampler_for(self.subject, recipe)
        progress, problem = best.screen()
        for _ in range(self._effort * _REDRAWS):
            if not problem or not best.drawn:
                break
            names = random.choices(best.drawn, k=random.choice((1, 1, 2, 3)))
            retries = {name: random.getrandbits(30) for name in names}
            changed = replace(best.recipe, retries={**best.recipe.retries, **retries})
            sampler = sampler_for(self.subject, changed)
            reached, other = sampler.screen()
            if reached >= progress or not other:
                best, progress, problem = sampler, reached, other
        if problem:
            raise problem
        return best

    def evaluated(self, sampler: Sampler) -> Sample:
        subject, recipe, arguments = self.subject, sampler.recipe, sampler.arguments()
        if subject.is_pointwise and len({t.shape for t in leaves(arguments)}) == 1:
            return _repaired(subject, recipe, arguments)
        return evaluated(subject, recipe, arguments)

    def _has_flaw(self, sample: Sample) -> bool:
        """A composite may take more than its formulas were written for."""
        subject = self.subject
        if not subject.is_composite or not subject.has_entry or subject.op.inputs:
            return False
        try:
            recording.run_forward_and_backward(subject, sample.arguments, subject.call)
        except REFUSALS as error:
            self.flaw = str(error).partition("\n")[0]
            return True
        return False


def sampler_for(subject: OpUnderTest, recipe: Recipe) -> Sampler:
    if subject.is_pointwise:
        return PointwiseSampler(subject, recipe)
    return (CompositeSampler if subject.is_composite else KernelSampler)(
        subject, recipe
    )


def evaluated(subject: OpUnderTest, recipe: Recipe, arguments: Arguments) -> Sample:
    """Raises `Invalid` unless the op takes these.

    A composite's own checks say so, and Python or `reference` says what it gives.
    """
    try:
        if subject.is_composite:
            subject.call(arguments)
    except REFUSALS as error:
        raise Invalid(str(error).partition("\n")[0]) from None
    try:
        expected = expectations.expected(subject, recipe.variant, arguments)
    except Invalid:
        if not subject.is_composite or not subject.op.reference:
            raise
        expected = references.expected_from_reference(subject, arguments)
    return Sample(recipe, arguments, expected)


def _blamed(sampler: Sampler, invalid: Invalid) -> list[str]:
    """The tensors that the failed statement depends on."""
    failed = invalid.statement
    values = failed.subscripts if isinstance(failed, ir.Access) else ()
    values = (failed.condition,) if isinstance(failed, ir.Check) else values
    tensors = sampler.subject.op.schema.tensors
    return [t.name for t in tensors if t.name in sampler.inferred.sources(values)]


def _repaired(subject: OpUnderTest, recipe: Recipe, arguments: list[Any]) -> Sample:
    """Replaces the elements that a pointwise body refuses with others that it takes."""
    op, variant = subject.op, recipe.variant
    shape, rows = interpreted.elements(
        op, variant, arguments, Bounded(subject.is_literal)
    )
    valid = {at: row for at, row in enumerate(rows) if not isinstance(row, Invalid)}
    if recipe.profile is Profile.ORDINARY:
        finite = {at: row for at, row in valid.items() if all(map(math.isfinite, row))}
        valid = finite or valid
    is_fussy = recipe.profile is Profile.ORDINARY and recipe.round < _FUSSY_ROUNDS
    if is_fussy and any(isinstance(row, TooLong) for row in rows):
        raise TooLong
    if len(valid) < (len(rows) / 4 if is_fussy else min(len(rows), 1)):
        refusals = (row for row in rows if isinstance(row, Invalid))
        raise next(refusals, Invalid("hardly any result is finite"))
    spares = list(valid)
    picks = [at if at in valid else spares[at % len(spares)] for at in range(len(rows))]
    results = interpreted.gathered(op, variant, shape, [valid[at] for at in picks])
    chosen = torch.tensor(picks, dtype=torch.int64)
    repaired = mapped(lambda tensor: tensor.flatten()[chosen].view(shape), arguments)
    return Sample(recipe, repaired, expectations.from_interpreter(results))
