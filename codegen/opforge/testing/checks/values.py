"""Compares what an op gives with its body's meaning, and with its `reference`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from opforge.testing import tensors
from opforge.testing.checks import calls, reports
from opforge.testing.generate import samples
from opforge.testing.generate.arguments import Profile
from opforge.testing.generate.samples import Samples
from opforge.testing.generate.search import Sample
from opforge.testing.op_under_test import (
    Arguments,
    Failure,
    Gap,
    Inapplicable,
    Invalid,
    OpUnderTest,
    Typing,
    Untested,
)
from opforge.testing.oracle import composites, expectations, references
from opforge.testing.oracle.expectations import Expected
from opforge.testing.tensors import leaves, mapped, moved, on_host

# Below, at and above the widths of vectors, and enough for several blocks.
_LENGTHS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 1027, 8195)
# What float64 may leave of an exact zero, as in sin(pi * x).
_RESIDUE = 1e-14


def check_values(subject: OpUnderTest, typing: Typing, device: str) -> None:
    found, agreed = samples.of(subject, typing), 0
    for sample in _with_lengths(subject, found):
        for layout, arguments in _laid_out(sample, device):
            if not takes_layout(subject, arguments):
                continue
            before = moved(arguments, "cpu")
            results = calls.call(subject, arguments)
            agreed += agrees(subject, sample, arguments, results, layout)
            if expectations.difference(arguments, expectations.near(before, 0), ()):
                message = f"'{subject.op.name}' has changed an argument"
                raise reports.failure(subject, message, before)
    if not agreed:
        message = f"rounding decides all that '{subject.op.name}' gave at {typing}"
        raise Untested.at(subject.op.schema.span, message)
    for gap in found.gaps:
        warnings.warn(Gap(gap, str(typing)), stacklevel=1)


def agrees(
    subject: OpUnderTest,
    sample: Sample,
    arguments: Arguments,
    results: Any,
    circumstance: str,
    name: str = "",
) -> bool:
    """Whether the results have been shown to be right. Raises if they are wrong."""
    wanted = sample.expected
    if subject.is_composite:
        wanted = _of_composite(subject, sample, arguments, results)
    elif not subject.is_literal:
        pairs = zip(wanted.values, wanted.errors, strict=True)
        errors = [
            error + references.slack(value, value.dtype) for value, error in pairs
        ]
        wanted = replace(wanted, errors=errors)
    names = [result.name for result in subject.op.schema.results]
    difference = expectations.difference(results, wanted, names)
    if not difference:
        return sample.is_informative
    if wanted.is_doubtful:
        return False
    oracle = "its body, run as Python" if subject.is_composite else "the interpreter"
    message = f"'{name or subject.op.name}' differs from {oracle}"
    detail = f"With {sample.profile.value} inputs, {circumstance}: {difference.text}"
    raise reports.failure(subject, message, arguments, detail, index=difference.index)


def _of_composite(
    subject: OpUnderTest, sample: Sample, arguments: Arguments, results: Any
) -> Expected:
    """Runs the body again, since torch may round by the layout and the device."""
    try:
        wanted = expectations.expected(subject, sample.variant, arguments)
    except Invalid:
        return replace(sample.expected, is_doubtful=not subject.op.reference)
    # A number that is a float on any path is one on all, which Python does not know.
    pairs = zip(leaves(results), wanted.values, strict=False)
    is_widened = any(a.is_floating_point() > b.is_floating_point() for a, b in pairs)
    return replace(wanted, is_doubtful=is_widened)


def takes_layout(subject: OpUnderTest, arguments: Arguments) -> bool:
    """A composite's body may itself refuse some strides, as `view` does."""
    if not subject.is_composite or _runs(subject, arguments):
        return True
    if not _runs(subject, mapped(tensors.contiguous, arguments)):
        return True
    text = f"the body of '{subject.op.name}' refuses some strides"
    warnings.warn(text, Gap, stacklevel=1)
    return False


def _runs(subject: OpUnderTest, arguments: Arguments) -> bool:
    with suppress(Invalid):
        return bool(composites.run(subject, arguments))
    return False


def _with_lengths(subject: OpUnderTest, found: Samples) -> Iterator[Sample]:
    yield from found.found
    if subject.is_pointwise:
        models = cycle(found.of(Profile.TAIL, Profile.SPECIAL) or found.found[:1])
        yield from map(samples.repeated, models, _LENGTHS)


def _laid_out(sample: Sample, device: str) -> Iterator[tuple[str, Arguments]]:
    for layout in tensors.LAYOUTS:
        yield layout.__name__.replace("_", "-"), moved(sample.arguments, device, layout)
    if len(leaves(sample.arguments)) > 1:
        layouts = cycle(tensors.LAYOUTS[1::2] + tensors.LAYOUTS[::2])
        yield "in several layouts", moved(
            sample.arguments, device, lambda tensor: next(layouts)(tensor)
        )


def check_reference(subject: OpUnderTest, typing: Typing, device: str) -> None:
    assert subject.op.reference
    span, compared, refusal = subject.op.reference.span, 0, ""
    for sample in samples.of(subject, typing).found:
        # Near the ends of a dtype's range, a reference overflows or traps as it likes.
        if sample.profile is Profile.EXTREME:
            continue
        try:
            readings = references.readings(subject, sample.arguments)
        except Invalid as invalid:
            refusal = refusal or str(invalid)
            continue
        results = calls.call(subject, moved(sample.arguments, device))
        compared += _matches(
            subject, sample, leaves(mapped(on_host, results)), readings
        )
    if compared:
        return
    if refusal and any(
        _is_taken(subject, other) for other in subject.typings if other is not typing
    ):
        raise Inapplicable(f"the reference takes no {typing}")
    message = f"the reference of '{subject.op.name}' gave nothing to compare with"
    raise Untested.at(span, message, refusal)


def _is_taken(subject: OpUnderTest, typing: Typing) -> bool:
    with suppress(Inapplicable, Failure):
        for sample in samples.of(subject, typing).typical:
            with suppress(Invalid):
                return bool(references.readings(subject, sample.arguments))
    return False


def _matches(
    subject: OpUnderTest,
    sample: Sample,
    results: list[Tensor],
    readings: list[list[Tensor]],
) -> bool:
    """Each element may agree with either reading of the reference."""
    assert subject.op.reference
    own = Expected(
        results, [r.new_zeros(r.shape, dtype=torch.float64) for r in results]
    )
    difference = _from_reference(subject, sample, own, readings)
    if difference and not subject.is_composite:
        # The body's own rounding may explain it.
        bounds = expectations.expected(subject, sample.variant, sample.arguments, False)
        own = Expected(results, bounds.errors)
        difference = _from_reference(subject, sample, own, readings)
        if difference and bounds.is_doubtful:
            return False
    if not difference:
        return sample.is_informative
    raise reports.failure(
        subject,
        f"'{subject.op.name}' differs from its reference",
        sample.arguments,
        f"With {sample.profile.value} inputs: {difference.text}",
        span=subject.op.reference.span,
        index=difference.index,
    )


def _from_reference(
    subject: OpUnderTest, sample: Sample, own: Expected, readings: list[list[Tensor]]
) -> expectations.Difference | None:
    names = [result.name for result in subject.op.schema.results]
    shapes = [result.shape for result in own.values]
    fitting = [each for each in readings if [t.shape for t in each] == shapes]
    if not fitting:
        theirs = [list(tensor.shape) for tensor in readings[0]]
        text = f"the shapes are {list(map(list, shapes))}, not {theirs}"
        return expectations.Difference(text) if sample.is_informative else None
    values, errors = [], []
    for at, (result, bound) in enumerate(zip(own.values, own.errors, strict=True)):
        is_wrong = torch.ones(result.shape, dtype=torch.bool)
        for reading in fitting[::-1]:
            theirs_here = on_host(reading[at])
            value = (
                theirs_here.to(result.dtype)
                if result.is_floating_point()
                else theirs_here
            )
            error = references.slack(value, result.dtype) + bound
            is_wrong &= expectations.wrong(result, value, error)
            is_wrong &= ~_has_no_answer(subject, sample, result, value)
            is_wrong &= (result != 0) | ~(value.double().abs() < _RESIDUE)
        values.append(value.to(result.dtype))
        errors.append(error.where(is_wrong, torch.inf))
    return expectations.difference(own.values, Expected(values, errors), names)


def _has_no_answer(
    subject: OpUnderTest, sample: Sample, result: Tensor, value: Tensor
) -> Tensor:
    """Where a reference says nothing: at poles, and at a NaN of its own making."""
    value = value.double()
    if sample.profile not in (Profile.SPECIAL, Profile.TIES, Profile.EMPTY):
        return result.isinf() & (value.abs() > 1e3)
    if not subject.is_pointwise:
        return ~(result.isfinite() & value.isfinite())
    is_given = torch.zeros(result.shape, dtype=torch.bool)
    for tensor in leaves(sample.arguments):
        is_given |= tensor.isnan()
    return (value.isnan() & ~is_given) | (~result.isfinite() & (value.abs() > 1e6))
