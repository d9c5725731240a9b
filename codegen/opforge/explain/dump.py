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

_ROLES = ("forward", "fused backward", "recorded backward", "tangents")


def dump_ir(folder: Path, name: str) -> str:
    snapshots: list[Snapshot] = []
    with observing(snapshots.append):
        library, ops = project.check(folder, name)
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
    found = [(role, v) for role, v, body in _variants(checked) if body is source.body]
    if not found:
        return "lowered again, with the derivatives that its callees state"
    role, first = found[0]
    title = f"{role} for {', '.join(map('='.join, facts(checked.op, first).items()))}"
    others = sum(own == role for own, _ in found[1:])
    return f"{title}, shared by {count(others, 'other variant')}" if others else title


def _variants(op: CheckedOp) -> Iterator[tuple[str, Variant | ShapedVariant, ir.Block]]:
    if isinstance(op, ShapedOp):
        yield from (("kernel", v, v.program.body) for v in op.kernel.variants)
        for each in op.saving.variants if op.saving else ():
            yield "kernel with residuals", each, each.program.body
    elif isinstance(op, PointwiseOp):
        own = op.derivatives
        kernels = [op.forward, *([own.fused, *own.as_tensor_ops] if own else ())]
        for role, kernel in zip(_ROLES, kernels, strict=False):
            yield from ((role, v, v.function.body) for v in kernel.variants)
