"""Runs a large call several times: as it is, on other threads, and on a capped grid."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from random import Random

import torch
from torch import Tensor

from opforge.properties.determinism import Pass
from opforge.testing.checks import calls, reports, values
from opforge.testing.checks.directional_derivatives import derivatives_to_check
from opforge.testing.generate import input_inference, samples
from opforge.testing.generate.arguments import Profile
from opforge.testing.generate.recording import seed_for
from opforge.testing.generate.search import Search, sampler_for
from opforge.testing.op_under_test import (
    REFUSALS,
    Arguments,
    Inapplicable,
    Invalid,
    OpUnderTest,
    Typing,
)
from opforge.testing.oracle import expectations
from opforge.testing.tensors import contiguous, leaves, mapped, moved, on_host

_VOLUMES = (1 << 9, 1 << 12, 1 << 15, 1 << 18)
# A call that takes longer than this is large enough.
_LARGE_SECONDS = 0.01
_MOST_RESULTS = 100
_THREADS = 3
# With atomics, or in torch's functions, another grid may round another way.
_LOOSE_ULPS = 64


@lru_cache(maxsize=1)
def _large(subject: OpUnderTest, typing: Typing) -> Arguments:
    """A call that fills many threads and blocks. The interpreter does not see it."""
    found = samples.of(subject, typing)
    model = (found.of(Profile.ORDINARY) or found.typical)[0]
    if subject.is_pointwise:
        return samples.repeated(model, _VOLUMES[-1] + 3).arguments
    largest = model.arguments
    if (
        model.profile is Profile.CALLED
        or input_inference.of(subject, model.variant).may_not_end
    ):
        return largest
    sampler = sampler_for(subject, model.recipe)
    sampler.arguments()
    for volume in _VOLUMES:
        length = int(volume ** (1 / max(len(sampler.sizes), 1)))
        recipe = replace(model.recipe, profile=Profile.LARGE, length=length)
        try:
            arguments = Search(subject).screened(recipe, Random(0)).arguments()
            started = time.process_time()
            results = leaves(subject.call(arguments))
        except (Invalid, *REFUSALS):
            break
        if len(results) > _MOST_RESULTS:
            break
        largest = arguments
        if time.process_time() - started > _LARGE_SECONDS:
            break
    return largest


@dataclass(frozen=True)
class _Run:
    subject: OpUnderTest
    arguments: Arguments
    inputs: list[int]
    """The positions of those whose gradients are taken."""

    def outcome(self) -> dict[str, Tensor]:
        subject, schema = self.subject, self.subject.op.schema
        arguments = mapped(contiguous, self.arguments)
        inputs = {
            f"the gradient of {schema.arguments[at].name}": tensor.requires_grad_()
            for at in self.inputs
            for tensor in leaves(arguments[at])[:1]
            if tensor.is_floating_point()
        }
        with calls.guarded(subject, f"'{subject.op.name}'", arguments):
            results = leaves(subject.call(arguments))
            if live := [result for result in results if result.requires_grad]:
                torch.autograd.backward(live, list(map(seed_for, live)))
        found = {f"result {at}": result for at, result in enumerate(results)}
        found |= {name: x.grad for name, x in inputs.items() if x.grad is not None}
        return {name: on_host(tensor) for name, tensor in found.items()}

    def compare(self, first: dict[str, Tensor], when: str, ulps: int = 0) -> None:
        second = self.outcome()
        # A sum that rounds otherwise may tip a later rounding to the coarsest dtype.
        floats = (x for x in leaves(self.arguments) if x.is_floating_point())
        coarsest = max((torch.finfo(x.dtype).eps for x in floats), default=0)
        wanted = expectations.near([first[name] for name in second], ulps, coarsest)
        if difference := expectations.difference([*second.values()], wanted, [*second]):
            message = f"'{self.subject.op.name}' gives other values {when}"
            raise reports.failure(
                self.subject, message, self.arguments, difference.text
            )


def _runs(subject: OpUnderTest, typing: Typing, device: str) -> Iterator[_Run]:
    inputs = [
        position
        for position, each in derivatives_to_check(subject, typing).items()
        if any(probe.truth and probe.is_dense is not None for probe in each)
    ]
    called = samples.of(subject, typing).of(Profile.CALLED)
    yield _Run(
        subject, moved(_large(subject, typing), device), [] if called else inputs
    )
    if called:
        yield _Run(subject, moved(called[0].arguments, device), inputs)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_repeatable(subject: OpUnderTest, typing: Typing, device: str) -> None:
    if not subject.is_reproducible(Pass.FORWARD, device):
        raise Inapplicable("it is not said to be reproducible")
    for whole in _runs(subject, typing, device):
        forward = replace(whole, inputs=[])
        run = whole if subject.is_reproducible(Pass.BACKWARD, device) else forward
        first = run.outcome()
        run.compare(first, "when run again")
        # torch's own sums depend on the number of threads, and a formula may use them.
        if device == "cpu" and not subject.is_composite:
            with threads(_THREADS):
                own = run if subject.is_pointwise or not subject.has_entry else forward
                own.compare(first, f"on {_THREADS} threads")


def check_capped_grid(subject: OpUnderTest, typing: Typing, device: str) -> None:
    runs = [(run, run.outcome()) for run in _runs(subject, typing, device)]
    for setting in calls.CUDA_SETTINGS:
        with calls.launching(setting):
            values.check_values(subject, typing, device)
            for run, first in runs:
                run.compare(first, f"with {setting}", _LOOSE_ULPS)
