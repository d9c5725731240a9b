"""Compares what an op gives with its `reference`."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor

from opforge.testing.checks import reports
from opforge.testing.generate import samples
from opforge.testing.generate.arguments import Profile
from opforge.testing.generate.search import Sample
from opforge.testing.op_under_test import Typing
from opforge.testing.oracle import expectations, references
from opforge.testing.oracle.expectations import Expected, Mismatch
from opforge.testing.oracle.rounding import Bounded
from opforge.testing.outcomes import Failure, Inapplicable, Invalid, Untested
from opforge.testing.tensors import copied, leaves, on_host

# What float64 may leave of an exact zero, as in sin(pi * x).
_RESIDUE = 1e-14


def check_reference(typing: Typing, device: str) -> None:
    subject, name, compared, refusal = typing.subject, typing.subject.op.name, 0, ""
    assert subject.op.reference
    span = subject.op.reference.span
    # Near the ends of a dtype's range, a reference overflows or traps as it likes.
    for sample in samples.of(typing).of(*set(Profile) - {Profile.EXTREME}):
        given = sample.arguments
        try:
            readings = references.readings(subject, given)
        except Invalid as invalid:
            refusal = refusal or str(invalid)
            continue
        with reports.guarded(subject, arguments := copied(given, device)):
            own = expectations.near(subject.call(arguments))
        found = _mismatch(sample, own, readings)
        if found and not subject.is_composite:  # The body's rounding may explain it.
            bounds = Bounded(sample.recipe.variant, given, is_literal=False).run()
            found = _mismatch(sample, Expected(own.values, bounds.errors), readings)
            if found and bounds.is_doubtful:
                continue
        if found:
            message, index = f"'{name}' differs from its reference", found.element
            text = f"With {sample.profile.value} inputs: {found.text}"
            raise reports.failure(subject, message, given, text, span=span, index=index)
        compared += sample.is_informative
    if compared:
        return
    if refusal and any(_is_taken(t) for t in subject.typings if t is not typing):
        raise Inapplicable(f"the reference takes no {typing}")
    message = f"the reference of '{name}' gave nothing to compare with"
    raise Untested.at(span, message, refusal)


def _is_taken(typing: Typing) -> bool:
    with suppress(Inapplicable, Failure):
        for sample in samples.of(typing).typical:
            with suppress(Invalid):
                return bool(references.readings(typing.subject, sample.arguments))
    return False


def _mismatch(
    sample: Sample, own: Expected, readings: list[list[Tensor]]
) -> Mismatch | None:
    """Each element may agree with either reading of the reference."""
    shapes = [list(result.shape) for result in own.values]
    fitting = [each for each in readings if [list(t.shape) for t in each] == shapes]
    if not fitting:
        text = f"the shapes are {shapes}, not {[list(t.shape) for t in readings[0]]}"
        return Mismatch(text) if sample.is_informative else None
    wanted = Expected([], [])
    for result, bound, *values in zip(own.values, own.errors, *fitting, strict=True):
        is_wrong = torch.ones(result.shape, dtype=torch.bool)
        for value in map(on_host, values[::-1]):
            value = value.to(result.dtype) if result.is_floating_point() else value
            error = references.slack(value, result.dtype) + bound
            is_wrong &= expectations.wrong(result, value, error)
            is_wrong &= ~_has_no_answer(sample, result, value.double())
            is_wrong &= (result != 0) | ~(value.double().abs() < _RESIDUE)
        wanted.values.append(value.to(result.dtype))
        wanted.errors.append(error.where(is_wrong, torch.inf))
    return expectations.mismatch(own.values, wanted, sample.subject.results)


def _has_no_answer(sample: Sample, result: Tensor, value: Tensor) -> Tensor:
    """Where a reference says nothing: at poles, and at a NaN of its own making."""
    if sample.profile not in (Profile.SPECIAL, Profile.TIES, Profile.EMPTY):
        return result.isinf() & (value.abs() > 1e3)
    if not sample.subject.is_pointwise:
        return ~(result.isfinite() & value.isfinite())
    is_made = value.isnan()
    for tensor in leaves(sample.arguments):
        is_made &= ~tensor.isnan()
    return is_made | (~result.isfinite() & (value.abs() > 1e6))
