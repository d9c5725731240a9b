"""Masked versions of pointwise ops, which run only where a mask is not zero.

A recorded formula runs both sides of a branch, on whole tensors. In `f(x) if x > 0 else
0` it calls the masked version of `f`, whose checks and loops never see the others.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.frontend.environment import Environment
from opforge.frontend.scalar.variants import lower_op
from opforge.ir.programs import Derivatives, Kernel
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Report
from opforge.spec.dtypes import DType
from opforge.spec.forms import masked_schema
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.formulas import differentiate


def define(
    environment: Environment, op: Op, report: Report
) -> tuple[Kernel, Derivatives | None]:
    """It has the body and the formulas of `op`. Its other elements are zeros."""
    masked, library = op.as_private(masked_schema(op.schema)), environment.library
    entries = {**library.derivatives, masked: library.entry(op)}
    bodies = {**environment.bodies, masked: environment.bodies[op]}
    library = replace(library, derivatives=entries)
    environment = replace(environment, library=library, bodies=bodies)
    forward = _apply_mask(lower_op(environment, masked, report))
    if not (derivatives := differentiate(environment, masked, report)):
        return forward, None
    mask = len(op.schema.arguments)
    saving = (replace(g, saves=(*g.saves, mask)) for g in derivatives.gradients)
    return forward, replace(
        derivatives,
        gradients=tuple(saving),
        fused=_apply_mask(derivatives.fused),
        recorded=_apply_mask(derivatives.recorded),
        tangents=derivatives.tangents and _apply_mask(derivatives.tangents),
    )


def _apply_mask(kernel: Kernel) -> Kernel:
    def predicated(function: ir.Function) -> ir.Function:
        mask = function.inputs[len(kernel.op.schema.arguments) - 1]
        body = rules.or_zeros(ir.cast(mask, DType.bool), function.body, "value")
        return replace(function, body=body)

    variants = (replace(v, function=predicated(v.function)) for v in kernel.variants)
    return replace(kernel, variants=tuple(variants))
