"""How vmap runs an op. See Note [The batched op] in runtime/torch/shaped/batched.h."""

from __future__ import annotations

from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.properties import host_syncs

_FOR_EACH = "calls it once for each member"
_FOLLOWED = "where autograd follows the batch"


def may_be_sparse(checked: CheckedOp) -> bool:
    """Whether a kernel may have a sparse gradient, which no batch can hold."""
    if not isinstance(checked, ShapedOp) or not checked.derivatives:
        return False
    uses = (formula.program.uses for formula in checked.derivatives.gradients)
    return any(f.name == "sparse_coo_tensor" for each in uses for f in each.functions)


def describe(checked: CheckedOp) -> list[str]:
    if isinstance(checked, PointwiseOp):
        return ["is one call, with the batch as one more dimension"]
    if isinstance(checked, CompositeOp):
        kept = [f"{_FOR_EACH} {_FOLLOWED}, so that its formulas apply"]
        return ["runs the body on the whole batch", *kept * bool(checked.derivatives)]
    if checked.op.handwritten:
        return [f"{_FOR_EACH}, as it has a hand-written kernel"]
    if host_syncs.waits(checked):
        return [f"{_FOR_EACH}, as a size depends on data"]
    sparse = [f"{_FOR_EACH} {_FOLLOWED}, as a gradient may be sparse"]
    return ["adds an axis to each launch", *sparse * may_be_sparse(checked)]
