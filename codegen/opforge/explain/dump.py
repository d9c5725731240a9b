"""The text that `opforge explain --dump-ir` prints: an op's IR after each pass."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from opforge import ir, project
from opforge.compiled import CheckedOp, PointwiseOp, ShapedOp
from opforge.explain.report import find
from opforge.explain.variants import facts
from opforge.ir.printer import to_text
from opforge.ir.programs import Program, ShapedVariant, Variant
from opforge.passes import Snapshot, observing
from opforge.spec import limits
from opforge.spec.diagnostics import count


def dump_ir(folder: Path, name: str) -> str:
    snapshots: list[Snapshot] = []
    with observing(snapshots.append):
        library, ops = project.check(folder)
    parts: list[str] = []
    for checked in find(library, ops, name):
        with limits.enforced(checked.op):
            parts += _dump(checked, [s for s in snapshots if s.op is checked.op])
    return "\n\n".join(parts)


def _dump(checked: CheckedOp, snapshots: list[Snapshot]) -> Iterator[str]:
    if not snapshots:
        yield f"# {checked.op.name} is made of other ops, so no pass runs on it"
    for source in dict.fromkeys(snapshot.source for snapshot in snapshots):
        yield f"# {checked.op.name}, {_title(checked, source)}"
        for snapshot in (each for each in snapshots if each.source is source):
            title, text = f"## {snapshot.phase}: ", to_text(snapshot.code)
            if not snapshot.before:
                yield f"{title}input\n{to_text(source)}"
            elif text == to_text(snapshot.before):
                yield f"{title}after {snapshot.pass_name}: unchanged"
            else:
                yield f"{title}after {snapshot.pass_name}\n{text}"


def _title(checked: CheckedOp, source: Program | ir.Function) -> str:
    """Names the first variant that has this code, and counts the others."""
    for role, variants in _users(checked, source.body).items():
        if variants:
            first = ", ".join(map("=".join, facts(checked.op, variants[0]).items()))
            others = count(len(variants) - 1, "other variant")
            return f"{role} for {first}" + f", shared by {others}" * (len(variants) > 1)
    return "lowered again, with the derivatives that its callees state"


def _users(
    checked: CheckedOp, body: ir.Block
) -> dict[str, list[Variant | ShapedVariant]]:
    if isinstance(checked, ShapedOp):
        return {
            "kernel": [v for v in checked.kernel.variants if v.program.body is body]
        }
    assert isinstance(checked, PointwiseOp)
    derivatives = checked.derivatives
    kernels = {
        "forward": checked.forward,
        "fused backward": derivatives and derivatives.fused,
        "recorded backward": derivatives and derivatives.recorded,
        "tangents": derivatives and derivatives.tangents,
    }
    return {
        role: [v for v in kernel.variants if v.function.body is body]
        for role, kernel in kernels.items()
        if kernel
    }
