"""Checks an op's gradients and tangents, one argument at a time.

See Note [What a derivative is compared with].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from opforge.compiled import PointwiseOp
from opforge.spec.diagnostics import Span
from opforge.testing.checks import calls, reports
from opforge.testing.checks.directional_derivatives import (
    DirectionalDerivative,
    derivatives_to_check,
)
from opforge.testing.checks.ties import derivatives_at_ties
from opforge.testing.op_under_test import (
    Failure,
    Inapplicable,
    Invalid,
    OpUnderTest,
    Typing,
    Untested,
)
from opforge.testing.oracle.differences import Differences, dot
from opforge.testing.tensors import leaves, mapped, moved, transposed

_SEARCHED_ELEMENTS = 24


@dataclass(frozen=True)
class _Mode:
    noun: str
    measure: Callable[[DirectionalDerivative, str], float]
    is_forward: bool = False


def _backward(
    probe: DirectionalDerivative,
    device: str,
    create_graph: bool = False,
    is_joint: bool = False,
) -> float:
    subject, others = probe.subject, list[int]()
    layout = transposed if is_joint and not subject.is_composite else None
    arguments = moved(probe.sample.arguments, device, layout)
    if is_joint:
        siblings = (replace(probe, position=at) for at in subject.differentiable)
        others = [
            each.position
            for each in siblings
            if each.position != probe.position and each.is_dense is not None
        ]
    what = f"the gradient of '{probe.name}' in '{subject.op.name}'"
    with calls.guarded(subject, what, arguments):
        found = probe.gradient(subject.call, arguments, others, create_graph)
    return dot(probe.direction, found) if found else 0.0


def _forward(probe: DirectionalDerivative, device: str) -> float:
    arguments = moved(probe.sample.arguments, device)
    what = f"the tangent of '{probe.subject.op.name}' for '{probe.name}'"
    with calls.guarded(probe.subject, what, arguments):
        return dot(probe.seeds, probe.tangents(probe.subject.call, arguments))


def check_backward(subject: OpUnderTest, typing: Typing, device: str) -> None:
    modes = (
        _Mode("gradient", _backward),
        _Mode("gradient, beside the others,", partial(_backward, is_joint=True)),
        _Mode("gradient under create_graph", partial(_backward, create_graph=True)),
    )
    _check(subject, typing, device, *modes)


def check_forward_mode(subject: OpUnderTest, typing: Typing, device: str) -> None:
    checked = subject.checked
    own = None if isinstance(checked, PointwiseOp) else checked.derivatives
    if own and not (own.is_transposable or own.tangents or own.linear_results):
        raise Inapplicable("a formula detaches its gradient")
    _check(subject, typing, device, _Mode("tangent", _forward, is_forward=True))


def _check(subject: OpUnderTest, typing: Typing, device: str, *modes: _Mode) -> None:
    problems: list[Failure] = []
    is_finest = _is_finest(subject, typing)
    for position, each in _applicable(subject, typing).items():
        tied = (
            derivatives_at_ties(subject, typing).get(position, []) if is_finest else []
        )
        try:
            for mode in modes:
                _check_argument(each + tied, device, mode, is_finest)
        except Failure as failure:
            problems.append(failure)
    if problems:
        kind = Untested if all(isinstance(p, Untested) for p in problems) else Failure
        raise kind("\n".join(map(str, problems)))


def _applicable(
    subject: OpUnderTest, typing: Typing
) -> dict[int, list[DirectionalDerivative]]:
    if not (found := derivatives_to_check(subject, typing)):
        raise Inapplicable(f"nothing has a gradient at {typing}")
    return found


def _is_finest(subject: OpUnderTest, typing: Typing) -> bool:
    return typing.precision >= max(subject.typings[0].precision, 32)


def _check_argument(
    each: list[DirectionalDerivative], device: str, mode: _Mode, is_finest: bool
) -> None:
    """At a coarser dtype, rounding may take a sample across a kink, so most decide."""
    subject, counted, wrong = each[0].subject, 0, []
    for probe in each:
        if not probe.truth or (mode.is_forward and not probe.forward_truth):
            continue
        value = mode.measure(probe, device)
        if not math.isnan(value) and not _holds(probe, mode, value):
            probe = probe.without_kinks()
            value = mode.measure(probe, device)
        if not _is_informative(probe, value):
            continue
        counted += 1
        wrong += [] if _holds(probe, mode, value) else [(probe, value)]
        if wrong and is_finest:
            break
    if wrong and (is_finest or 2 * len(wrong) > counted):
        raise _failure(*wrong[0], device, mode)
    if not counted and mode.is_forward and any(probe.truth for probe in each):
        raise Inapplicable("something that the body calls has no forward mode")
    if not counted and is_finest:
        message = (
            f"no input was found at which '{subject.op.name}' is smooth in "
            f"'{each[0].name}'; state one under 'inputs'"
        )
        raise Untested.at(subject.op.schema.span, message)


def _is_informative(probe: DirectionalDerivative, value: float) -> bool:
    if math.isnan(value):
        return not probe.may_be_nan
    return bool(probe.truth) and any(seed.any() for seed in probe.seeds)


def _holds(probe: DirectionalDerivative, mode: _Mode, value: float) -> bool:
    truths = [probe.truth, probe.forward_truth if mode.is_forward else None]
    return any(truth.admits(value) for truth in truths if truth)


def _elements(
    probe: DirectionalDerivative,
) -> Iterator[tuple[tuple[int, ...], DirectionalDerivative]]:
    """The derivative along one element at a time."""
    first, *rest = probe.direction
    for index in first.nonzero()[:_SEARCHED_ELEMENTS].tolist():
        unit = torch.zeros_like(first)
        unit[tuple(index)] = 1
        direction = [unit, *map(torch.zeros_like, rest)]
        yield tuple(index), replace(probe, direction=direction)


def _failure(
    probe: DirectionalDerivative, value: float, device: str, mode: _Mode
) -> Failure:
    subject, where, index = probe.subject, "along a random direction", None
    for at, single in _elements(probe):
        if single.truth and not _holds(
            single, mode, own := mode.measure(single, device)
        ):
            probe, value, where = (single, own, f"by {probe.name}{list(at) or ''}")
            shapes = {tensor.shape for tensor in leaves(probe.sample.arguments)}
            index = at if len(shapes) == 1 else None
            break
    assert probe.truth
    unseeded = ", with no weight on some," * any(not s.all() for s in probe.seeds)
    truth = probe.truth
    return reports.failure(
        subject,
        f"the {mode.noun} of '{subject.op.name}' for '{probe.name}' is wrong",
        probe.sample.arguments,
        f"The derivative of a weighted sum of the results{unseeded} {where} "
        f"is {value:.6g}, but {truth.value:.6g} by {truth.source}.",
        span=_formula(probe, mode),
        index=index,
    )


def _formula(probe: DirectionalDerivative, mode: _Mode) -> Span | None:
    entry = probe.subject.library.entry(probe.subject.op)
    if mode.is_forward and entry.tangents:
        return entry.tangents[0].text.span
    for formula in entry.gradients:
        if any(target.name == probe.name for target in formula.targets):
            return formula.text.part(0, len(formula.text.value))
    return None


def check_gradcheck(subject: OpUnderTest, typing: Typing, device: str) -> None:
    """torch's own check, which also tries undefined gradients and a second backward."""
    checked = 0
    for each in _applicable(subject, typing).values():
        errors = [_gradcheck(probe, device) for probe in filter(_is_plain, each[:4])]
        checked += len(errors)
        if errors and all(errors):
            message = f"gradcheck of '{subject.op.name}' fails for '{each[0].name}'"
            raise Failure.at(subject.op.schema.span, message, errors[0])
    if not checked:
        raise Inapplicable("no gradient is both dense and that of the op's own values")


def _is_plain(probe: DirectionalDerivative) -> bool:
    """Whether differences of the compiled op are good enough to check anything by."""
    subject, arguments = probe.subject, probe.sample.arguments
    every = leaves([arguments[probe.position], probe.sample.expected.values])
    if not probe.truth or not all(seed.all() for seed in probe.seeds if seed.any()):
        return False
    if any(t.is_floating_point() and t.dtype != torch.float64 for t in every):
        return False
    try:
        compiled = Differences(lambda given: leaves(subject.call(given)), arguments)
        found = compiled.along({probe.position: probe.direction})
    except (Invalid, RuntimeError):
        return False
    return probe.truth.admits(dot(probe.seeds, found.values)) and bool(probe.is_dense)


def _gradcheck(probe: DirectionalDerivative, device: str) -> str:
    """What torch finds wrong."""
    given = moved(probe.sample.arguments, device)

    def function(*inputs: Tensor) -> tuple[Tensor, ...]:
        fresh, arguments = iter(inputs), list(given)
        arguments[probe.position] = mapped(lambda _: next(fresh), given[probe.position])
        pairs = zip(leaves(probe.subject.call(arguments)), probe.seeds, strict=True)
        return tuple(result for result, seed in pairs if seed.any())

    inputs = tuple(x.requires_grad_() for x in leaves(given[probe.position]))
    try:
        torch.autograd.gradcheck(function, inputs, fast_mode=True, nondet_tol=1e-9)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return ""
