"""Checks an op's gradients and tangents, one argument at a time.

Note [What a derivative is compared with]
Each check draws a direction v for the argument and a seed u for the results, and
compares the one number u.Jv that both modes give with the first of these that exists:
  - autograd of the `reference`, where that is not its own true derivative;
  - for a composite with no entry or with `grad_as`, autograd of its body as Python;
  - finite differences of the body, in which `grad_as` follows its proxy.
A sample at which the differences from the two sides disagree proves nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opforge.schedule.ops import PointwiseOp
from opforge.spec.diagnostics import Mistake, Span
from opforge.spec.dtypes import DType
from opforge.testing import (
    calls,
    composites,
    hints,
    references,
    reports,
    samples,
    slopes,
)
from opforge.testing.domains import Between
from opforge.testing.drafts import Profile
from opforge.testing.samples import Sample
from opforge.testing.slopes import Differences, dot
from opforge.testing.subjects import (
    Arguments,
    Failure,
    Inapplicable,
    Invalid,
    Subject,
    Typing,
    Untested,
)
from opforge.testing.tensors import leaves, mapped, moved, on_host, widened

_CLOSENESS = {
    torch.float64: 2e-5,
    torch.float32: 2e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}
# The share of a derivative's size that may be in doubt, for a sample to count.
_CLEAR = 0.03
_SEARCHED_ELEMENTS = 24


@dataclass(frozen=True)
class Truth:
    value: float
    allowance: float
    source: str
    is_true: bool = True
    """Whether finite differences of the op itself should find it too."""


@dataclass(frozen=True)
class Probe:
    """A sample, an argument, and the two vectors of the note above."""

    subject: Subject
    sample: Sample
    position: int
    direction: list[Tensor]
    seeds: list[Tensor]
    differences: Differences | None

    @property
    def name(self) -> str:
        return self.subject.op.schema.arguments[self.position].name

    @cached_property
    def closeness(self) -> float:
        every = leaves([self.sample.arguments, self.sample.expected.values])
        return max(_CLOSENESS.get(tensor.dtype, 0) for tensor in every)

    def gradient(
        self, function: Callable[[Arguments], Any], arguments: Arguments, **options: Any
    ) -> list[Tensor] | None:
        """None if autograd finds no path."""
        given = list(arguments)
        inputs = [tensor.requires_grad_() for tensor in leaves(given[self.position])]
        pairs = zip(leaves(function(given)), self.seeds, strict=True)
        live = [(y, seed.to(y)) for y, seed in pairs if y.requires_grad]
        if not live:
            return None
        outputs, seeds = zip(*live, strict=True)
        found = torch.autograd.grad(
            outputs, inputs, seeds, allow_unused=True, **options
        )
        if all(each is None for each in found):
            return None
        return [
            on_host(torch.zeros_like(x) if each is None else each)
            for x, each in zip(inputs, found, strict=True)
        ]

    def tangents(self, arguments: Arguments) -> list[Tensor]:
        given, moves = list(arguments), iter(self.direction)
        with forward_ad.dual_level():
            given[self.position] = mapped(
                lambda x: forward_ad.make_dual(x, next(moves).to(x)),
                given[self.position],
            )
            results = map(forward_ad.unpack_dual, leaves(self.subject.call(given)))
            return [
                on_host(torch.zeros_like(y) if t is None else t) for y, t in results
            ]

    @cached_property
    def of_body(self) -> Truth | None:
        subject, arguments = self.subject, self.sample.arguments
        has_proxy = hints.of(subject, self.sample.variant).has_proxy
        has_entry = subject.op in subject.library.derivatives
        if subject.is_composite and (has_proxy or not has_entry):
            body = partial(composites.run, subject)
            return self._by_autograd(body, arguments, "its body as Python", 0.0)
        if not self.differences:
            return None
        try:
            found = self.differences.along(self.position, self.direction)
        except Invalid:
            return None
        size = dot(self.seeds, found.values, True) + self._floor
        doubt = dot(self.seeds, found.doubts, True)
        if not doubt <= _CLEAR * size:
            return None
        source = "the interpreter" if has_proxy else "finite differences"
        allowance = self.closeness * size + 2 * doubt
        return Truth(dot(self.seeds, found.values), allowance, source, not has_proxy)

    @cached_property
    def truth(self) -> Truth | None:
        subject, own = self.subject, self.of_body
        if not own or not subject.op.reference or not own.is_true:
            return own
        reference = partial(references.evaluate, subject)
        wide = mapped(widened, self.sample.arguments)
        stated = self._by_autograd(reference, wide, "its reference", None)
        return stated if stated and not self._is_true_of_reference(stated) else own

    def _is_true_of_reference(self, stated: Truth) -> bool:
        """Whether the reference's own finite differences bear out its autograd."""
        wide = mapped(widened, self.sample.arguments)
        try:
            found = Differences(partial(references.evaluate, self.subject), wide).along(
                self.position, self.direction
            )
        except Invalid:
            return True
        size = dot(self.seeds, found.values, True) + self._floor
        allowance = _CLOSENESS[torch.float64] * size + 4 * dot(
            self.seeds, found.doubts, True
        )
        return not abs(dot(self.seeds, found.values) - stated.value) > allowance

    @property
    def _floor(self) -> float:
        """A formula's terms may be as large as the results, and cancel."""
        return 0.1 * dot(self.seeds, self.sample.expected.values, True)

    def _by_autograd(
        self,
        function: Callable[[Arguments], Any],
        arguments: Arguments,
        source: str,
        absent: float | None,
    ) -> Truth | None:
        try:
            found = self.gradient(function, moved(arguments, "cpu"))
        except (Invalid, RuntimeError, ValueError):
            return None
        if found is None:
            return None if absent is None else Truth(absent, 0.0, source, False)
        size = dot(self.direction, found, True) + self._floor
        value = dot(self.direction, found)
        truth = Truth(value, self.closeness * size, f"autograd of {source}", False)
        return None if math.isnan(value) else truth


@lru_cache(maxsize=128)
def probes(subject: Subject, typing: Typing) -> dict[int, list[Probe]]:
    """By the position of each argument that has a gradient at these dtypes."""
    found = samples.of(subject, typing)
    chosen = found.of(Profile.ORDINARY) + found.of(Profile.BROADCAST, Profile.SCALAR)
    chosen += found.of(Profile.TAIL)[:2]
    by_position: dict[int, list[Probe]] = {}
    for sample in chosen:
        random, seeds = Random(sample.recipe.seed), _seeds(subject, sample)
        if not any(seed.any() for seed in seeds):
            continue
        differences = None
        with suppress(Invalid):
            differences = slopes.of_body(subject, sample)
        for position in subject.differentiable:
            given = leaves(sample.arguments[position])
            if given and all(tensor.is_floating_point() for tensor in given):
                direction = [_vector(tensor, random) for tensor in given]
                probe = Probe(subject, sample, position, direction, seeds, differences)
                by_position.setdefault(position, []).append(probe)
    return by_position


def _vector(like: Tensor, random: Random) -> Tensor:
    """Of numbers that every float dtype holds exactly, and none near zero."""
    sizes = Between(32, 96).draw(like.shape, DType.i64, random).double() / 64
    return sizes * (2 * Between(0, 1).draw(like.shape, DType.i64, random) - 1)


def _seeds(subject: Subject, sample: Sample) -> list[Tensor]:
    """They are zero where a result has no derivative."""
    random, entry = Random(
        f"{sample.recipe.seed}/seeds"
    ), subject.library.derivatives.get(subject.op)
    names = [result.name for result in subject.op.schema.results]
    if any(result.is_list for result in subject.op.schema.results):
        parts = zip(names, subject.call(sample.arguments), strict=True)
        names = [name for name, part in parts for _ in leaves(part)]
    return [
        _vector(value, random)
        * value.isfinite()
        * (value.is_floating_point() and not (entry and name in entry.constant_results))
        for name, value in zip(names, sample.expected.values, strict=True)
    ]


@dataclass(frozen=True)
class _Mode:
    noun: str
    measure: Callable[[Probe, str], float]
    accepts_true: bool = False
    """Whether the true derivative will do where a reference has another."""


def _backward(probe: Probe, device: str, create_graph: bool = False) -> float:
    arguments = moved(probe.sample.arguments, device)
    what = f"the gradient of '{probe.name}' in '{probe.subject.op.name}'"
    with calls.guarded(probe.subject, what, arguments):
        found = probe.gradient(probe.subject.call, arguments, create_graph=create_graph)
    return dot(probe.direction, found) if found else 0.0


def _forward(probe: Probe, device: str) -> float:
    arguments = moved(probe.sample.arguments, device)
    what = f"the tangent of '{probe.subject.op.name}' for '{probe.name}'"
    with calls.guarded(probe.subject, what, arguments):
        return dot(probe.seeds, probe.tangents(arguments))


def check_backward(subject: Subject, typing: Typing, device: str) -> None:
    recorded = _Mode(
        "gradient under create_graph=True", partial(_backward, create_graph=True)
    )
    _check(subject, typing, device, _Mode("gradient", _backward), recorded)


def check_forward_mode(subject: Subject, typing: Typing, device: str) -> None:
    checked = subject.checked
    if not isinstance(checked, PointwiseOp) and (own := checked.derivatives):
        if not (own.is_transposable or own.tangents or own.linear_results):
            raise Inapplicable("a formula detaches its gradient")
    _check(subject, typing, device, _Mode("tangent", _forward, accepts_true=True))


def _check(subject: Subject, typing: Typing, device: str, *modes: _Mode) -> None:
    problems: list[Failure] = []
    for each in _applicable(subject, typing).values():
        try:
            for mode in modes:
                _check_argument(each, device, mode, _is_finest(subject, typing))
        except Failure as failure:
            problems.append(failure)
    if problems:
        kind = Untested if all(isinstance(p, Untested) for p in problems) else Failure
        raise kind("\n".join(map(str, problems)))


def _applicable(subject: Subject, typing: Typing) -> dict[int, list[Probe]]:
    if not (found := probes(subject, typing)):
        raise Inapplicable(f"nothing has a gradient at {typing}")
    return found


def _is_finest(subject: Subject, typing: Typing) -> bool:
    return typing.precision >= max(subject.typings[0].precision, 32)


def _check_argument(
    each: list[Probe], device: str, mode: _Mode, is_finest: bool
) -> None:
    """At a coarser dtype, rounding may take a sample across a kink, so most must agree."""
    subject, counted, wrong = each[0].subject, 0, []
    for probe in each:
        if probe.truth:
            counted += 1
            if not _holds(probe, mode, value := mode.measure(probe, device)):
                wrong.append((probe, value))
    if wrong and (is_finest or 2 * len(wrong) > counted):
        raise _failure(*wrong[0], device, mode)
    if not counted and is_finest:
        message = (
            f"no input was found at which '{subject.op.name}' is smooth in "
            f"'{each[0].name}'; state one under 'inputs'"
        )
        raise Untested(str(Mistake(subject.op.schema.span, message)))


def _holds(probe: Probe, mode: _Mode, value: float) -> bool:
    truths = [probe.truth, probe.of_body if mode.accepts_true else None]
    return any(abs(value - t.value) <= t.allowance for t in truths if t)


def _elements(probe: Probe) -> Iterator[tuple[tuple[int, ...], Probe]]:
    """The probe along one element at a time."""
    first, *rest = probe.direction
    for cell in first.nonzero()[:_SEARCHED_ELEMENTS].tolist():
        unit = torch.zeros_like(first)
        unit[tuple(cell)] = 1
        direction = [unit, *map(torch.zeros_like, rest)]
        yield tuple(cell), replace(probe, direction=direction)


def _failure(probe: Probe, value: float, device: str, mode: _Mode) -> Failure:
    subject, where, cell = probe.subject, "along a random direction", None
    for at, single in _elements(probe):
        if single.truth and not _holds(
            single, mode, own := mode.measure(single, device)
        ):
            probe, value, where = single, own, f"by {probe.name}{list(at) or ''}"
            shapes = {tensor.shape for tensor in leaves(probe.sample.arguments)}
            cell = at if len(shapes) == 1 else None
            break
    assert probe.truth
    return reports.failure(
        subject,
        f"the {mode.noun} of '{subject.op.name}' for '{probe.name}' is wrong",
        probe.sample.arguments,
        f"The derivative of a weighted sum of the results {where} is {value:.6g}, "
        f"but {probe.truth.value:.6g} by {probe.truth.source}.",
        span=_formula(probe, mode),
        cell=cell,
    )


def _formula(probe: Probe, mode: _Mode) -> Span | None:
    entry = probe.subject.library.derivatives.get(probe.subject.op)
    if entry and mode.measure is _forward and entry.tangents:
        return entry.tangents[0].text.span
    for formula in entry.gradients if entry else ():
        if any(target.name == probe.name for target in formula.targets):
            return formula.text.part(0, len(formula.text.value))
    return None


def check_gradcheck(subject: Subject, typing: Typing, device: str) -> None:
    """torch's own check, which also tries undefined gradients and a second backward."""
    checked = 0
    for each in _applicable(subject, typing).values():
        errors = [_gradcheck(probe, device) for probe in filter(_is_plain, each[:4])]
        checked += len(errors)
        if errors and all(errors):
            message = f"gradcheck of '{subject.op.name}' fails for '{each[0].name}'"
            raise Failure(f"{Mistake(subject.op.schema.span, message)}\n{errors[0]}")
    if not checked:
        raise Inapplicable("no gradient is both dense and that of the op's own values")


def _is_plain(probe: Probe) -> bool:
    """Whether differences of the compiled op are good enough to check anything by."""
    subject, arguments = probe.subject, probe.sample.arguments
    every = leaves([arguments[probe.position], probe.sample.expected.values])
    if not probe.truth or not all(seed.all() for seed in probe.seeds if seed.any()):
        return False
    if any(t.is_floating_point() and t.dtype != torch.float64 for t in every):
        return False
    try:
        compiled = Differences(lambda given: leaves(subject.call(given)), arguments)
        found = compiled.along(probe.position, probe.direction)
    except (Invalid, RuntimeError):
        return False
    gap = abs(dot(probe.seeds, found.values) - probe.truth.value)
    return gap <= probe.truth.allowance and not is_sparse(probe)


def is_sparse(probe: Probe) -> bool:
    given = moved(probe.sample.arguments, "cpu")
    inputs = [tensor.requires_grad_() for tensor in leaves(given[probe.position])]
    with calls.guarded(probe.subject, f"the gradient of '{probe.name}'", given):
        for result in leaves(probe.subject.call(given)):
            if result.requires_grad:
                result.backward(torch.ones_like(result), retain_graph=True)
    return any(x.grad is not None and x.grad.is_sparse for x in inputs)


def _gradcheck(probe: Probe, device: str) -> str:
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
