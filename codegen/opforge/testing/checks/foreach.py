"""Checks the forms over lists, whose members are samples of the op itself."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice

from opforge.spec import forms
from opforge.spec.forms import Form
from opforge.testing.checks import reports, values
from opforge.testing.checks.forms import (
    COMPILING,
    PROFILES,
    QUICK,
    arguments_of,
    opcheck,
    suited,
)
from opforge.testing.generate import samples
from opforge.testing.generate.arguments import Profile
from opforge.testing.generate.search import Sample, evaluated
from opforge.testing.op_under_test import Typing
from opforge.testing.outcomes import Inapplicable, Invalid
from opforge.testing.tensors import LAYOUTS, Arguments, contiguous, leaves

# More than one launch has room for.
_MEMBERS = 150
# Around the width of a vector, and enough for several blocks.
_LENGTHS = (1, 7, 64, 8195)


def check_foreach(typing: Typing, device: str) -> None:
    found = samples.of(typing).of(*PROFILES, Profile.BROADCAST)
    every, checked = forms.foreach_forms(typing.subject.op), 0
    for form in every:
        assert form.member
        fitting = list(suited(form.member, found))
        models = {each.recipe.variant: each for each in reversed(fitting)}
        for model in models.values():
            members = _members(form.member, model, fitting)
            _check(form, list(islice(cycle(members), _MEMBERS)), device)
            checked += 1
        if fitting and typing is samples.first_typing(typing.subject):
            named = _arguments(form, fitting[:1] * 2, device)
            opcheck(
                form, fitting[0], named, *QUICK, *[COMPILING] * fitting[0].is_finite
            )
    if not checked:
        raise Inapplicable(f"at {typing}, no sample suits a form over lists")


def _members(member: Form, model: Sample, others: Sequence[Sample]) -> list[Sample]:
    """Valid calls of many shapes, which share the model's scalars."""
    subject, number = model.subject, member.number and member.number.name
    own = [name for name in subject.tensors if name != number]
    found = [model]
    for other in (
        each for each in others if each.recipe.variant is model.recipe.variant
    ):
        with suppress(Invalid):
            tensors = {name: other.arguments[name] for name in own}
            found.append(evaluated(other.recipe, model.arguments | tensors))
    if not number and model.expected.values[0].numel():
        found += (samples.repeated(model, length) for length in _LENGTHS)
    return found


def _arguments(form: Form, members: Sequence[Sample], device: str) -> Arguments:
    assert form.member
    layouts = cycle((*LAYOUTS, *[contiguous] * (len(LAYOUTS) + 5)))
    calls = [arguments_of(form.member, m, device, next(layouts)) for m in members]
    return calls[0] | {
        each.name: leaves([call[each.name] for call in calls])
        for each in form.schema.tensors
    }


def _check(form: Form, members: Sequence[Sample], device: str) -> None:
    subject, name = members[0].subject, form.schema.full_name
    named = _arguments(form, members, device)
    with reports.guarded(subject, named, f"'{name}'"):
        results = leaves(subject.overload(form.schema)(**named))
    results += leaves([named[each.name] for each in form.schema.written])
    for at, member in enumerate(members):
        own, place = results[at :: len(members)], f"at index {at} of the lists"
        values.agrees(member, member.arguments, own, place, name)
