"""Watches the ops that a call dispatches: what they are given, and their work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from opforge.ir.programs import Choice, Presence
from opforge.testing import autograd
from opforge.testing.generate.arguments import Profile, Recipe
from opforge.testing.generate.search import Sample, evaluated
from opforge.testing.op_under_test import OpUnderTest, Variant
from opforge.testing.oracle import composites
from opforge.testing.outcomes import REFUSALS, Invalid
from opforge.testing.tensors import Arguments, copied, leaves, mapped


class Recorder(TorchDispatchMode):
    def __init__(self, callee: OpUnderTest) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._overload = callee.overload(callee.op.schema)
        self._calls: list[Arguments] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is self._overload:
            given = {each.name: each.default_value for each in func._schema.arguments}
            given |= dict(zip(given, args, strict=False), **(kwargs or {}))
            self._calls.append(copied(mapped(Tensor.detach, given)))
        return func(*args, **(kwargs or {}))

    def watch(self, sample: Sample) -> None:
        """Runs a caller, whose own tests report what goes wrong in it."""
        caller, given = sample.subject, sample.arguments
        names = caller.with_gradients(given)
        with self, suppress(*REFUSALS):
            if caller.is_composite:
                autograd.vjp(partial(composites.run, caller), copied(given), names)
            if caller.has_entry or not caller.is_composite:
                autograd.vjp(caller.call, copied(given), names)

    def samples(self, variant: Variant) -> Iterator[Sample]:
        """The calls so far that belong to a variant, but for their dtypes."""
        for number, call in enumerate(self._calls):
            if all(_is(call[name], choice) for name, choice in variant.choices.items()):
                recipe = Recipe(variant, {}, Profile.CALLED, str(number))
                given = {name: variant.converted(name, call[name]) for name in call}
                with suppress(Invalid):
                    yield evaluated(recipe, given)


def steps(subject: OpUnderTest, arguments: Arguments) -> int:
    """A composite's work. An op that is not torch's may combine any two elements."""
    with _Counter() as counter:  # type: ignore[no-untyped-call]
        composites.takes(subject, arguments)
    return int(counter.steps)


class _Counter(TorchDispatchMode):  # type: ignore[no-untyped-call]
    steps = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        results = func(*args, **(kwargs or {}))
        size = max(map(Tensor.numel, leaves([args, results])), default=0)
        self.steps += size if func.namespace == "aten" else size**2
        return results


def _is(argument: object, choice: Choice) -> bool:
    if isinstance(choice, Presence):
        return (argument is None) == (choice is Presence.ABSENT)
    if isinstance(argument, torch.dtype):
        return str(argument) == f"torch.{choice}"
    return argument == ([] if choice == () else choice)
