"""Looks for one valid call, by drawing again whatever the body refuses."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from random import Random

import torch
from torch import Tensor

from opforge import ir
from opforge.testing import autograd
from opforge.testing.generate import input_inference
from opforge.testing.generate.arguments import Profile, Recipe, Sampler
from opforge.testing.generate.composite import CompositeSampler
from opforge.testing.generate.kernel import KernelSampler
from opforge.testing.generate.pointwise import PointwiseSampler
from opforge.testing.oracle import composites, references
from opforge.testing.oracle.expectations import Expected
from opforge.testing.oracle.interpreted import TooLong
from opforge.testing.oracle.rounding import Bounded
from opforge.testing.outcomes import REFUSALS, Invalid
from opforge.testing.tensors import Arguments, copied, leaves, mapped

# These are for a search that starts from a call which has worked.
_ROUNDS = 20
_GUESSES = 60
_REDRAWS = 120
_FIRST_EFFORT = 6
# After this many rounds, a call that is valid will do.
_FUSSY_ROUNDS = 8
_LONG_CALLS = 3


class Sample:
    """A valid call, with contiguous tensors on the CPU, and what it should give."""

    def __init__(
        self, recipe: Recipe, arguments: Arguments, expected: Expected
    ) -> None:
        self.recipe = recipe
        self.arguments = arguments
        self.expected = expected
        self.profile = recipe.profile
        self.subject = recipe.variant.subject
        self.has_proxy = input_inference.of(recipe.variant).has_proxy
        finite = [value.isfinite() for value in expected.values]
        pairs = zip(finite, expected.errors, strict=True)
        self.is_informative = any((f & error.isfinite()).any() for f, error in pairs)
        """Whether some number in the results could be wrong."""
        self.is_finite = self.is_informative and all(f.all() for f in finite)

    def taken(self, picks: Tensor) -> Sample:
        """Of a pointwise op, the call with the elements at some flat positions."""
        values, errors = self.expected.values, self.expected.errors
        take = partial(mapped, lambda x: x.expand(values[0].shape).take(picks))
        expected = Expected(take(values), take(errors))
        return Sample(self.recipe, take(self.arguments), expected)


@dataclass
class Search:
    """Finds calls of one op, and tries hardest for the first."""

    reason: str = "every result is empty or not finite"
    """Why the latest call was refused."""
    sizes: dict[str, None] = field(default_factory=dict)
    """The names of those that ordinary calls have had."""
    flaw: str = ""
    """An error of the backward, on guessed arguments that the forward took."""
    _has_found: bool = False
    _has_hung: bool = False

    def find(self, model: Recipe) -> Sample | None:
        """It starts from the model's domains, but now and then tries others first."""
        recipe, random, subject = model, Random(model.seed), model.variant.subject
        names, is_ordinary = subject.tensors, model.profile is Profile.ORDINARY
        tried = {name: random.randrange(3) for name in names if random.random() < 0.4}
        if self._has_found and not self._has_hung:
            recipe = replace(model, picks=model.picks | tried)
        best, long, effort = None, 0, 1 if self._has_found else _FIRST_EFFORT
        for number in range(effort * (_GUESSES if subject.is_composite else _ROUNDS)):
            try:
                sampler = screened(replace(recipe, round=number), random, effort)
            except Invalid as invalid:
                self.reason = str(invalid) or self.reason
                break
            try:
                sample, blamed = drawn(sampler), names
            except Invalid as invalid:
                self.reason, blamed = str(invalid), _blamed(sampler, invalid) or names
                long += isinstance(invalid, TooLong)
                self._has_hung |= bool(long)
            else:
                is_sound = self._is_sound(sample)
                if is_sound and (sample.is_finite or not is_ordinary):
                    self._has_found = True
                    self.sizes |= dict.fromkeys(sampler.sizes if is_ordinary else ())
                    return sample
                is_only = not best and not self._has_found
                if sample.is_informative and (is_sound or is_only):
                    best = sample
            will_do = best and not self.flaw and number > _FUSSY_ROUNDS
            if will_do or long >= _LONG_CALLS * effort:
                break
            recipe = self._repicked(sampler.recipe, model, blamed, random)
            if long or subject.is_composite or number % 3 == 2:
                guesses = {n: 1 for n in _guesses(sampler) if random.random() < 0.7}
                retries = model.retries | guesses
                recipe = replace(recipe, seed=f"{model.seed}#{number}", retries=retries)
        return best

    def _repicked(
        self, recipe: Recipe, model: Recipe, blamed: list[str], random: Random
    ) -> Recipe:
        """With other domains for the blamed tensors."""
        picks = dict(recipe.picks)
        for name in blamed:
            if self._has_found and recipe.round % 4 < 2:
                picks[name] = model.picks.get(name, 0)
            elif len(blamed) == 1 and not self._has_found:
                picks[name] = picks.get(name, 0) + 1
            elif len(blamed) == 1 or random.random() < 0.6:
                picks[name] = random.randrange(random.choice((3, 60)))
        return replace(recipe, picks=picks)

    def _is_sound(self, sample: Sample) -> bool:
        """A composite may take more than its formulas were written for."""
        subject, given = sample.subject, sample.arguments
        if subject.is_composite and subject.has_entry and not subject.op.inputs:
            try:
                autograd.vjp(subject.call, copied(given), subject.with_gradients(given))
            except REFUSALS as error:
                self.flaw = str(error).partition("\n")[0]
                return False
        return True


def _blamed(sampler: Sampler, invalid: Invalid) -> list[str]:
    """The tensors that the failed statement depends on."""
    failed = invalid.statement
    values = failed.subscripts if isinstance(failed, ir.Access) else ()
    values = (failed.condition,) if isinstance(failed, ir.Check) else values
    sources = sampler.inferred.sources(*values)
    return [name for name in sampler.subject.tensors if name in sources]


def _guesses(sampler: Sampler) -> list[str]:
    """The names whose first choice may be the wrong one. A kernel's are screened."""
    has_odd_sizes = sampler.recipe.round % 4 == 3
    names = sampler.drawn if sampler.subject.is_composite else []
    return [name for name in names if has_odd_sizes or name not in sampler.sizes]


def sampler_for(recipe: Recipe) -> Sampler:
    if recipe.variant.subject.is_pointwise:
        return PointwiseSampler(recipe)
    return KernelSampler(recipe) if recipe.variant.code else CompositeSampler(recipe)


def screened(recipe: Recipe, random: Random, effort: int = _FIRST_EFFORT) -> Sampler:
    """Changes a size or a number at a time, and keeps what gets no less far."""
    best = sampler_for(recipe)
    progress, problem = best.screen()
    for _ in range(effort * _REDRAWS):
        if not problem or not best.drawn:
            break
        names = random.choices(best.drawn, k=random.choice((1, 1, 2, 3)))
        retries = best.recipe.retries | {name: random.getrandbits(30) for name in names}
        sampler = sampler_for(replace(recipe, retries=retries))
        reached, other = sampler.screen()
        if reached >= progress or not other:
            best, progress, problem = sampler, reached, other
    if problem:
        raise problem
    return best


def drawn(sampler: Sampler) -> Sample:
    arguments = sampler.arguments()
    if sampler.subject.is_pointwise and len({t.shape for t in leaves(arguments)}) == 1:
        return _repaired(sampler.recipe, arguments)
    return evaluated(sampler.recipe, arguments)


def evaluated(recipe: Recipe, arguments: Arguments) -> Sample:
    """Raises `Invalid` unless the op takes these.

    A composite's own checks say so, and Python or `reference` says what it gives.
    """
    subject = recipe.variant.subject
    if not subject.is_composite:
        return Sample(recipe, arguments, Bounded(recipe.variant, arguments).run())
    try:
        subject.call(arguments)
    except REFUSALS as error:
        raise Invalid(str(error).partition("\n")[0]) from None
    try:
        return Sample(recipe, arguments, composites.expected(subject, arguments))
    except Invalid:
        if not subject.op.reference:
            raise
    values = references.run(subject, arguments)
    return Sample(recipe, arguments, Expected(values, mapped(references.slack, values)))


def _repaired(recipe: Recipe, arguments: Arguments) -> Sample:
    """Replaces the elements that a pointwise body refuses with others that it takes."""
    expected, refusals = Bounded(recipe.variant, arguments).elementwise()
    is_finite = torch.stack(expected.values).isfinite().all(0)
    count, is_ordinary = is_finite.numel(), recipe.profile is Profile.ORDINARY
    valid = [at for at in range(count) if at not in refusals]
    valid = [at for at in valid if not is_ordinary or is_finite.view(-1)[at]] or valid
    is_fussy = is_ordinary and recipe.round < _FUSSY_ROUNDS
    if is_fussy and (long := [e for e in refusals.values() if isinstance(e, TooLong)]):
        raise long[0]
    if len(valid) < (count / 4 if is_fussy else min(count, 1)):
        raise next(iter(refusals.values()), Invalid("hardly any result is finite"))
    picks = [at if at in valid else valid[at % len(valid)] for at in range(count)]
    chosen = torch.tensor(picks, dtype=torch.int64).view(is_finite.shape)
    return Sample(recipe, arguments, expected).taken(chosen)
