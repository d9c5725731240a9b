"""Holds the in-place, `out=` and scalar forms to what the op itself must give."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from opforge.spec import forms
from opforge.spec.forms import Form, Mode
from opforge.testing import tensors
from opforge.testing.checks import calls, reports, values
from opforge.testing.generate import samples
from opforge.testing.generate.arguments import Profile
from opforge.testing.generate.search import Sample
from opforge.testing.op_under_test import (
    Inapplicable,
    Invalid,
    OpUnderTest,
    Typing,
    Untested,
)
from opforge.testing.oracle import expectations
from opforge.testing.tensors import Layout, leaves, mapped, moved

_TYPICAL = (Profile.ORDINARY, Profile.CALLED)
_PROFILES = (*_TYPICAL, Profile.TAIL, Profile.EMPTY, Profile.SCALAR)


def check_forms(subject: OpUnderTest, typing: Typing, device: str) -> None:
    found, schema = samples.of(subject, typing).of(*_PROFILES), subject.op.schema
    target = leaves(subject.named(found[0].arguments)[forms.target(schema).name])[0]
    every = forms.forms(subject.op)[1:]
    if target.dtype != found[0].expected.values[0].dtype:
        every = tuple(form for form in every if form.mode is not Mode.INPLACE)
    if not every:
        raise Inapplicable(f"at {typing}, the result does not fit in place")
    for form in every:
        fitting = list(suited(subject, form, found))
        for sample in fitting:
            for layout in (tensors.contiguous, tensors.strided, tensors.transposed):
                _check(subject, form, sample, device, layout)
        if not any(sample.is_informative for sample in fitting):
            message = f"no valid input for '{form.schema.full_name}' could be made"
            raise Untested.at(schema.span, message)


def suited(subject: OpUnderTest, form: Form, found: list[Sample]) -> Iterator[Sample]:
    """The samples that a form takes. A tensor that a number stands for is made 0-d."""
    for sample in found:
        if form.number:
            if sample.profile not in _TYPICAL:
                continue
            named = subject.named(sample.arguments)
            try:
                sample = _with_number(subject, sample, named, form.number.name)
            except Invalid:
                continue
        target = subject.named(sample.arguments)[forms.target(subject.op.schema).name]
        result = sample.expected.values[0] if sample.expected.values else None
        if form.mode is not Mode.INPLACE or (
            result is not None
            and (target.shape, target.dtype) == (result.shape, result.dtype)
        ):
            yield sample


def _with_number(
    subject: OpUnderTest, sample: Sample, named: dict[str, Any], name: str
) -> Sample:
    """Beside halves, the number has digits that no half holds, if the op allows it.

    Failing all else, every tensor takes its first element, which is a valid call.
    """

    def changed(arguments: list[Any]) -> Sample:
        wanted = expectations.expected(subject, sample.variant, arguments)
        return replace(sample, arguments=arguments, expected=wanted)

    number = {name: named[name].flatten()[0]}
    if number[name].dtype in (torch.float16, torch.bfloat16):
        with suppress(Invalid):
            finer = {name: number[name].float() * (1 - 3 * 2**-13)}
            return changed([*(named | finer).values()])
    try:
        return changed([*(named | number).values()])
    except Invalid:
        first = mapped(lambda t: t.flatten()[0].repeat(5), [*named.values()])
        return changed([*(subject.named(first) | number).values()])


def arguments_of(
    subject: OpUnderTest, form: Form, sample: Sample, device: str, layout: Layout
) -> dict[str, Any]:
    named = subject.named(moved(sample.arguments, device, layout))
    if form.number:
        named[form.number.name] = named[form.number.name].item()
    if form.mode is Mode.OUT:
        # A contiguous call also shows that out= is resized.
        is_bare = layout is tensors.contiguous
        blanks = [
            value.new_empty(0) if is_bare else torch.full_like(value, 55)
            for value in sample.expected.values
        ]
        outs = moved(blanks, device, layout)
        named |= zip(forms.out_names(form.functional), outs, strict=True)
    return named


def _check(
    subject: OpUnderTest, form: Form, sample: Sample, device: str, layout: Layout
) -> None:
    name, given = form.schema.full_name, moved(sample.arguments, device, layout)
    if not values.takes_layout(subject, given):
        return
    named = arguments_of(subject, form, sample, device, layout)
    with calls.guarded(subject, f"'{name}'", given):
        results = subject.call_form(form.schema, named)
    written = [named[a.name] for a in form.schema.arguments if "!" in (a.alias or "")]
    if any(a is not b for a, b in zip(results, written, strict=False)):
        message = f"'{name}' does not return the tensor that it writes"
        raise reports.failure(subject, message, given)
    values.agrees(subject, sample, given, written or results, layout.__name__, name)
