"""Runs `torch.library.opcheck` on every form of an op."""

from __future__ import annotations

import warnings

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from opforge.spec import forms
from opforge.spec.forms import Mode
from opforge.testing import reports, samples, tensors
from opforge.testing.forms import arguments_of, suited
from opforge.testing.probes import probes
from opforge.testing.subjects import Gap, Subject, Typing, spread
from opforge.testing.tensors import leaves

_QUICK = ("test_schema", "test_autograd_registration", "test_faketensor")
_COMPILING = "test_aot_dispatch_dynamic"


def check_opcheck(subject: Subject, typing: Typing, device: str) -> None:
    """Compiling is slow and cares little for dtypes, so only the first gets it."""
    found = samples.of(subject, typing).typical
    every = [probe for each in probes(subject, typing).values() for probe in each]
    is_first = typing is next(t for t in subject.typings if samples.exist(subject, t))
    for form in forms.forms(subject.op):
        if not (sample := next(suited(subject, form, found), None)):
            continue
        named = arguments_of(subject, form, sample, device, tensors.misaligned)
        for probe in every if form.mode is Mode.FUNCTIONAL else ():
            is_own = probe.sample.recipe is sample.recipe
            if is_own and probe.truth and probe.is_dense:
                for tensor in leaves(named[probe.name]):
                    tensor.requires_grad_()
        tests = (*_QUICK, _COMPILING) if is_first and sample.is_finite else _QUICK
        try:
            torch.library.opcheck(
                subject.overload(form.schema),
                *spread(form.schema, named),
                test_utils=tests,
            )
        except Exception as error:
            if isinstance(error.__cause__, GuardOnDataDependentSymNode):
                text = f"tracing '{form.schema.full_name}' needs a size from its data"
                warnings.warn(text, Gap, stacklevel=1)
                continue
            message = f"opcheck of '{form.schema.full_name}' fails"
            reason = str(error.__cause__ or error).partition("\n\n")[0]
            raise reports.failure(subject, message, sample.arguments, reason) from None
