"""Draws the arguments of a timed call, as `opforge test` does, at the stated sizes."""

from __future__ import annotations

import ast
import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from opforge.explain.variants import static_sizes
from opforge.frontend.inputs import SHAPE, Rules, stated_dtypes
from opforge.ir.programs import Choice, Presence, Program
from opforge.spec.dtypes import DType
from opforge.spec.schema import Kind, Parameter
from opforge.testing.generate.arguments import Profile, Recipe, Sampler
from opforge.testing.generate.composite import CompositeSampler
from opforge.testing.generate.domains import Domain, Spread
from opforge.testing.generate.kernel import KernelSampler
from opforge.testing.generate.search import Search
from opforge.testing.op_under_test import OpUnderTest, Variant
from opforge.testing.outcomes import Invalid
from opforge.testing.tensors import Arguments
from opforge.testing.widening import widening


def draw(subject: OpUnderTest, stated: Rules) -> tuple[Variant, Arguments]:
    """What is stated goes before the op's first block of `inputs`."""
    variant = _variant(subject, stated)
    with widening(next(each for each in subject.typings if variant in each.variants)):
        drawn = _arguments(variant, stated)
    return variant, {
        each.name: drawn[each.name] for each in subject.op.public.schema.arguments
    }


def _arguments(variant: Variant, stated: Rules) -> Arguments:
    subject, usual = variant.subject, variant.subject.rules[0]
    # A small call that the body takes shows which values each tensor may hold.
    small = Search().find(Recipe(variant, usual))
    found = small.recipe if small else Recipe(variant, usual)
    dtypes = {name: seed for name, seed in found.retries.items() if ":dtype" in name}
    rules = {**usual, **stated}
    recipe = Recipe(variant, rules, Profile.LARGE, retries=dtypes, picks=found.picks)
    kind = _Kernel if isinstance(variant.code, Program) else _Composite
    sampler: _Stated = (_Pointwise if subject.is_pointwise else kind)(recipe)
    try:
        arguments = sampler.arguments()
    except Invalid:
        if not sampler.sizes:
            raise
    if missing := dict.fromkeys(name.partition("[")[0] for name in sampler.sizes):
        words = " ".join(f"{name}=..." for name in missing)
        raise Invalid(
            f"it needs a value for {', '.join(missing)}; give the op a key 'bench', "
            f"or add {words} to the command"
        )
    return arguments


def _variant(subject: OpUnderTest, stated: Rules) -> Variant:
    """One that takes what is stated, and then float32 and the schema's defaults."""
    dtypes = stated_dtypes(subject.op, stated)
    names = [variable.name for variable in subject.op.types]

    def choices(variant: Variant) -> dict[str, Choice]:
        code = variant.code
        sizes = static_sizes(code) if isinstance(code, Program) else {}
        return {**variant.choices, **sizes}

    def serves(variant: Variant) -> bool:
        typed = zip(names, variant.types, strict=False)
        return all(dtypes.get(name, dtype) is dtype for name, dtype in typed) and all(
            _agrees(choice, _literal(value))
            for name, choice in choices(variant).items()
            if name in stated and (value := stated[name].value)
        )

    def strangeness(variant: Variant) -> tuple[int, ...]:
        given = ((subject.parameters.get(n), c) for n, c in variant.choices.items())
        first = variant.types[0]
        return (
            first is not DType.f32,
            sum(dtype is not first for dtype in variant.types),
            sum(p.has_default and not _agrees(c, p.default) for p, c in given if p),
            len(choices(variant).keys() - stated.keys()),
        )

    variants = (v for typing in subject.typings for v in typing.variants if serves(v))
    if not (found := min(variants, key=strangeness, default=None)):
        raise Invalid("no kernel is compiled for these dtypes and static values")
    return found


def _literal(value: ast.expr) -> object:
    """Or else its text, as a static dtype is known by."""
    try:
        return ast.literal_eval(value)
    except ValueError:
        return ast.unparse(value).removeprefix("torch.")


def _agrees(choice: Choice, value: object) -> bool:
    if isinstance(choice, Presence):
        return (value is None) == (choice is Presence.ABSENT)
    return choice == (tuple(value) if isinstance(value, list) else value)


class _Stated(Sampler):
    """Lists in `sizes` those that it had to make up."""

    def _laid_out(self, tensor: Tensor) -> Tensor:
        return tensor

    def _default(self, name: str) -> Any:
        parameter = self.subject.parameters.get(name)
        if not (parameter and parameter.has_default) or parameter.is_tensor:
            if parameter and parameter.kind is Kind.INT:
                self.sizes.append(name)
            return super()._default(name)
        default = parameter.default
        return list(default) if isinstance(default, tuple) else default

    def _stated_number(self, name: str, parameter: Parameter | None) -> Any:
        value = super()._stated_number(name, parameter)
        is_shape = name == SHAPE and not parameter and name not in self._declared
        return (
            [value]
            if isinstance(value, int) and (is_shape or self._declared.get(name))
            else value
        )

    def _likely(self, name: str, dtype: DType) -> list[Domain]:
        """Without the values near a body's constants, which only a test wants."""
        likely = super()._likely(name, dtype)
        return [Spread(1) if isinstance(each, Spread) else each for each in likely]

    def _common_shape(self) -> tuple[int, ...]:
        shape = self.value(SHAPE) if SHAPE in self._stated else [self._size(SHAPE)]
        if not isinstance(shape, list) or any(
            type(n) is not int or n < 0 for n in shape
        ):
            raise self._misfit(SHAPE, f"{shape!r} is no shape")
        return tuple(shape)


class _Kernel(_Stated, KernelSampler):
    most_elements = math.inf


class _Pointwise(_Stated):
    def _shape(self, name: str) -> tuple[int, ...]:
        return self._common_shape()


class _Composite(_Stated, CompositeSampler):
    def _guess(self, name: str) -> tuple[int, ...]:
        return self._common_shape()

    def _tensors(self, parameter: Parameter) -> Any:
        """An optional one is given just if it has a line."""
        if parameter.optional and parameter.name not in self.recipe.rules:
            return None
        return super()._tensors(replace(parameter, optional=False))
