"""Draws the arguments of a composite op. Without `inputs`, that is guesswork."""

from __future__ import annotations

import ast
from functools import cached_property

from opforge.compiled import CompositeOp
from opforge.spec.dtypes import BY_NAME, DType
from opforge.testing.generate import domains
from opforge.testing.generate.arguments import Profile, Sampler
from opforge.testing.generate.domains import Domain


class CompositeSampler(Sampler):
    @cached_property
    def _declared(self) -> dict[str, bool]:
        """The sizes that `inputs` names, and whether each is a group."""
        return {
            name.id: isinstance(item, ast.Starred)
            for rule in self.recipe.rules.values()
            for item in rule.shape or ()
            for name in ast.walk(item)
            if isinstance(name, ast.Name)
        }

    def guesses(self) -> list[str]:
        has_odd_sizes = self.recipe.round % 4 == 3
        return [n for n in self.drawn if has_odd_sizes or n not in self.sizes]

    def _has(self, name: str) -> bool:
        return super()._has(name) or name in self._declared

    def _is_group(self, name: str) -> bool:
        return self._declared.get(name, False)

    def _dtype(self, name: str) -> DType:
        own, rule = self.recipe.variant.dtype, self.recipe.rules.get(name)
        if rule and rule.dtype:
            return BY_NAME.get(rule.dtype, own)
        checked, op = self.subject.checked, self.subject.op
        assert isinstance(checked, CompositeOp)
        is_index = name in checked.body.uses.indices
        if name == op.schema.tensors[0].name and (op.declares_types or not is_index):
            return own
        others = [DType.i64, DType.bool, DType.i32, DType.f32]
        if is_index:
            return self._pick(f"{name}:dtype", [DType.i64] * 4 + [own, own, *others])
        return self._pick(f"{name}:dtype", [own] * 24 + others)

    def _pick(self, name: str, choices: list[DType]) -> DType:
        """The first, until that has failed."""
        random = self._random(name)
        return random.choice(choices) if name in self.recipe.retries else choices[0]

    def _shape(self, name: str) -> tuple[int, ...]:
        rule = self.recipe.rules.get(name)
        if not rule or rule.shape is None:
            return self._guess(name)
        listed = ast.fix_missing_locations(ast.List([*rule.shape], ast.Load()))
        sizes = self.evaluate(rule, listed)
        if any(type(size) is not int for size in sizes):
            raise self._misfit(name, f"{sizes!r} is no shape")
        return tuple(max(size, 0) for size in sizes)

    def _guess(self, name: str) -> tuple[int, ...]:
        """One shape for all, or parts of it, or ranks of their own over few sizes."""
        style = self._random("<style>").choice(("same", "square", "square", "parts"))
        is_bare = self.recipe.profile is Profile.SCALAR
        rank = self._random("<rank>").choice(
            (0, 0, 1) if is_bare else (1, 2, 2, 2, 3, 4)
        )
        if "<style>" not in self.recipe.retries:
            style = "same"
        shared = [self.value(f"<size {at}>") for at in range(rank)][::-1]
        if style == "same":
            return tuple(shared)
        random = self._random(f"{name}:shape")
        is_first = name == self.subject.op.schema.tensors[0].name
        own = rank if is_first else random.choice((rank, rank, 1, 1, 1, 2, 0))
        if style == "square":
            return (self.value("<size 0>"),) * min(own, 2) + (2,) * max(own - 2, 0)
        return tuple(shared if is_first else random.choices(shared or [1], k=own))

    def _likely(self, name: str, dtype: DType) -> list[Domain]:
        usual, first = super()._likely(name, dtype), self.subject.op.schema.tensors[0]
        if not dtype.is_int or name == first.name:
            return usual
        limit = min(self._shape(first.name), default=1)
        return [domains.below(limit), *domains.offsets(limit), *usual]
