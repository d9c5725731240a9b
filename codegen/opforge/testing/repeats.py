"""Runs a large call several times: as it is, on other threads, and on a capped grid."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor

from opforge.schedule.determinism import Pass
from opforge.testing import calls, expectations, gradients, reports, samples, values
from opforge.testing.subjects import Arguments, Inapplicable, Subject, Typing
from opforge.testing.tensors import leaves, moved, on_host

_THREADS = (1, 3)
# With atomics, or in torch's functions, another grid may round another way.
_LOOSE_ULPS = 64


@lru_cache(maxsize=1)
def _large(subject: Subject, typing: Typing) -> Arguments:
    return samples.of(subject, typing).large()


def _run(
    subject: Subject, typing: Typing, device: str, backward: bool
) -> tuple[list[Tensor], list[str]]:
    """The results, and then perhaps the gradients, with their names."""
    arguments = moved(_large(subject, typing), device)
    probes = gradients.probes(subject, typing) if backward else {}
    inputs = [
        (f"the gradient of {each[0].name}", tensor.requires_grad_())
        for position, each in probes.items()
        for tensor in leaves(arguments[position])
        if tensor.is_floating_point() and any(probe.truth for probe in each)
    ]
    with calls.guarded(subject, f"'{subject.op.name}'", arguments):
        results = leaves(subject.call(arguments))
        if live := [result for result in results if result.requires_grad]:
            seeds = [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y) for y in live]
            torch.autograd.backward(live, seeds)
    found = [(f"result {at}", result) for at, result in enumerate(results)]
    found += [(name, x.grad) for name, x in inputs if x.grad is not None]
    return [on_host(tensor) for _, tensor in found], [name for name, _ in found]


def _compare(
    subject: Subject,
    typing: Typing,
    first: list[Tensor],
    second: tuple[list[Tensor], list[str]],
    circumstance: str,
    ulps: int = 0,
) -> None:
    wanted = expectations.near(first, ulps)
    if difference := expectations.difference(second[0], wanted, second[1]):
        message = f"'{subject.op.name}' gives other values {circumstance}"
        raise reports.failure(
            subject, message, _large(subject, typing), difference.text
        )


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_repeatable(subject: Subject, typing: Typing, device: str) -> None:
    if not subject.is_reproducible(Pass.FORWARD, device):
        raise Inapplicable("it is not said to be reproducible")
    backward = subject.is_reproducible(Pass.BACKWARD, device)
    first, _ = _run(subject, typing, device, backward)
    for _ in range(2):
        _compare(
            subject,
            typing,
            first,
            _run(subject, typing, device, backward),
            "when run again",
        )
    # torch's own sums depend on the number of threads, and a formula may use them.
    for count in _THREADS if device == "cpu" and not subject.is_composite else ():
        with _threads(count):
            again = _run(subject, typing, device, backward=False)
        _compare(subject, typing, first[: len(again[0])], again, f"on {count} threads")


def check_capped_grid(subject: Subject, typing: Typing, device: str) -> None:
    first, _ = _run(subject, typing, device, backward=True)
    for setting in calls.CUDA_SETTINGS:
        with calls.launching(setting):
            values.check_values(subject, typing, device)
            again = _run(subject, typing, device, backward=True)
        _compare(subject, typing, first, again, f"with {setting}", _LOOSE_ULPS)
