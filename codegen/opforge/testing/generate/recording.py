"""Watches what a call and its backward pass to the library's private ops."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opforge.testing.op_under_test import REFUSALS, Arguments, Invalid, OpUnderTest
from opforge.testing.oracle import composites
from opforge.testing.tensors import contiguous, leaves, mapped, moved


class _Recorder(TorchDispatchMode):
    def __init__(self, callee: OpUnderTest) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._schema = callee.op.schema
        self._overload = callee.overload(self._schema)
        self.calls: list[Arguments] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is self._overload:
            declared = self._schema.arguments
            named = dict(zip((a.name for a in declared), args, strict=False))
            given = [(named | (kwargs or {})).get(a.name, a.default) for a in declared]
            self.calls.append(mapped(lambda t: contiguous(t.detach()), given))
        return func(*args, **(kwargs or {}))


def run_forward_and_backward(
    subject: OpUnderTest, arguments: Arguments, forward: Callable[[Arguments], Any]
) -> None:
    given = moved(arguments, "cpu")
    for tensor in leaves([given[position] for position in subject.differentiable]):
        tensor.requires_grad_(tensor.is_floating_point())
    if live := [result for result in leaves(forward(given)) if result.requires_grad]:
        torch.autograd.backward(live, list(map(seed_for, live)))


def seed_for(result: torch.Tensor) -> torch.Tensor:
    """A gradient that is the same on every run, and differs from place to place."""
    return torch.arange(result.numel()).add(1).sin().view(result.shape).to(result)


def calls(
    caller: OpUnderTest, arguments: Arguments, callee: OpUnderTest
) -> list[Arguments]:
    forward = partial(composites.run, caller) if caller.is_composite else caller.call
    # The caller's own tests report what goes wrong in it.
    with _Recorder(callee) as recorder, suppress(Invalid, *REFUSALS):
        run_forward_and_backward(caller, arguments, forward)
        if caller.is_composite and caller.has_entry:
            run_forward_and_backward(caller, arguments, caller.call)
    found: list[Arguments] = recorder.calls
    return found
