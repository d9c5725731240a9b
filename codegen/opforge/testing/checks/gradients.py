"""Checks an op's gradients and tangents, one argument at a time.

See Note [What a derivative is compared with].
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from opforge.compiled import PointwiseOp
from opforge.spec.diagnostics import Span
from opforge.testing import autograd, tensors
from opforge.testing.checks import reports
from opforge.testing.generate import directions
from opforge.testing.generate.search import Sample
from opforge.testing.op_under_test import Typing
from opforge.testing.oracle.derivatives import DirectionalDerivative
from opforge.testing.oracle.differences import Differences
from opforge.testing.outcomes import REFUSALS, Failure, Inapplicable, Untested
from opforge.testing.tensors import copied, leaves, mapped, with_leaves

_SEARCHED_ELEMENTS = 24


@dataclass(frozen=True)
class _Mode:
    """One way to have autograd compute u.Jv."""

    noun: str
    is_forward: bool = False
    is_joint: bool = False
    records: bool = False

    def measure(self, probe: DirectionalDerivative, device: str) -> float:
        sample, subject, name = probe.sample, probe.sample.subject, probe.name
        is_turned = self.is_joint and not subject.is_composite
        layout = tensors.transposed if is_turned else tensors.contiguous
        given = copied(sample.arguments, device, layout)
        if self.is_forward:
            what = f"the tangent of '{subject.op.name}' for '{name}'"
            with reports.guarded(subject, given, what):
                return probe.forward(subject.call, given).value
        others = subject.with_gradients(given) if self.is_joint else []
        others = [n for n in others if n != name and is_dense(sample, n) is not None]
        what = f"the gradient of '{name}' in '{subject.op.name}'"
        with reports.guarded(subject, given, what):
            found = probe.reverse(
                subject.call, given, *others, create_graph=self.records
            )
        return found.value if found else 0.0

    def admits(self, probe: DirectionalDerivative, value: float) -> bool:
        tangent = probe.expected_tangent if self.is_forward else None
        return any(each.admits(value) for each in (probe.expected, tangent) if each)


@lru_cache(maxsize=256)
def is_dense(sample: Sample, name: str) -> bool | None:
    """Of the op's own gradient for an argument. None if the backward raises."""
    subject, seeds = sample.subject, directions.seeds_of(sample)
    try:
        _, found = autograd.vjp(subject.call, copied(sample.arguments), [name], seeds)
    except REFUSALS:
        return None
    return not any(gradient.is_sparse for gradient in leaves(found))


def runs(probe: DirectionalDerivative) -> bool:
    """Whether the op's backward is meant to run at the sample, and does."""
    return bool(probe.expected) and is_dense(probe.sample, probe.name) is not None


def check_backward(typing: Typing, device: str) -> None:
    joint = _Mode("gradient, beside the others,", is_joint=True)
    recorded = _Mode("gradient under create_graph", records=True)
    _check(typing, device, _Mode("gradient"), joint, recorded)


def check_forward_mode(typing: Typing, device: str) -> None:
    checked = typing.subject.checked
    own = None if isinstance(checked, PointwiseOp) else checked.derivatives
    if own and not (own.is_transposable or own.tangents or own.linear_results):
        raise Inapplicable("a formula detaches its gradient")
    _check(typing, device, _Mode("tangent", is_forward=True))


def _probes(typing: Typing) -> dict[str, list[DirectionalDerivative]]:
    if not (found := directions.at_samples(typing)):
        raise Inapplicable(f"nothing has a gradient at {typing}")
    return found


def _check(typing: Typing, device: str, *modes: _Mode) -> None:
    problems: list[Failure] = []
    is_finest = typing.precision >= max(typing.subject.typings[0].precision, 32)
    for name, each in _probes(typing).items():
        tied = directions.at_ties(typing).get(name, []) if is_finest else []
        try:
            for mode in modes:
                _check_argument(each + tied, device, mode, is_finest)
        except Failure as failure:
            problems.append(failure)
    if problems:
        kind = Untested if all(isinstance(p, Untested) for p in problems) else Failure
        raise kind("\n".join(map(str, problems)))


def _check_argument(
    each: list[DirectionalDerivative], device: str, mode: _Mode, is_finest: bool
) -> None:
    """At a coarser dtype, rounding may take a sample across a kink, so most decide."""
    op, counted, wrong = each[0].sample.subject.op, 0, []
    for probe in each:
        if not probe.expected or (mode.is_forward and not probe.expected_tangent):
            continue
        value = mode.measure(probe, device)
        if not math.isnan(value) and not mode.admits(probe, value):
            probe = directions.without_kinks(probe)
            value = mode.measure(probe, device)
        is_seeded = probe.expected and any(seed.any() for seed in probe.seeds)
        counts = not probe.may_be_nan if math.isnan(value) else is_seeded
        if counts:
            counted += 1
            wrong += [] if mode.admits(probe, value) else [(probe, value)]
        if wrong and is_finest:
            break
    if wrong and (is_finest or 2 * len(wrong) > counted):
        raise _failure(*wrong[0], device, mode)
    if not counted and mode.is_forward and any(probe.expected for probe in each):
        raise Inapplicable("something that the body calls has no forward mode")
    if not counted and is_finest:
        where = f"at which '{op.name}' is smooth in '{each[0].name}'"
        message = f"no input was found {where}; state one under 'inputs'"
        raise Untested.at(op.schema.span, message)


def _failure(
    probe: DirectionalDerivative, value: float, device: str, mode: _Mode
) -> Failure:
    """It names one element of the argument, if the derivative by one is wrong."""
    subject, given, name = probe.sample.subject, probe.sample.arguments, probe.name
    where, index = "along a random direction", None
    for at in leaves(probe.direction)[0].nonzero()[:_SEARCHED_ELEMENTS].tolist():
        single = replace(probe, direction=mapped(torch.zeros_like, probe.direction))
        leaves(single.direction)[0][tuple(at)] = 1
        own = mode.measure(single, device)
        if single.expected and not mode.admits(single, own):
            probe, value, where = single, own, f"by {name}{at or ''}"
            index = tuple(at) if len({x.shape for x in leaves(given)}) == 1 else None
            break
    assert probe.expected
    unseeded = ", with no weight on some," * any(not s.all() for s in probe.seeds)
    message = f"the {mode.noun} of '{subject.op.name}' for '{name}' is wrong"
    text = (
        f"The derivative of a weighted sum of the results{unseeded} {where} "
        f"is {value:.6g}, but {probe.expected.value:.6g} by {probe.expected.source}."
    )
    span = _formula(probe, mode)
    return reports.failure(subject, message, given, text, span=span, index=index)


def _formula(probe: DirectionalDerivative, mode: _Mode) -> Span | None:
    entry = probe.sample.subject.library.entry(probe.sample.subject.op)
    if mode.is_forward and entry.tangents:
        return entry.tangents[0].text.span
    for formula in entry.gradients:
        if any(target.name == probe.name for target in formula.targets):
            return formula.text.part(0, len(formula.text.value))
    return None


def check_gradcheck(typing: Typing, device: str) -> None:
    """torch's own check, which also tries undefined gradients and a second backward."""
    op, checked = typing.subject.op, 0
    for name, each in _probes(typing).items():
        errors = [_gradcheck(probe, device) for probe in filter(_is_plain, each[:4])]
        checked += len(errors)
        if errors and all(errors):
            message = f"gradcheck of '{op.name}' fails for '{name}'"
            raise Failure.at(op.schema.span, message, errors[0])
    if not checked:
        raise Inapplicable("no gradient is both dense and that of the op's own values")


def _is_plain(probe: DirectionalDerivative) -> bool:
    """Whether differences of the compiled op are good enough to check anything by."""
    sample = probe.sample
    every = leaves([sample.arguments[probe.name], sample.expected.values])
    if not probe.expected or not all(seed.all() for seed in probe.seeds if seed.any()):
        return False
    if any(t.is_floating_point() and t.dtype != torch.float64 for t in every):
        return False
    try:
        found = probe.differenced(Differences(sample.subject.call, sample.arguments))
    except REFUSALS:
        return False
    return probe.expected.admits(found.value) and bool(is_dense(sample, probe.name))


def _gradcheck(probe: DirectionalDerivative, device: str) -> str:
    """What torch finds wrong."""
    given, call = copied(probe.sample.arguments, device), probe.sample.subject.call
    inputs = tuple(x.requires_grad_() for x in leaves(given[probe.name]))
    first = call(given)
    seeded = [at for at, seed in enumerate(probe.seeds) if seed.any()]
    # The fast mode mixes the results up, unless those that need no gradient come last.
    seeded.sort(key=lambda at: not first[at].requires_grad)

    def function(*inputs: Tensor) -> tuple[Tensor, ...]:
        results = call(given | {probe.name: with_leaves(probe.direction, inputs)})
        return tuple(results[at] for at in seeded)

    try:
        torch.autograd.gradcheck(function, inputs, fast_mode=True, nondet_tol=1e-9)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return ""
