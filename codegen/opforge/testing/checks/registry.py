"""The list of checks, and the cases that they make of a library."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import torch

from opforge.spec.declarations import Autogen
from opforge.testing.checks import (
    batches,
    draws,
    foreach,
    forms,
    gradients,
    reference,
    repeats,
    values,
)
from opforge.testing.op_under_test import OpUnderTest, Typing
from opforge.testing.widening import widening

CHECKS: dict[str, Callable[[Typing, str], None]] = {
    "values": values.check_values,
    "reference": reference.check_reference,
    "forms": forms.check_forms,
    "foreach": foreach.check_foreach,
    "draws": draws.check_draws,
    "backward": gradients.check_backward,
    "forward_mode": gradients.check_forward_mode,
    "gradcheck": gradients.check_gradcheck,
    "opcheck": forms.check_opcheck,
    "repeatable": repeats.check_repeatable,
    "batch_invariant": batches.check_batch_invariant,
    "capped_grid": repeats.check_capped_grid,
}


@dataclass(frozen=True)
class Case:
    typing: Typing
    device: str
    check: str

    def __str__(self) -> str:
        return f"{self.typing.subject.op.name}-{self.typing}-{self.device}-{self.check}"

    def run(self) -> None:
        # Waking torch's threads would take longer than most of these calls.
        with repeats.threads(1), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            with widening(self.typing):
                CHECKS[self.check](self.typing, self.device)


def cases(subjects: Iterable[OpUnderTest], devices: list[str]) -> Iterator[Case]:
    typings = (typing for subject in subjects for typing in subject.typings)
    for typing, device in product(typings, devices):
        has_gradients = typing.subject.differentiable and _may_have_floats(typing)
        # The oracle of a gradient runs on the CPU, whose generator gives other keys.
        if typing.subject.calls_random_ops and device != "cpu":
            has_gradients = False
        is_random = typing.subject.op.unkeyed or typing.subject.calls_random_ops
        applies = {
            "reference": typing.subject.op.reference and not is_random,
            "draws": typing.subject.op.unkeyed,
            "forms": typing.subject.op.autogen - {Autogen.FOREACH},
            "foreach": Autogen.FOREACH in typing.subject.op.autogen,
            "backward": has_gradients,
            "forward_mode": has_gradients,
            "gradcheck": has_gradients and typing.precision == 64,
            "batch_invariant": batches.has_rows(typing, device),
            "capped_grid": device == "cuda",
        }
        yield from (Case(typing, device, c) for c in CHECKS if applies.get(c, True))


def _may_have_floats(typing: Typing) -> bool:
    """A kernel may name a float dtype in a declaration, whatever its variables are."""
    declared = (dtype for each in typing.variants for dtype in each.declared.values())
    is_real = any(dtype.is_float for dtype in (*typing.dtypes, *declared))
    return is_real or typing.subject.is_composite
