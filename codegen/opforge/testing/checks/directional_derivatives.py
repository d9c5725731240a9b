"""Where derivatives are checked, and what they should be there.

Note [What a derivative is compared with]
Each check draws a direction v for the argument and a seed u for the results, and
compares the one number u.Jv that both modes give with the first of these that exists:
  - autograd of the `reference`, where that is not its own true derivative;
  - for a composite with no entry or with `grad_as`, autograd of its body as Python;
  - finite differences of the body, in which `grad_as` follows its proxy.
A result at a kink proves nothing, and gets no seed. One that is smooth at a tie counts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opforge.spec.dtypes import DType
from opforge.testing.generate import input_inference, samples
from opforge.testing.generate.arguments import Profile
from opforge.testing.generate.domains import Between
from opforge.testing.generate.search import Sample
from opforge.testing.op_under_test import (
    REFUSALS,
    Arguments,
    Invalid,
    OpUnderTest,
    Typing,
)
from opforge.testing.oracle import composites, references
from opforge.testing.oracle.differences import Differences, dot, of_body
from opforge.testing.tensors import leaves, mapped, moved, on_host, widened

_CLOSENESS = {
    torch.float64: 2e-5,
    torch.float32: 2e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}
# The share of a derivative's size that may be in doubt, for a sample to count.
_CLEAR = 0.03
# A hidden kink escapes about one pair of directions in five.
_KINK_DIRECTIONS = 8


@dataclass(frozen=True)
class ExpectedDerivative:
    value: float
    allowance: float
    source: str
    is_true: bool = True
    """Whether finite differences of the op itself should find it too."""

    def admits(self, value: float) -> bool:
        return abs(value - self.value) <= self.allowance


@dataclass(frozen=True)
class DirectionalDerivative:
    """u.Jv for one argument at one sample. `direction` is v, and `seeds` are u."""

    subject: OpUnderTest
    sample: Sample
    position: int
    direction: list[Tensor]
    seeds: list[Tensor]
    differences: Differences | None
    is_at_tie: bool = False
    """Then only finite differences count, since torch's own slopes may be wrong too."""
    may_be_nan: bool = False
    """Whether that is no fault, as elements with no seed may cause it."""

    def within(self, masks: list[Tensor]) -> DirectionalDerivative:
        """With seeds for only some of the results' elements."""
        return replace(self, seeds=list(map(torch.mul, self.seeds, masks)))

    def without_kinks(self) -> DirectionalDerivative:
        """With seeds only where the results are differentiable by every argument."""
        if not self.differences:
            return self
        random, arguments = Random(self.sample.recipe.seed), self.sample.arguments
        floats = _floats(self.subject, self.sample)
        for positions in (floats, [self.position]):
            directions = [
                {
                    at: [_vector(x, random) for x in leaves(arguments[at])]
                    for at in positions
                }
                for _ in range(_KINK_DIRECTIONS)
            ]
            with suppress(Invalid):
                return self.within(self.differences.differentiable(directions))
        return self

    @property
    def name(self) -> str:
        return self.subject.op.schema.arguments[self.position].name

    @cached_property
    def closeness(self) -> float:
        every = leaves([self.sample.arguments, self.sample.expected.values])
        return max(_CLOSENESS.get(tensor.dtype, 0) for tensor in every)

    def gradient(
        self,
        function: Callable[[Arguments], Any],
        arguments: Arguments,
        others: Sequence[int] = (),
        create_graph: bool = False,
    ) -> list[Tensor] | None:
        """None if autograd finds no path. `others` get gradients in the same pass."""
        own = leaves(arguments[self.position])
        inputs = own + leaves([arguments[position] for position in others])
        for tensor in inputs:
            tensor.requires_grad_()
        seeded = zip(leaves(function(arguments)), self.seeds, strict=True)
        live = [(y, seed.to(y)) for y, seed in seeded if y.requires_grad and seed.any()]
        if not live or not own:
            return None
        outputs, seeds = zip(*live, strict=True)
        found = torch.autograd.grad(
            outputs, inputs, seeds, allow_unused=True, create_graph=create_graph
        )[: len(own)]
        if all(each is None for each in found):
            return None
        pairs = zip(own, found, strict=True)
        return [(torch.zeros_like(x) if g is None else g).detach() for x, g in pairs]

    @cached_property
    def is_dense(self) -> bool | None:
        """Of the op's own gradient. None if the backward raises."""
        try:
            found = self.gradient(
                self.subject.call, moved(self.sample.arguments, "cpu")
            )
        except REFUSALS:
            return None
        return not any(each.is_sparse for each in found or ())

    def tangents(
        self, function: Callable[[Arguments], Any], arguments: Arguments
    ) -> list[Tensor]:
        given, moves = list(arguments), iter(self.direction)
        dual: Any = forward_ad.make_dual
        with forward_ad.dual_level():
            given[self.position] = mapped(
                lambda x: dual(x, next(moves).to(x)), given[self.position]
            )
            results = map(forward_ad.unpack_dual, leaves(function(given)))
            return [
                on_host(torch.zeros_like(y) if t is None else t) for y, t in results
            ]

    @property
    def _follows_calls(self) -> bool:
        subject = self.subject
        has_proxy = input_inference.of(subject, self.sample.variant).has_proxy
        follows = subject.is_composite and (has_proxy or not subject.has_entry)
        return follows and not self.is_at_tie

    @cached_property
    def forward_truth(self) -> ExpectedDerivative | None:
        """As in torch, a tangent may be the true one where the gradient is not."""
        if not self._follows_calls or not self.of_body:
            return self.of_body
        body = partial(composites.run, self.subject)
        try:
            found = self.tangents(body, moved(self.sample.arguments, "cpu"))
        except Invalid:
            return None
        allowance = self.closeness * (dot(self.seeds, found, True) + self._floor)
        return replace(self.of_body, value=dot(self.seeds, found), allowance=allowance)

    @cached_property
    def of_body(self) -> ExpectedDerivative | None:
        if not self._follows_calls:
            return self.of_differences
        body = partial(composites.run, self.subject)
        return self._by_autograd(body, self.sample.arguments, "its body as Python", 0.0)

    @cached_property
    def of_differences(self) -> ExpectedDerivative | None:
        has_proxy = input_inference.of(self.subject, self.sample.variant).has_proxy
        if not self.differences:
            return None
        try:
            found = self.differences.along({self.position: self.direction})
        except Invalid:
            return None
        size = dot(self.seeds, found.values, True) + self._floor
        doubt = dot(self.seeds, found.doubts, True)
        if not doubt <= _CLEAR * size:
            return None
        source = "the interpreter" if has_proxy else "finite differences"
        allowance = self.closeness * size + 2 * doubt
        return ExpectedDerivative(
            dot(self.seeds, found.values), allowance, source, not has_proxy
        )

    @cached_property
    def of_reference(self) -> ExpectedDerivative | None:
        """Of the first reading of the reference that autograd can follow."""
        reference, own = partial(references.evaluate, self.subject), self.of_body
        if not self.subject.op.reference or self.is_at_tie or not (own and own.is_true):
            return None
        for given in (mapped(widened, self.sample.arguments), self.sample.arguments):
            if found := self._by_autograd(reference, given, "its reference", None):
                is_true = own.admits(found.value)
                return replace(
                    found,
                    is_true=is_true or self._agrees_with_differences(given, found),
                )
        return None

    @property
    def truth(self) -> ExpectedDerivative | None:
        stated = self.of_reference
        return stated if stated and not stated.is_true else self.of_body

    def _agrees_with_differences(
        self, arguments: Arguments, stated: ExpectedDerivative
    ) -> bool:
        """Whether the reference's own finite differences agree with its autograd."""
        reference = partial(references.evaluate, self.subject)
        try:
            found = Differences(reference, arguments).along(
                {self.position: self.direction}
            )
        except Invalid:
            return False
        size = dot(self.seeds, found.values, True) + self._floor
        doubt = dot(self.seeds, found.doubts, True)
        gap = abs(dot(self.seeds, found.values) - stated.value)
        return not gap > _CLOSENESS[torch.float64] * size + 4 * doubt

    @property
    def _floor(self) -> float:
        """A formula's terms may cancel, so even a zero is not held to be exact."""
        sizes = [value.double().abs() + 0.01 for value in self.sample.expected.values]
        return 0.1 * dot(self.seeds, sizes, True)

    def _by_autograd(
        self,
        function: Callable[[Arguments], Any],
        arguments: Arguments,
        source: str,
        absent: float | None,
    ) -> ExpectedDerivative | None:
        try:
            found = self.gradient(function, moved(arguments, "cpu"))
        except (Invalid, *REFUSALS):
            return None
        if found is None:
            return (
                None
                if absent is None
                else ExpectedDerivative(absent, 0.0, source, False)
            )
        size = dot(self.direction, found, True) + self._floor
        value = dot(self.direction, found)
        truth = ExpectedDerivative(
            value, self.closeness * size, f"autograd of {source}", False
        )
        return None if math.isnan(value) else truth


@lru_cache(maxsize=128)
def derivatives_to_check(
    subject: OpUnderTest, typing: Typing
) -> dict[int, list[DirectionalDerivative]]:
    """By the position of each argument that has a gradient at these dtypes."""
    found = samples.of(subject, typing)
    chosen = found.typical
    if not found.of(Profile.CALLED):
        others = (
            found.of(Profile.BROADCAST, Profile.SCALAR) + found.of(Profile.TAIL)[:2]
        )
        chosen += [sample for sample in others if sample.is_finite]
    by_position: dict[int, list[DirectionalDerivative]] = {}
    for probe in (
        probe for sample in chosen for probe in derivatives_at(subject, sample)
    ):
        by_position.setdefault(probe.position, []).append(probe)
    return {position: _checkable(each) for position, each in by_position.items()}


def derivatives_at(
    subject: OpUnderTest, sample: Sample
) -> Iterator[DirectionalDerivative]:
    """One for each argument that has a gradient."""
    random, seeds = Random(sample.recipe.seed), _seeds(subject, sample)
    if not any(seed.any() for seed in seeds):
        return
    differences = None
    with suppress(Invalid):
        differences = of_body(subject, sample)
    for position in _floats(subject, sample):
        direction = [_vector(x, random) for x in leaves(sample.arguments[position])]
        probe = DirectionalDerivative(
            subject, sample, position, direction, seeds, differences
        )
        yield replace(probe, may_be_nan=not sample.is_finite)


def _floats(subject: OpUnderTest, sample: Sample) -> list[int]:
    given = {at: leaves(sample.arguments[at]) for at in subject.differentiable}
    return [at for at, x in given.items() if x and all(map(torch.is_floating_point, x))]


def _checkable(each: list[DirectionalDerivative]) -> list[DirectionalDerivative]:
    """Once the reference has shown an untrue gradient, nothing else can judge one."""
    stated = [probe for probe in each if probe.of_reference]
    is_untrue = any(probe.truth is probe.of_reference for probe in stated)
    return stated if is_untrue else each


def _vector(like: Tensor, random: Random) -> Tensor:
    """Of numbers that every float dtype holds exactly, and none near zero."""
    sizes = Between(32, 96).draw(like.shape, DType.i64, random).double() / 64
    return sizes * (2 * Between(0, 1).draw(like.shape, DType.i64, random) - 1)


def _seeds(subject: OpUnderTest, sample: Sample) -> list[Tensor]:
    """They are zero where a result has no derivative."""
    random = Random(f"{sample.recipe.seed}/seeds")
    constant = subject.library.entry(subject.op).constant_results
    names = [result.name for result in subject.op.schema.results]
    if any(result.is_list for result in subject.op.schema.results):
        parts = zip(names, subject.call(sample.arguments), strict=True)
        names = [name for name, part in parts for _ in leaves(part)]
    return [
        _vector(value, random)
        * value.isfinite()
        * (value.is_floating_point() and name not in constant)
        for name, value in zip(names, sample.expected.values, strict=True)
    ]
