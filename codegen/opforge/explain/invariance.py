"""Says along which sizes an op is batch invariant."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp
from opforge.emit import verdicts
from opforge.frontend.composite import table, types
from opforge.properties.determinism import CallGraph, Pass


def describe_invariance(
    checked: CheckedOp, ops: Mapping[str, CheckedOp], graph: CallGraph
) -> Iterator[str]:
    """For a composite, the lines of each kernel that it calls."""
    functions: set[str] = set()
    for step in graph.steps(checked.op.name, Pass.FORWARD):
        own = ops[step.op]
        name = "" if own is checked else f"{step.op} on "
        if isinstance(own, CompositeOp):
            used = own.body.uses.functions
            functions |= {f.name for f in used if types.holds_tensors(f.result)}
        elif isinstance(own, PointwiseOp):
            verdict = verdicts.NO_SIZE if own.op.unkeyed else "along every axis"
            yield f"{name}cpu and cuda: {verdict}"
        else:
            for device, passes in verdicts.invariance(graph, own.op).items():
                if passes["forward"] == passes["backward"] or not own.derivatives:
                    yield f"{name}{device}: {passes['forward']}"
                else:
                    yield from (f"{name}{device}, {p}: {v}" for p, v in passes.items())
    functions -= table.VIEWS - {"sum_to_size", "einsum"}
    if names := ", ".join(f"torch.{name}" for name in sorted(functions)):
        yield f"nothing is promised of {names}"
