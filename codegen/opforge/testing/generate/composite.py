"""Draws the arguments of a composite op. Without `inputs`, that is guesswork."""

from __future__ import annotations

import ast
from itertools import chain

from opforge.compiled import CompositeOp
from opforge.spec.dtypes import BY_NAME, DType
from opforge.testing.generate import domains
from opforge.testing.generate.arguments import Profile, Recipe, Sampler


class CompositeSampler(Sampler):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._first = next(iter(self.subject.tensors), "")
        for item in chain(*(rule.shape or () for rule in recipe.rules.values())):
            names = (node.id for node in ast.walk(item) if isinstance(node, ast.Name))
            self._declared |= dict.fromkeys(names, isinstance(item, ast.Starred))

    def _dtype(self, name: str) -> DType:
        """The likeliest, until that has failed."""
        own, rule = super()._dtype(name), self.recipe.rules.get(name)
        if rule and rule.dtype:
            return BY_NAME.get(rule.dtype, own)
        assert isinstance(self.subject.checked, CompositeOp)
        is_index = name in self.subject.checked.body.uses.indices
        is_index |= self.subject.parameters[name].has_gaps
        if name == self._first and (self.subject.op.declares_types or not is_index):
            return own
        likely = [DType.i64] * 4 + [own] * 2 if is_index else [own] * 24
        others = [DType.i64, DType.bool, DType.i32, DType.f32]
        retried = self._random(f"{name}:dtype").choice(likely + others)
        return retried if f"{name}:dtype" in self.recipe.retries else likely[0]

    def _shape(self, name: str) -> tuple[int, ...]:
        rule = self.recipe.rules.get(name)
        if not rule or rule.shape is None:
            return self._guess(name)
        listed = ast.fix_missing_locations(ast.List([*rule.shape], ast.Load()))
        sizes = self._evaluate(name, listed)
        if any(type(size) is not int for size in sizes):
            raise self._misfit(name, f"{sizes!r} is no shape")
        return tuple(max(size, 0) for size in sizes)

    def _guess(self, name: str) -> tuple[int, ...]:
        """One shape for all, or parts of it, or ranks of their own over few sizes."""
        style = self._random("<style>").choice(("same", "square", "square", "parts"))
        is_bare, is_first = self.recipe.profile is Profile.SCALAR, name == self._first
        ranks = (0, 0, 1) if is_bare else (1, 2, 2, 2, 3, 4)
        rank = self._random("<rank>").choice(ranks)
        shared = [self.value(f"<size {at}>") for at in range(rank)][::-1]
        if style == "same" or "<style>" not in self.recipe.retries:
            return tuple(shared)
        random = self._random(f"{name}:shape")
        own = rank if is_first else random.choice((rank, rank, 1, 1, 1, 2, 0))
        if style == "square":
            return (self.value("<size 0>"),) * min(own, 2) + (2,) * max(own - 2, 0)
        return tuple(shared if is_first else random.choices(shared or [1], k=own))

    def _likely(self, name: str, dtype: DType) -> list[domains.Domain]:
        usual = super()._likely(name, dtype)
        if not dtype.is_int or name == self._first:
            return usual
        limit = min(self._shape(self._first), default=1)
        return [domains.below(limit), *domains.offsets(limit), *usual]
