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
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.testing import autograd
from opforge.testing.generate.search import Sample
from opforge.testing.oracle import composites, references
from opforge.testing.oracle.differences import Differences, flattened
from opforge.testing.outcomes import REFUSALS, Invalid
from opforge.testing.tensors import Arguments, Function, leaves, mapped, moved, widened

_CLOSENESS = {
    torch.float64: 2e-5,
    torch.float32: 2e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}
# The share of a derivative's size that may be in doubt, for a sample to count.
_CLEAR = 0.03


class Dot(NamedTuple):
    """A dot product, or NaN if it is not finite."""

    value: float
    size: float
    """The sum of its terms' magnitudes."""


def _dot(weights: Sequence[Tensor], vector: Tensor) -> Dot:
    """Elements with no weight do not count, whatever they hold."""
    flat = flattened(weights)
    terms = (flat * vector).where(flat != 0, 0)
    size = terms.abs().sum().item()
    return Dot(terms.sum().item(), size) if size < math.inf else Dot(math.nan, math.nan)


@dataclass(frozen=True)
class Estimate:
    value: float
    allowance: float
    source: str

    def admits(self, value: float) -> bool:
        return abs(value - self.value) <= self.allowance


@dataclass(frozen=True)
class DirectionalDerivative:
    """u.Jv for one argument at one sample. `direction` is v, and `seeds` are u."""

    sample: Sample
    name: str
    direction: Any
    """A tensor or a list of them, as the argument is."""
    seeds: list[Tensor]
    differences: Differences | None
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
        self,
        function: Function,
        arguments: Arguments,
        others: Sequence[str] = (),
        create_graph: bool = False,
    ) -> Dot | None:
        """None if autograd finds no path. `others` get gradients in the same pass."""
        names = [self.name, *others]
        _, found = autograd.vjp(function, arguments, names, self.seeds, create_graph)
        if not found:
            return None
        return _dot(leaves(self.direction), flattened(leaves(found[self.name])))

    def forward(self, function: Function, arguments: Arguments) -> Dot:
        tangents = autograd.jvp(function, arguments, {self.name: self.direction})
        return _dot(self.seeds, flattened(tangents))

    def differenced(self, differences: Differences) -> tuple[Dot, float]:
        """By finite differences, with how far the two sides disagree."""
        slopes = differences.along({self.name: self.direction})
        return _dot(self.seeds, slopes.values), _dot(self.seeds, slopes.doubts).size

    @property
    def expected(self) -> Estimate | None:
        if self._follows_calls:
            return self._by_python
        if self.by_reference and self.by_reference[1]:
            return self.by_reference[0]
        return self.by_differences

    @cached_property
    def expected_tangent(self) -> Estimate | None:
        """As in torch, a tangent may be the true one where the gradient is not."""
        if not self._follows_calls:
            return self.by_differences
        if self._by_python:
            body = partial(composites.run, self.sample.subject)
            with suppress(Invalid):
                found = self.forward(body, moved(self.sample.arguments))
                return self._estimate(found, self._by_python.source)
        return None

    @cached_property
    def by_differences(self) -> Estimate | None:
        if self.differences:
            with suppress(Invalid):
                found, doubt = self.differenced(self.differences)
                if doubt <= _CLEAR * (found.size + self._floor):
                    has_proxy = self.sample.has_proxy
                    source = "the interpreter" if has_proxy else "finite differences"
                    return self._estimate(found, source, 2 * doubt)
        return None

    @cached_property
    def by_reference(self) -> tuple[Estimate, bool] | None:
        """Of the first reading that autograd can follow, and whether it is untrue."""
        sample = self.sample
        if self.is_at_tie or self._follows_calls or sample.has_proxy:
            return None
        if not sample.subject.op.reference or not (own := self.by_differences):
            return None
        reference = partial(references.run, sample.subject)
        for given in (mapped(widened, sample.arguments), sample.arguments):
            with suppress(*REFUSALS):
                if (found := self.reverse(reference, given)) and found.size < math.inf:
                    value = found.value
                    is_true = own.admits(value) or self._is_true(
                        reference, given, value
                    )
                    return (
                        self._estimate(found, "autograd of its reference"),
                        not is_true,
                    )
        return None

    def _is_true(self, function: Function, arguments: Arguments, value: float) -> bool:
        """Whether a function's own finite differences agree with its autograd."""
        try:
            found, doubt = self.differenced(Differences(function, arguments))
        except Invalid:
            return False
        allowance = _CLOSENESS[torch.float64] * (found.size + self._floor) + 4 * doubt
        return not abs(found.value - value) > allowance

    @property
    def _follows_calls(self) -> bool:
        subject = self.sample.subject
        follows = self.sample.has_proxy or not subject.has_entry
        return subject.is_composite and follows and not self.is_at_tie

    @cached_property
    def _by_python(self) -> Estimate | None:
        body = partial(composites.run, self.sample.subject)
        source = "autograd of its body as Python"
        try:
            found = self.reverse(body, moved(self.sample.arguments))
        except REFUSALS:
            return None
        if not found:
            return Estimate(0.0, 0.0, source)
        return None if math.isnan(found.value) else self._estimate(found, source)

    def _estimate(self, found: Dot, source: str, doubt: float = 0) -> Estimate:
        every = leaves([self.sample.arguments, self.sample.expected.values])
        closeness = max(_CLOSENESS.get(tensor.dtype, 0) for tensor in every)
        return Estimate(
            found.value, closeness * (found.size + self._floor) + doubt, source
        )

    @property
    def _floor(self) -> float:
        """A formula's terms may cancel, so even a zero is not held to be exact."""
        sizes = flattened(self.sample.expected.values).abs() + 0.01
        return 0.1 * _dot(self.seeds, sizes).size
