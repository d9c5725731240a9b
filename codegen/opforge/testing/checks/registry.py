"""The list of checks, and the cases that they make of a library."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from opforge.testing.checks import forms, gradients, repeats, tracing, values
from opforge.testing.op_under_test import OpUnderTest, Typing


@dataclass(frozen=True)
class Check:
    run: Callable[[OpUnderTest, Typing, str], None]
    applies: Callable[[OpUnderTest, Typing, str], object] = lambda *_: True


def _may_have_gradients(subject: OpUnderTest, typing: Typing, device: str) -> bool:
    """A kernel may name a float dtype in a declaration, whatever its variables are."""
    declared = (dtype for each in typing.variants for dtype in each.dtypes.values())
    is_real = any(dtype.is_float for dtype in (*typing.dtypes, *declared))
    return bool(subject.differentiable) and (is_real or subject.is_composite)


CHECKS = {
    "values": Check(values.check_values),
    "reference": Check(values.check_reference, lambda s, *_: s.op.reference),
    "forms": Check(forms.check_forms, lambda s, *_: s.op.autogen),
    "backward": Check(gradients.check_backward, _may_have_gradients),
    "forward_mode": Check(gradients.check_forward_mode, _may_have_gradients),
    "gradcheck": Check(
        gradients.check_gradcheck,
        lambda s, t, device: t.precision == 64 and _may_have_gradients(s, t, device),
    ),
    "opcheck": Check(tracing.check_opcheck),
    "repeatable": Check(repeats.check_repeatable),
    "capped_grid": Check(repeats.check_capped_grid, lambda s, t, d: d == "cuda"),
}


@dataclass(frozen=True)
class Case:
    subject: OpUnderTest
    typing: Typing
    device: str
    check: str

    def __str__(self) -> str:
        return f"{self.subject.op.name}-{self.typing}-{self.device}-{self.check}"

    def run(self) -> None:
        # Waking torch's threads would take longer than most of these calls.
        with repeats.threads(1), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            CHECKS[self.check].run(self.subject, self.typing, self.device)


def cases(subjects: Iterable[OpUnderTest], devices: list[str]) -> Iterator[Case]:
    for subject in subjects:
        for typing in subject.typings:
            for device in devices:
                for name, check in CHECKS.items():
                    if check.applies(subject, typing, device):
                        yield Case(subject, typing, device, name)
