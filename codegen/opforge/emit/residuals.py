"""What the runtime is told about a kernel's residuals. See Note [Residuals]."""

from __future__ import annotations

from dataclasses import replace

from opforge.compiled import ShapedOp
from opforge.emit.registration import ResidualsView, cut_row
from opforge.ir.programs import ShapedKernel
from opforge.spec.schema import Kind, Parameter, Schema


def view(checked: ShapedOp) -> ResidualsView | None:
    if not (forward := checked.saving or checked.kernel.forward):
        return None
    schema, counts = _schema(forward), forward.residuals
    given = *counts.results, *range(len(forward.op.schema.results), len(schema.results))
    if not checked.saving:
        return ResidualsView(given, str(schema), is_forward=False)
    slots = len(schema.arguments + schema.results)
    rows = [cut_row(cut, slots) for cut in checked.saving_cuts]
    return ResidualsView(given, str(schema), True, counts.added, counts.values, rows)


def _schema(forward: ShapedKernel) -> Schema:
    own = forward.op.schema
    tensor = Parameter("", Kind.TENSOR, own.span, named=False)
    results = (tensor,) * (len(own.results) + forward.residuals.added)
    return replace(own, name=f"_opforge_saving_{own.name}", results=results)
