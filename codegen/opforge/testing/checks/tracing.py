"""Runs `torch.library.opcheck` on every form of an op."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from opforge.spec import forms
from opforge.spec.forms import Form, Mode
from opforge.testing import tensors
from opforge.testing.checks import reports
from opforge.testing.checks.directional_derivatives import derivatives_to_check
from opforge.testing.checks.forms import arguments_of, suited
from opforge.testing.generate import samples
from opforge.testing.generate.search import Sample
from opforge.testing.op_under_test import Gap, OpUnderTest, Typing, spread
from opforge.testing.tensors import leaves

_QUICK = ("test_schema", "test_autograd_registration", "test_faketensor")
_COMPILING = ("test_aot_dispatch_dynamic",)


def check_opcheck(subject: OpUnderTest, typing: Typing, device: str) -> None:
    """Compiling is slow and cares little for dtypes, so only the first gets it."""
    found = samples.of(subject, typing).typical
    every = [
        probe
        for each in derivatives_to_check(subject, typing).values()
        for probe in each
    ]
    is_first = typing is next(t for t in subject.typings if samples.exist(subject, t))
    for form in forms.forms(subject.op):
        if not (sample := next(suited(subject, form, found), None)):
            continue
        plain, tracked = (
            arguments_of(subject, form, sample, device, tensors.misaligned)
            for _ in range(2)
        )
        for probe in every if form.mode is Mode.FUNCTIONAL else ():
            if probe.sample.recipe is sample.recipe and probe.truth and probe.is_dense:
                for tensor in leaves(tracked[probe.name]):
                    tensor.requires_grad_()
        _run(subject, form, sample, tracked, _QUICK)
        if is_first and sample.is_finite:
            # For its backward, torch adds the results up in the dtype of the first.
            can_sum = sample.expected.values[0].is_floating_point()
            _run(subject, form, sample, tracked if can_sum else plain, _COMPILING)


def _run(
    subject: OpUnderTest,
    form: Form,
    sample: Sample,
    named: dict[str, Any],
    tests: tuple[str, ...],
) -> None:
    name, overload = form.schema.full_name, subject.overload(form.schema)
    try:
        torch.library.opcheck(overload, *spread(form.schema, named), test_utils=tests)
    except Exception as error:
        if not isinstance(error.__cause__, GuardOnDataDependentSymNode):
            reason = str(error.__cause__ or error).partition("\n\n")[0]
            message = f"opcheck of '{name}' fails"
            raise reports.failure(subject, message, sample.arguments, reason) from None
        warnings.warn(f"tracing '{name}' needs a size from its data", Gap, stacklevel=1)
