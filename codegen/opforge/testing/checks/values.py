"""Compares what an op gives with its body's meaning."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

from torch import Tensor

from opforge.testing.checks import reports
from opforge.testing.generate import samples
from opforge.testing.generate.arguments import Profile
from opforge.testing.generate.search import Sample
from opforge.testing.op_under_test import OpUnderTest, Typing
from opforge.testing.oracle import composites, references
from opforge.testing.oracle.expectations import Expected, mismatch, near
from opforge.testing.outcomes import Gap, Invalid, Untested
from opforge.testing.tensors import LAYOUTS, Arguments, copied, leaves

# Below, at and above the widths of vectors, and enough for several blocks.
_LENGTHS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 1027, 8195)


def check_values(typing: Typing, device: str) -> None:
    subject, every, agreed = typing.subject, samples.of(typing), 0
    chosen, name = list(every.found), subject.op.name
    if subject.is_pointwise:
        models = cycle(every.of(Profile.TAIL, Profile.SPECIAL) or every.found[:1])
        chosen += map(samples.repeated, models, _LENGTHS)
    for sample in chosen:
        unchanged = near(leaves(sample.arguments))
        for layout, arguments in _laid_out(sample.arguments, device):
            if not takes_layout(subject, arguments):
                continue
            with reports.guarded(subject, arguments):
                results = subject.call(arguments)
            agreed += agrees(sample, arguments, results, layout, name)
            if mismatch(leaves(arguments), unchanged):
                message = f"'{name}' has changed an argument"
                raise reports.failure(subject, message, sample.arguments)
    if not agreed:
        message = f"rounding decides all that '{name}' gave at {typing}"
        raise Untested.at(subject.op.schema.span, message)
    for gap in every.gaps():
        warnings.warn(Gap(gap, str(typing)), stacklevel=1)


def _laid_out(arguments: Arguments, device: str) -> Iterator[tuple[str, Arguments]]:
    for layout in LAYOUTS:
        yield layout.__name__.replace("_", "-"), copied(arguments, device, layout)
    if len(leaves(arguments)) > 1:
        mixed = cycle(LAYOUTS[1::2] + LAYOUTS[::2])
        yield "in several layouts", copied(arguments, device, lambda x: next(mixed)(x))


def agrees(
    sample: Sample, arguments: Arguments, results: list[Tensor], layout: str, name: str
) -> bool:
    """Whether the results have been shown to be right. Raises if they are wrong."""
    subject, wanted = sample.subject, _wanted(sample, arguments, results)
    if not (found := mismatch(results, wanted, subject.results)):
        return sample.is_informative
    if wanted.is_doubtful:
        return False
    oracle = "its body, run as Python" if subject.is_composite else "the interpreter"
    message = f"'{name}' differs from {oracle}"
    detail = f"With {sample.profile.value} inputs, {layout}: {found.text}"
    raise reports.failure(subject, message, arguments, detail, index=found.element)


def _wanted(sample: Sample, arguments: Arguments, results: list[Tensor]) -> Expected:
    subject, wanted = sample.subject, sample.expected
    if subject.op.handwritten:
        pairs = zip(wanted.values, wanted.errors, strict=True)
        return replace(wanted, errors=[e + references.slack(y) for y, e in pairs])
    if not subject.is_composite:
        return wanted
    try:  # The body runs again, since torch may round by the layout and the device.
        wanted = composites.expected(subject, arguments)
    except Invalid:
        return replace(wanted, is_doubtful=not subject.op.reference)
    # A number that is a float on any path is one on all, which Python does not know.
    pairs = zip(results, wanted.values, strict=False)
    is_widened = any(a.is_floating_point() > b.is_floating_point() for a, b in pairs)
    return replace(wanted, is_doubtful=is_widened)


def takes_layout(subject: OpUnderTest, arguments: Arguments) -> bool:
    """A composite's body may itself refuse some strides, as `view` does."""
    refuses = subject.is_composite and not composites.takes(subject, arguments)
    if not refuses or not composites.takes(subject, copied(arguments)):
        return True
    text = f"the body of '{subject.op.name}' refuses some strides"
    warnings.warn(text, Gap, stacklevel=1)
    return False
