"""What a derivative should be.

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
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from opforge.testing import autograd
from opforge.testing.generate.search import Sample
from opforge.testing.oracle import composites, references
from opforge.testing.oracle.differences import Differences, flattened
from opforge.testing.outcomes import REFUSALS, Invalid
from opforge.testing.tensors import Arguments, Function, copied, leaves, widened

_CLOSENESS = {
    torch.float64: 2e-5,
    torch.float32: 2e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.float8_e4m3fn: 0.2,
    torch.float8_e5m2: 0.4,
}
# The share of a derivative's size that may be in doubt, for a sample to count.
_CLEAR = 0.03


@dataclass(frozen=True)
class Estimate:
    """Of u.Jv, which is NaN if it is not finite."""

    value: float
    size: float
    """What its errors scale with: the magnitudes of its terms, and of the results."""
    closeness: float
    doubt: float = 0
    """How far the two sides of a finite difference disagree."""
    source: str = ""
    is_true: bool = True
    """False for a reference's gradient that is not the derivative of its values."""

    def admits(self, value: float) -> bool:
        return abs(value - self.value) <= self.closeness * self.size + 2 * self.doubt


@dataclass(frozen=True)
class DirectionalDerivative:
    """u.Jv for one argument at one sample. `direction` is v, and `seeds` are u."""

    sample: Sample
    name: str
    direction: Any
    """A tensor or a list of them, as the argument is."""
    seeds: list[Tensor]
    differences: Differences
    may_be_nan: bool
    """Whether that is no fault, as elements with no seed may cause it."""
    is_at_tie: bool = False
    """Then only finite differences count, since torch's own slopes may be wrong too."""

    def within(self, mask: Tensor) -> DirectionalDerivative:
        """With seeds for only some of the results' elements, given as one vector."""
        parts = torch.split(mask, [seed.numel() for seed in self.seeds])
        pairs = zip(self.seeds, parts, strict=True)
        return replace(self, seeds=[u * part.view(u.shape) for u, part in pairs])

    def reverse(
        self, function: Function, given: Arguments, *others: str, **options: bool
    ) -> Estimate | None:
        """None if autograd finds no path. `others` get gradients in the same pass."""
        names = [self.name, *others]
        if found := autograd.vjp(function, given, names, self.seeds, **options)[1]:
            return self._sum(_terms(self.direction, found[self.name]))
        return None

    def forward(self, function: Function, given: Arguments) -> Estimate:
        tangents = autograd.jvp(function, given, {self.name: self.direction})
        return self._sum(_terms(self.seeds, tangents))

    def differenced(self, differences: Differences) -> Estimate:
        slopes, doubts = differences.along({self.name: self.direction})
        doubt = _terms(self.seeds, doubts).abs().sum().item()
        return replace(self._sum(_terms(self.seeds, slopes)), doubt=doubt)

    @cached_property
    def expected(self) -> Estimate | None:
        if not self._follows_calls:
            stated = self.by_reference
            return stated if stated and not stated.is_true else self.by_differences
        found = self._by_body(self.reverse)
        return None if not found or math.isnan(found.value) else found

    @cached_property
    def expected_tangent(self) -> Estimate | None:
        """As in torch, a tangent may be the true one where the gradient is not."""
        return (
            self._by_body(self.forward) if self._follows_calls else self.by_differences
        )

    def _by_body(self, mode: Callable[..., Estimate | None]) -> Estimate | None:
        """None if torch has no such derivative for something that the body calls."""
        body = partial(composites.run, self.sample.subject)
        try:
            found = mode(body, copied(self.sample.arguments)) or Estimate(0, 0, 0)
        except REFUSALS:
            return None
        source = "autograd of its body as Python"
        return self.by_differences if self.is_at_tie else replace(found, source=source)

    @cached_property
    def by_differences(self) -> Estimate | None:
        source = "the interpreter" if self.sample.has_proxy else "finite differences"
        with suppress(Invalid):
            found = self.differenced(self.differences)
            if found.doubt <= _CLEAR * found.size:
                return replace(found, source=source)
        return None

    @cached_property
    def by_reference(self) -> Estimate | None:
        """Of the first reading of the reference that autograd can follow."""
        if self.is_at_tie or self._follows_calls or self.sample.has_proxy:
            return None
        if not self.sample.subject.op.reference or not (own := self.by_differences):
            return None
        reference = partial(references.run, self.sample.subject)
        for given in (widened(self.sample.arguments), self.sample.arguments):
            with suppress(*REFUSALS):
                found = self.reverse(reference, given)
                if found and not math.isnan(found.value):
                    its_own = Differences(reference, given)
                    is_true = own.admits(found.value) or self._agrees(its_own, found)
                    source = "autograd of its reference"
                    return replace(found, source=source, is_true=is_true)
        return None

    def _agrees(self, differences: Differences, stated: Estimate) -> bool:
        """Whether a function's own finite differences agree with its autograd."""
        try:
            found = self.differenced(differences)
        except Invalid:
            return False
        allowance = _CLOSENESS[torch.float64] * found.size + 4 * found.doubt
        return not abs(found.value - stated.value) > allowance

    @property
    def _follows_calls(self) -> bool:
        follows = self.sample.has_proxy or not self.sample.subject.has_entry
        return self.sample.subject.is_composite and follows

    def _sum(self, terms: Tensor) -> Estimate:
        results = self.sample.expected.values
        every = leaves([self.sample.arguments, results])
        closeness = max(_CLOSENESS.get(tensor.dtype, 0) for tensor in every)
        # A formula's terms may cancel, so even a zero is not held to be exact.
        floor = 0.1 * _terms(self.seeds, flattened(results).abs() + 0.01).abs().sum()
        size = floor + terms.abs().sum()
        return Estimate(terms.sum().item(), size.item(), closeness)


def _terms(weights: Any, tensors: Any) -> Tensor:
    """Of a dot product. An element with no weight adds nothing, whatever it holds."""
    flat = flattened(weights)
    terms = (flat * flattened(tensors)).where(flat != 0, 0)
    return terms.where(terms.isfinite(), math.nan)
