"""Compares one call of an op with its reference's, and then times both."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from opforge.bench.timing import Call, Effort, Meter, median_times
from opforge.testing.op_under_test import OpUnderTest
from opforge.testing.oracle import references
from opforge.testing.outcomes import REFUSALS, Invalid
from opforge.testing.tensors import Arguments, leaves, mapped, twin, widened

# Of the largest element, since sums are rounded in any order.
TOLERANCES = {
    torch.bfloat16: 2e-2,
    torch.float16: 4e-3,
    torch.float32: 1e-4,
    torch.float64: 1e-8,
}
# One element in so many may be off, as at a near tie.
_RARE = 10_000
_EFFORT = Effort(rounds=9, sample_seconds=5e-3, warm_up_calls=2)

_Function: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Outcome:
    title: str
    seconds: Mapping[str, float]
    """Of "ours", of a "copy" of the bytes to move, and of the peers that ran."""
    peaks: Mapping[str, int]
    notes: list[str]

    def speedup(self, *peers: str) -> float | None:
        """Over the fastest of them."""
        times = [self.seconds[peer] for peer in peers if peer in self.seconds]
        return min(times) / self.seconds["ours"] if times else None


@dataclass(frozen=True)
class Contest:
    subject: OpUnderTest
    arguments: Arguments
    device: str
    meter: Meter
    compiles: bool
    has_true_gradients: bool

    def run(self) -> Iterator[Outcome]:
        yield self._measure("forward", [])
        if names := self.subject.with_gradients(self.arguments):
            with torch.no_grad():
                results = leaves(self._ours(**self._own([])))
            if any(result.is_floating_point() for result in results):
                yield self._measure("with backward", names)

    def _own(self, names: list[str]) -> Arguments:
        """The arguments, with gradients for some, and copies of the written ones."""
        given = self.arguments
        return {
            **given,
            **{n: mapped(twin, given[n]) for n in self.subject.written},
            **{
                n: mapped(lambda x: x.detach().requires_grad_(), given[n])
                for n in names
            },
        }

    @property
    def _ours(self) -> _Function:
        overload: _Function = self.subject.overload(self.subject.op.public.schema)
        return overload

    def _reference(self) -> _Function:
        """It writes in place, as the op does."""
        function, names = (
            references.function(self.subject, self.arguments),
            self.subject.written,
        )

        def call(**arguments: Any) -> Any:
            value, written = function(**arguments)
            for name, new in zip(names, written, strict=True):
                if new is not arguments[name]:
                    arguments[name].copy_(new)
            return value

        return call

    def _measure(self, title: str, names: list[str]) -> Outcome:
        ours = _Side(self, self._ours, self._own(names), names)
        notes: list[str] = []
        try:
            results = ours.results()
        except REFUSALS as error:
            raise Invalid(_first_line(error)) from None
        moved = self._moved(ours, results)
        calls: dict[str, Call] = {"ours": ours}
        if self.subject.op.reference:
            try:
                calls |= self._peers(ours, results, notes)
            except Invalid as invalid:
                if not names:
                    raise
                notes.append(str(invalid))
        source = torch.ones(moved // 2, dtype=torch.uint8, device=self.device)
        target = torch.empty_like(source)
        seconds = median_times(
            self.meter, calls | {"copy": lambda: target.copy_(source)}, _EFFORT
        )
        peaks = {name: self.meter.peak_bytes(call) for name, call in calls.items()}
        return Outcome(title, seconds, peaks, notes)

    def _moved(self, ours: _Side, results: list[Tensor]) -> int:
        """Each tensor once, but for a written one only what changes, twice."""
        written = leaves([ours.arguments[name] for name in self.subject.written])
        before = leaves([self.arguments[name] for name in self.subject.written])
        every = [*leaves(ours.arguments), *results, *ours.seeds.values()]
        whole = (x for x in every if not any(x is each for each in written))
        pairs = zip(written, before, strict=True)
        changed = (int((a != b).count_nonzero()) * a.itemsize for a, b in pairs)
        return sum(x.numel() * x.itemsize for x in whole) + 2 * sum(changed)

    def _peers(
        self, ours: _Side, results: list[Tensor], notes: list[str]
    ) -> dict[str, Call]:
        def side(function: _Function, arguments: Arguments) -> _Side:
            return _Side(self, function, arguments, ours.names, ours.seeds, True)

        state = _generator_state(self.device)
        try:
            eager = side(reference := self._reference(), self._own(ours.names))
            expected = eager.results()
        except Exception as error:
            raise Invalid(f"its reference raises {_first_line(error)}") from None
        if not state.equal(_generator_state(self.device)):
            notes.append("the reference draws random numbers, so nothing is compared")
        elif ours.names and not self.has_true_gradients:
            notes.append("the gradients follow a proxy, so they are not compared")
        elif found := self._difference(ours.names, results, expected):
            # The reference's own rounding may be to blame.
            try:
                wide = side(reference, widened(self._own(ours.names))).results()
            except Exception:
                raise Mismatch(found) from None
            if self._difference(ours.names, results, wide):
                raise Mismatch(found)
        if not self.compiles:
            return {"eager": eager}
        torch.compiler.reset()
        compiled = side(torch.compile(reference, dynamic=False), self._own(ours.names))
        try:
            compiled.results()
        except Exception as error:
            notes.append(f"torch.compile raises {_first_line(error)}")
            return {"eager": eager}
        return {"eager": eager, "compiled": compiled}

    def _difference(
        self, names: list[str], results: list[Tensor], expected: list[Tensor]
    ) -> str | None:
        shapes = [[list(x.shape) for x in each] for each in (results, expected)]
        if shapes[0] != shapes[1]:
            return "the shapes are {}, and its reference's {}".format(*shapes)
        dtypes = {x.dtype for x in leaves([self.arguments, results])}
        tolerance = max(TOLERANCES.get(dtype, 0) for dtype in dtypes)
        gradients = [n for n in names for _ in leaves(self.arguments[n])]
        first = len(results) - len(gradients)
        for at, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            if (
                wrong := _count_wrong(result, wanted, tolerance)
            ) > result.numel() // _RARE:
                name = (
                    f"result {at}"
                    if at < first
                    else f"the gradient of {gradients[at - first]}"
                )
                share = f"{wrong:,} of {result.numel():,} elements"
                return f"{name} differs from its reference in {share}"
        return None


class Mismatch(Exception):
    """The op and its reference do not compute one thing."""


class _Side:
    """A call that can be repeated, with its backward if some arguments are named."""

    def __init__(
        self,
        contest: Contest,
        function: _Function,
        arguments: Arguments,
        names: list[str],
        seeds: dict[int, Tensor] | None = None,
        is_reference: bool = False,
    ) -> None:
        self.arguments, self.names, self.seeds = arguments, names, seeds or {}
        self._subject, self._function = contest.subject, function
        self._inputs = leaves([arguments[name] for name in names])
        # A reference need not name a device for the tensors that it makes.
        is_placed = is_reference and contest.device != "cpu"
        self._place = torch.device(contest.device) if is_placed else nullcontext()

    def __call__(self) -> tuple[Any, tuple[Tensor, ...]]:
        with self._place:
            value = self._function(**self.arguments)
        if not self._inputs:
            return value, ()
        results = [value] if isinstance(value, Tensor) else leaves(value)
        if not self.seeds:
            found = ((at, y) for at, y in enumerate(results) if y.requires_grad)
            self.seeds = {at: torch.randn_like(y) for at, y in found}
        used = [at for at in self.seeds if results[at].requires_grad]
        ys, seeds = [results[at] for at in used], [self.seeds[at] for at in used]
        return value, torch.autograd.grad(
            ys, self._inputs, seeds, materialize_grads=True
        )

    def results(self) -> list[Tensor]:
        """Of one call: the new results, the written arguments, and the gradients."""
        value, gradients = self()
        written = [self.arguments[name] for name in self._subject.written]
        return [*references.results(self._subject, value, written), *gradients]


def _count_wrong(result: Tensor, wanted: Tensor, tolerance: float) -> int:
    result, wanted = result.detach().to_dense(), wanted.detach().to_dense()
    if not result.is_floating_point() or not result.numel():
        return int((result != wanted).count_nonzero())
    ulp = torch.finfo(result.dtype).eps
    wide = torch.float64 if result.dtype == torch.float64 else torch.float32
    result, wanted = result.to(wide), wanted.to(wide)
    slack = tolerance * float(wanted.nan_to_num(0, 0, 0).abs().max())
    return int((~result.isclose(wanted, ulp, slack, equal_nan=True)).count_nonzero())


def _generator_state(device: str) -> Tensor:
    return torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state()


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]
