"""Works out which results can differ between two runs, from the plans and the calls.

Four things can cause that: float atomics in a plan, a hand-written kernel, a torch
function that is not known to be reproducible, and the state of a random generator. Each
spreads to every pass of every op that runs it.

The same graph carries what `batch_invariance` has found of each kernel.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.frontend.composite.context import Program
from opforge.frontend.composite.records import Determinism
from opforge.graphs import reachable
from opforge.ir.builtins import Target
from opforge.properties.batch_invariance import invariant_sizes
from opforge.spec.declarations import Op

DEVICES = {"cpu": Target.SIMD, "cuda": Target.CUDA}


class Pass(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    HIGHER = "higher"
    """Every other derivative: gradients of gradients, and forward mode."""


class Source(Enum):
    ATOMICS = auto()
    HANDWRITTEN = auto()
    TORCH = auto()
    GENERATOR = auto()


@dataclass(frozen=True)
class Cause:
    source: Source
    name: str
    """The torch function, or the op that has the kernel."""
    device: str


@dataclass(frozen=True)
class Step:
    """One pass of the op with this full name."""

    op: str
    which: Pass


@dataclass(frozen=True)
class Invariance:
    """The sizes along which a pass is batch invariant."""

    device: str
    sizes: tuple[str, ...]


_Node: TypeAlias = Step | Cause | Invariance
Calls: TypeAlias = tuple[Step, list[_Node]]
"""A step, and what it runs directly."""


class CallGraph:
    def __init__(self, calls: Iterable[Calls]) -> None:
        self._calls: dict[_Node, list[_Node]] = dict(calls)

    def steps(self, op: str, which: Pass) -> list[Step]:
        """The pass itself, and all that it may run."""
        return [each for each in self._reached(op, which) if isinstance(each, Step)]

    def causes(self, op: str, which: Pass) -> frozenset[Cause]:
        """What can make the pass vary."""
        return frozenset(c for c in self._reached(op, which) if isinstance(c, Cause))

    def invariant_sizes(self, op: str, which: Pass, device: str) -> list[str]:
        """Those along which the pass of a shaped kernel is batch invariant."""
        causes = self.causes(op, Pass.FORWARD)
        # A row's random numbers follow from its place in the batch.
        if any(c.device == device and c.source is not Source.ATOMICS for c in causes):
            return []
        own = (n for n in self._calls[Step(op, which)] if isinstance(n, Invariance))
        return [size for each in own if each.device == device for size in each.sizes]

    def _reached(self, op: str, which: Pass) -> Iterable[_Node]:
        roots: list[_Node] = [Step(op, which)]
        return reachable(roots, self._calls.get)


def calls(ops: Iterable[CheckedOp]) -> list[Calls]:
    ops = list(ops)
    shaped = {each.op.name: each for each in ops if isinstance(each, ShapedOp)}
    return [
        (Step(each.op.name, which), [*_runs(each, which), *_rows(each, which, shaped)])
        for each in ops
        for which in Pass
    ]


def _rows(
    checked: CheckedOp, which: Pass, shaped: Mapping[str, ShapedOp]
) -> Iterator[Invariance]:
    """Of a backward, only the kernels that are derived are known to keep rows apart."""
    if not isinstance(checked, ShapedOp) or which is Pass.HIGHER:
        return
    kernels = [checked]
    if which is Pass.BACKWARD:
        formulas = checked.derivatives.gradients if checked.derivatives else ()
        called = dict.fromkeys(op for each in formulas for op in each.program.uses.ops)
        functions = {f.name for each in formulas for f in each.program.uses.functions}
        if functions - {"hollow"} or not all(_extends(op, checked.op) for op in called):
            return
        kernels += (shaped[op.name] for op in called)
    for device, target in DEVICES.items():
        yield Invariance(device, invariant_sizes(checked, kernels, target))


def _extends(callee: Op, op: Op) -> bool:
    """Whether it is derived from the op's body, and takes the op's arguments first."""
    own, given = ([a.name for a in each.schema.arguments] for each in (op, callee))
    return callee.body is op.body and given[: len(own)] == own


def _runs(checked: CheckedOp, which: Pass) -> Iterator[Step | Cause]:
    name, foreign = checked.op.schema.name, [k.device for k in checked.op.handwritten]
    if which is Pass.FORWARD:
        yield from (Cause(Source.HANDWRITTEN, name, device) for device in foreign)
    if which is Pass.FORWARD and checked.op.unkeyed:  # Its derivatives reuse the key.
        yield from (Cause(Source.GENERATOR, name, device) for device in DEVICES)
    if isinstance(checked, PointwiseOp):
        return
    derivatives = checked.derivatives
    if which is Pass.HIGHER:
        yield Step(checked.op.name, Pass.BACKWARD)
    if isinstance(checked, CompositeOp) and (which is Pass.FORWARD or not derivatives):
        yield from _called_by([checked.body], which)
    elif isinstance(checked, ShapedOp) and which is Pass.FORWARD:
        for device, target in DEVICES.items():
            launches = (plan.launches[target] for plan in checked.plans.values())
            if device not in foreign and any(each.can_vary for each in launches):
                yield Cause(Source.ATOMICS, name, device)
    elif derivatives and which is Pass.BACKWARD:
        yield from _called_by((f.program for f in derivatives.gradients), Pass.FORWARD)
    elif derivatives:
        formulas = [f.program for f in derivatives.gradients + derivatives.tangents]
        yield from _called_by(formulas, Pass.FORWARD)
        yield from _called_by(formulas, Pass.HIGHER)
        if derivatives.linear_results:
            yield Step(checked.op.name, Pass.FORWARD)


def _called_by(programs: Iterable[Program], which: Pass) -> Iterator[Step | Cause]:
    trusted = {Determinism.REPRODUCIBLE}
    if which is Pass.FORWARD:
        trusted.add(Determinism.FORWARD_ONLY)
    for program in programs:
        yield from (Step(op.name, which) for op in program.uses.ops)
        for function in program.uses.functions:
            if function.determinism not in trusted:
                name = f"torch.{function.name}"
                yield from (Cause(Source.TORCH, name, device) for device in DEVICES)
