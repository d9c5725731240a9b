"""Runs the last row of a large batch alone, and expects the same bits."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from opforge import ir
from opforge.compiled import ShapedOp
from opforge.frontend.inputs import Rule
from opforge.ir.plans import Cut
from opforge.ir.programs import Program
from opforge.properties.batch_invariance import batch_sizes, rounds
from opforge.properties.determinism import Pass
from opforge.testing import autograd
from opforge.testing.checks import gradients, reports
from opforge.testing.checks.repeats import threads
from opforge.testing.generate import directions, samples, search
from opforge.testing.generate.arguments import Profile, Recipe
from opforge.testing.op_under_test import OpUnderTest, Typing, Variant
from opforge.testing.oracle.expectations import mismatch, near
from opforge.testing.oracle.interpreted import Interpreter
from opforge.testing.outcomes import REFUSALS, Inapplicable
from opforge.testing.tensors import Arguments, copied, on_host

# Rows, and the elements of each. Many short rows fill a GPU, and long ones are cut.
_BATCHES = (1100, 768), (9, 1 << 17)
_MOST_WORK = 1 << 24
# With these, one row has its chunks spread over threads, and nine rows do not.
_THREADS = 2


def has_rows(typing: Typing, device: str) -> bool:
    """Whether it is said to be batch invariant, and has sums that could spoil that."""
    bodies = (each.code.body for each in typing.variants if each.code)
    is_said = bool(typing.subject.invariant_sizes(Pass.FORWARD, device))
    return is_said and any(rounds(each) for body in bodies for each in ir.walk(body))


def check_batch_invariant(typing: Typing, device: str) -> None:
    subject, found = typing.subject, samples.of(typing)
    assert isinstance(subject.checked, ShapedOp)
    model, cuts = found.typical[0], batch_sizes(subject.checked)
    probes = directions.at_samples(typing) if subject.differentiable else {}
    followed = [name for name, each in probes.items() if any(map(gradients.runs, each))]
    has_run = False
    for size in subject.invariant_sizes(Pass.FORWARD, device):
        names = followed * (size in subject.invariant_sizes(Pass.BACKWARD, device))
        is_large = model.profile is not Profile.CALLED and not has_run
        large = _batches(model.recipe, size) if is_large else ()
        for given in (model.arguments, *large):
            if dimensions := _Placer(model.recipe.variant, given).of(cuts[size]):
                with threads(_THREADS):
                    _compare(subject, copied(given, device), dimensions, names, size)
                has_run = True
    if not has_run:
        raise Inapplicable("no call with a batch was found")


def _batches(model: Recipe, size: str) -> Iterator[Arguments]:
    """Valid calls with more rows, and longer ones, than the interpreter could take."""
    subject, sampler = model.variant.subject, search.sampler_for(model)
    if sampler.inferred.may_not_end or size in model.rules:
        return
    sampler.arguments()
    others = sum(name.partition("[")[0] != size for name in sampler.sizes)
    is_group = isinstance(sampler.value(size), list | tuple)
    for rows, volume in _BATCHES:
        stated = ast.parse(str([rows] if is_group else rows), mode="eval").body
        rules = {**model.rules, size: Rule(subject.op.schema.span, stated)}
        length = round(volume ** (1 / max(others, 1)))
        with suppress(*REFUSALS):
            while length > 1:
                grown = replace(
                    model, rules=rules, profile=Profile.LARGE, length=length
                )
                if (sampler := search.screened(grown, Random(0))).work() <= _MOST_WORK:
                    subject.call(arguments := sampler.arguments())
                    yield arguments
                    break
                length //= 2


class _Placer(Interpreter):
    """Runs a body only until each argument has been matched with its axes."""

    def __init__(self, variant: Variant, given: Arguments) -> None:
        super().__init__(variant, given)
        assert isinstance(variant.code, Program)
        self._program = variant.code

    def of(self, cut: Cut) -> dict[str, list[int]]:
        """The dimensions of each argument's batch. None, if it has but one row."""
        given = [b for b in self._program.buffers if b.role is ir.Role.ARGUMENT]
        with suppress(*REFUSALS):
            for statement in self._program.body.statements:
                if any(b.root.name not in self._placed for b in given):
                    self._statement(statement)
            axes = {b.name: at for b in given if isinstance(at := cut.get(b.slot), int)}
            placed = {name: self._placed[name] for name in axes}
            # Where `@` moves an axis, a row alone may have another layout.
            if all(
                own.order == sorted(own.order) and own.lengths[axes[name]] > 1
                for name, own in placed.items()
            ):
                return {
                    name: own.dimensions[axes[name]] for name, own in placed.items()
                }
        return {}


def _last_row(tensor: Tensor, dimensions: Sequence[int]) -> Tensor:
    for dimension in dimensions:
        tensor = tensor.narrow(dimension, -1, 1)
    return tensor.clone(memory_format=torch.contiguous_format)


def _like(whole: Tensor, row: Tensor) -> Tensor:
    """The last row of a result. All of it, if the batch has no axis in it."""
    pairs = enumerate(zip(whole.shape, row.shape, strict=True))
    return _last_row(whole, [at for at, (many, one) in pairs if many != one])


def _compare(
    subject: OpUnderTest,
    given: Arguments,
    dimensions: dict[str, list[int]],
    followed: list[str],
    size: str,
) -> None:
    row = given | {name: _last_row(given[name], at) for name, at in dimensions.items()}
    names = [
        n for n in subject.with_gradients(given) if n in followed if n in dimensions
    ]
    with reports.guarded(subject, given):
        results, own = subject.call(given), subject.call(row)
        pairs = {f"result {at}": (whole, own[at]) for at, whole in enumerate(results)}
        if names:
            seeds = [torch.randn(result.shape) for result in results]
            _, together = autograd.vjp(subject.call, given, names, seeds)
            _, alone = autograd.vjp(
                subject.call, row, names, list(map(_like, seeds, own))
            )
            pairs |= {f"the gradient of {n}": (together[n], alone[n]) for n in together}
    # A result that the batch has no axis in is a sum over it.
    rows = {
        name: (_like(on_host(whole), part), part)
        for name, (whole, part) in pairs.items()
        if whole.shape != part.shape
    }
    wanted = near([whole for whole, _ in rows.values()])
    if found := mismatch([part for _, part in rows.values()], wanted, list(rows)):
        message = f"'{subject.op.name}' gives a row other values in a batch of {size}"
        raise reports.failure(subject, message, given, found.text)
