"""Works out which results can differ between two runs, from the plans and the calls.

Three things can cause that: float atomics in a plan, a hand-written kernel, and a torch
function that is not known to be reproducible. Each spreads to every pass of every op
that runs it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.frontend.composite.context import Program
from opforge.frontend.composite.records import Determinism
from opforge.ir.builtins import Target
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


@dataclass(frozen=True)
class Cause:
    source: Source
    name: str
    """The torch function, or the op that has the kernel."""
    device: str


Step: TypeAlias = tuple[Op, Pass]
Causes: TypeAlias = Mapping[Step, frozenset[Cause]]


def causes(ops: Sequence[CheckedOp]) -> Causes:
    """What can make each pass of each op vary."""
    users: dict[Step | Cause, list[Step]] = defaultdict(list)
    found: dict[Step, set[Cause]] = {}
    for checked in ops:
        for which in Pass:
            found[checked.op, which] = set()
            for used in _runs(checked, which):
                users[used].append((checked.op, which))
    for cause in [used for used in users if isinstance(used, Cause)]:
        pending = list(users[cause])
        while pending:
            if cause not in found[step := pending.pop()]:
                found[step].add(cause)
                pending += users[step]
    return {step: frozenset(each) for step, each in found.items()}


def _runs(checked: CheckedOp, which: Pass) -> Iterator[Step | Cause]:
    """What one pass of an op runs directly."""
    name, foreign = checked.op.schema.name, {k.device for k in checked.op.handwritten}
    if which is Pass.FORWARD:
        yield from (Cause(Source.HANDWRITTEN, name, device) for device in foreign)
    if isinstance(checked, PointwiseOp):
        return
    derivatives = checked.derivatives
    if which is Pass.HIGHER:
        yield checked.op, Pass.BACKWARD
    if isinstance(checked, CompositeOp) and (which is Pass.FORWARD or not derivatives):
        yield from _calls([checked.body], which)
    elif isinstance(checked, ShapedOp) and which is Pass.FORWARD:
        for device in DEVICES.keys() - foreign:
            launches = (p.launches[DEVICES[device]] for p in checked.plans.values())
            if any(each.can_vary for each in launches):
                yield Cause(Source.ATOMICS, name, device)
    elif derivatives and which is Pass.BACKWARD:
        yield from _calls((f.program for f in derivatives.gradients), Pass.FORWARD)
    elif derivatives:
        formulas = [f.program for f in derivatives.gradients + derivatives.tangents]
        yield from _calls(formulas, Pass.FORWARD)
        yield from _calls(formulas, Pass.HIGHER)
        if derivatives.linear_results:
            yield checked.op, Pass.FORWARD


def _calls(programs: Iterable[Program], which: Pass) -> Iterator[Step | Cause]:
    trusted = {Determinism.REPRODUCIBLE}
    if which is Pass.FORWARD:
        trusted.add(Determinism.FORWARD_ONLY)
    for program in programs:
        yield from ((op, which) for op in program.uses.ops)
        for function in program.uses.functions:
            if function.determinism not in trusted:
                name = f"torch.{function.name}"
                yield from (Cause(Source.TORCH, name, device) for device in DEVICES)
