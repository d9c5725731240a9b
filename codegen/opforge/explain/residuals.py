"""Lists what a kernel saves besides its arguments. See Note [Residuals]."""

from __future__ import annotations

from opforge import ir
from opforge.compiled import CheckedOp, ShapedOp
from opforge.ir.printer import to_text


def listed(checked: CheckedOp) -> list[str]:
    """Each name with its dtype and shape, such as "peak: f32[*B]", in any variant."""
    saving = checked.saving if isinstance(checked, ShapedOp) else None
    found = (
        to_text(ir.Block.of(ir.declare(buffer))).removeprefix("result ").strip()
        for variant in (saving.variants if saving else ())
        for buffer in variant.program.buffers
        if buffer.is_residual and not any(ir.is_number(n, 0) for n in buffer.shape)
    )
    return list(dict.fromkeys(line.removeprefix("saved_") for line in found))
