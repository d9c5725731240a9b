"""Lists what a kernel saves besides its arguments. See Note [Residuals]."""

from __future__ import annotations

from opforge import ir
from opforge.compiled import CheckedOp, ShapedOp
from opforge.ir.printer import to_text


def listed(checked: CheckedOp) -> list[str]:
    """Each name with its dtype and shape, such as "peak: f32[*B]", in any variant."""
    if not isinstance(checked, ShapedOp) or not (saving := checked.saving):
        return []
    results = [checked.op.schema.results[at].name for at in saving.residuals.results]
    found = (
        to_text(ir.Block.of(ir.declare(buffer))).removeprefix("result ").strip()
        for variant in saving.variants
        for buffer in variant.program.buffers
        if buffer.is_residual or buffer.name in results
        if not any(ir.is_number(size, 0) for size in buffer.shape)
    )
    return list(dict.fromkeys(line.removeprefix("saved_") for line in found))
