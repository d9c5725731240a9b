"""Checks every form of an op: the values of those that `autogen` adds, and opcheck."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from opforge.spec import forms
from opforge.spec.forms import Form, Mode
from opforge.testing import tensors
from opforge.testing.checks import gradients, reports, values
from opforge.testing.generate import directions, samples
from opforge.testing.generate.arguments import Profile
from opforge.testing.generate.search import Sample, evaluated
from opforge.testing.op_under_test import Typing
from opforge.testing.outcomes import Gap, Inapplicable, Invalid, Untested
from opforge.testing.tensors import Arguments, Layout, copied, leaves, mapped

_TYPICAL = (Profile.ORDINARY, Profile.CALLED)
PROFILES = (*_TYPICAL, Profile.TAIL, Profile.EMPTY, Profile.SCALAR)
_LAYOUTS = (tensors.contiguous, tensors.strided, tensors.transposed)
QUICK = ("test_schema", "test_autograd_registration", "test_faketensor")
COMPILING = "test_aot_dispatch_dynamic"


def check_forms(typing: Typing, device: str) -> None:
    found, op = samples.of(typing).of(*PROFILES), typing.subject.op
    every = [
        form
        for form in forms.forms(op)[1:]
        if form.mode is not Mode.INPLACE
        or _target(found[0]).dtype == found[0].expected.values[0].dtype
    ]
    if not every:
        raise Inapplicable(f"at {typing}, the result does not fit in place")
    for form in every:
        fitting = list(suited(form, found))
        for sample, layout in product(fitting, _LAYOUTS):
            _check(form, sample, device, layout)
        if not any(sample.is_informative for sample in fitting):
            message = f"no valid input for '{form.schema.full_name}' could be made"
            raise Untested.at(op.schema.span, message)


def _check(form: Form, sample: Sample, device: str, layout: Layout) -> None:
    subject, name = sample.subject, form.schema.full_name
    given = copied(sample.arguments, device, layout)
    if not values.takes_layout(subject, given):
        return
    named = arguments_of(form, sample, device, layout)
    subject.reseed()
    with reports.guarded(subject, given, f"'{name}'"):
        results = leaves(subject.overload(form.schema)(**named))
    written = [named[a.name] for a in form.schema.arguments if a.is_written]
    if any(a is not b for a, b in zip(results, written, strict=False)):
        message = f"'{name}' does not return the tensor that it writes"
        raise reports.failure(subject, message, given)
    values.agrees(sample, given, written or results, layout.__name__, name)


def check_opcheck(typing: Typing, device: str) -> None:
    """Compiling is slow and cares little for dtypes, so only the first gets it."""
    found = samples.of(typing).typical
    probes = directions.at_samples(typing) if typing.subject.differentiable else {}
    for form in forms.forms(typing.subject.op):
        if not (sample := next(suited(form, found), None)):
            continue
        tracked = arguments_of(form, sample, device, tensors.misaligned)
        plain = copied(tracked, device, tensors.misaligned)
        for name in probes if form.mode is Mode.FUNCTIONAL else ():
            own = (p for p in probes[name] if p.sample.recipe is sample.recipe)
            if any(p.expected and gradients.is_dense(p.sample, name) for p in own):
                mapped(torch.Tensor.requires_grad_, tracked[name])
        opcheck(form, sample, tracked, *QUICK)
        if typing is samples.first_typing(typing.subject) and sample.is_finite:
            # For its backward, torch adds the results up in the dtype of the first.
            values = sample.expected.values
            can_sum = values[0].is_floating_point() and not _has_float8(values)
            named = _presized(sample, tracked if can_sum else plain)
            opcheck(form, sample, named, COMPILING)


def _presized(sample: Sample, named: Arguments) -> Arguments:
    """A composite may resize what it writes, but a compiled graph cannot."""
    targets = {name: named[name] for name in sample.subject.written}
    pairs = zip(leaves(targets)[::-1], sample.expected.values[::-1], strict=False)
    fitted = [x if x.shape == y.shape else y.to(x, copy=True) for x, y in pairs]
    return named | dict(tensors.with_leaves(targets, fitted[::-1]))


def _has_float8(tree: object) -> bool:
    return any(x.is_floating_point() and x.itemsize == 1 for x in tensors.leaves(tree))


def opcheck(form: Form, sample: Sample, named: Arguments, *tests: str) -> None:
    subject, name = sample.subject, form.schema.full_name
    positional = [named[a.name] for a in form.schema.arguments if not a.keyword_only]
    keywords = {a.name: named[a.name] for a in form.schema.arguments if a.keyword_only}
    if _has_float8(named):
        # It compares arguments by arithmetic, which torch lacks for 8-bit floats.
        tests = tuple(test for test in tests if test != "test_schema")
    try:
        overload = subject.overload(form.schema)
        torch.library.opcheck(overload, tuple(positional), keywords, test_utils=tests)
    except Exception as error:
        if not isinstance(error.__cause__, GuardOnDataDependentSymNode):
            reason = str(error.__cause__ or error).partition("\n\n")[0]
            message = f"opcheck of '{name}' fails"
            raise reports.failure(subject, message, sample.arguments, reason) from None
        warnings.warn(f"tracing '{name}' needs a size from its data", Gap, stacklevel=1)


def suited(form: Form, found: Iterable[Sample]) -> Iterator[Sample]:
    """The samples that a form takes. A tensor that a number stands for is made 0-d."""
    if form.number:
        typical = (sample for sample in found if sample.profile in _TYPICAL)
        found = filter(None, (_with_number(each, form.number.name) for each in typical))
    for sample in found:
        first = [(y.shape, y.dtype) for y in sample.expected.values[:1]]
        targets = [_target(sample)] if form.mode is Mode.INPLACE else []
        if all(first == [(target.shape, target.dtype)] for target in targets):
            yield sample


def _target(sample: Sample) -> torch.Tensor:
    return leaves(sample.arguments[forms.target(sample.subject.op.schema).name])[0]


def _with_number(sample: Sample, name: str) -> Sample | None:
    """Beside halves, the number has digits that no half holds, if the op allows it.

    Failing all else, every tensor takes its first element, which is a valid call.
    """
    given, number = sample.arguments, sample.arguments[name].flatten()[0]
    if number.dtype in (torch.float16, torch.bfloat16):
        with suppress(Invalid):
            finer = number.float() * (1 - 3 * 2**-13)
            return evaluated(sample.recipe, given | {name: finer})
    for others in (given, mapped(lambda x: x.flatten()[0].repeat(5), given)):
        with suppress(Invalid):
            return evaluated(sample.recipe, others | {name: number})
    return None


def arguments_of(form: Form, sample: Sample, device: str, layout: Layout) -> Arguments:
    named: Arguments = copied(sample.arguments, device, layout)
    if form.number:
        named[form.number.name] = named[form.number.name].item()
    if form.mode is Mode.OUT:
        names = forms.out_names(form.functional)
        for name, value in zip(names, sample.expected.values, strict=True):
            # A contiguous call also shows that out= is resized.
            shape = (0,) if layout is tensors.contiguous else value.shape
            named[name] = layout(value.new_full(shape, 55, device=device))
    return named
