"""Runs a large call several times: as it is, on other threads, and on a capped grid."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

from opforge.properties.determinism import Pass
from opforge.testing import autograd
from opforge.testing.checks import gradients, reports, values
from opforge.testing.generate import directions, samples
from opforge.testing.generate.arguments import Profile
from opforge.testing.op_under_test import OpUnderTest, Typing
from opforge.testing.oracle.expectations import mismatch, near
from opforge.testing.outcomes import Inapplicable
from opforge.testing.tensors import Arguments, copied, leaves, on_host

_THREADS = 3
# With atomics, or in torch's functions, another grid may round another way.
_LOOSE_ULPS = 64
# These send small tensors down the paths of huge ones. Each launch reads them.
_CUDA_SETTINGS = {
    "a grid of 3 blocks": {"OPFORGE_CUDA_MAX_BLOCKS": "3"},
    "64-bit offsets": {"OPFORGE_CUDA_FORCE_64BIT": "1"},
}


class _Run:
    """A call and its backward for some arguments, with what they gave at first."""

    def __init__(
        self, subject: OpUnderTest, given: Arguments, names: list[str]
    ) -> None:
        self._subject = subject
        self._given = given
        self._names = [name for name in subject.with_gradients(given) if name in names]
        self._first = self._outcome(self._names)

    def _outcome(self, names: list[str]) -> dict[str, Tensor]:
        subject, arguments = self._subject, copied(self._given)
        with reports.guarded(subject, arguments):
            results, gradients = autograd.vjp(subject.call, arguments, names)
        found = {f"result {at}": result for at, result in enumerate(results)}
        found |= {f"the gradient of {n}": leaves(gradients[n])[0] for n in gradients}
        return {name: on_host(tensor) for name, tensor in found.items()}

    def repeat(self, when: str, ulps: int = 0, with_backward: bool = True) -> None:
        second = self._outcome(self._names if with_backward else [])
        # A sum that rounds otherwise may tip a later rounding to the coarsest dtype.
        floats = (x for x in leaves(self._given) if x.is_floating_point())
        coarsest = max((torch.finfo(x.dtype).eps for x in floats), default=0)
        wanted = near([self._first[name] for name in second], ulps, coarsest)
        if found := mismatch(list(second.values()), wanted, list(second)):
            message = f"'{self._subject.op.name}' gives other values {when}"
            raise reports.failure(self._subject, message, self._given, found.text)


def _runs(typing: Typing, device: str, with_backward: bool = True) -> Iterator[_Run]:
    is_followed = with_backward and typing.subject.differentiable
    probes = directions.at_samples(typing) if is_followed else {}
    names = [name for name, each in probes.items() if any(map(gradients.runs, each))]
    large, called = samples.large(typing), samples.of(typing).of(Profile.CALLED)
    yield _Run(typing.subject, copied(large, device), [] if called else names)
    if called:
        yield _Run(typing.subject, copied(called[0].arguments, device), names)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_repeatable(typing: Typing, device: str) -> None:
    subject = typing.subject
    if not subject.is_reproducible(Pass.FORWARD, device):
        raise Inapplicable("it is not said to be reproducible")
    # torch's own sums depend on the number of threads, and a formula may use them.
    is_own = subject.is_pointwise or not subject.has_entry
    for run in _runs(typing, device, subject.is_reproducible(Pass.BACKWARD, device)):
        run.repeat("when run again")
        if device == "cpu" and not subject.is_composite:
            with threads(_THREADS):
                run.repeat(f"on {_THREADS} threads", with_backward=is_own)


def check_capped_grid(typing: Typing, device: str) -> None:
    runs = list(_runs(typing, device))
    for setting, variables in _CUDA_SETTINGS.items():
        with mock.patch.dict(os.environ, variables):
            values.check_values(typing, device)
            for run in runs:
                run.repeat(f"with {setting}", _LOOSE_ULPS)
