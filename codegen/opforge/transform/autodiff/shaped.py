"""A shaped kernel's derivatives: those of its entry, and the rest from its body."""

from __future__ import annotations

from dataclasses import replace

from opforge.frontend.composite.derivatives import TensorDerivatives
from opforge.frontend.composite.programs import Programs
from opforge.frontend.kernel.variants import lower_kernel
from opforge.ir.programs import ShapedKernel
from opforge.lower.dynamic_shapes import behind_sizes
from opforge.lower.local_arrays import place_local_arrays
from opforge.spec.diagnostics import Diagnostic
from opforge.transform.autodiff.calls import StatedDerivatives
from opforge.transform.autodiff.kernels import DerivedKernels, derive_kernels
from opforge.transform.autodiff.refusals import suggesting_formula
from opforge.transform.autodiff.tensor_formulas import differentiate_tensors
from opforge.transform.autodiff.wiring import Wiring


def differentiate_kernel(
    programs: Programs, kernel: ShapedKernel
) -> list[tuple[ShapedKernel, TensorDerivatives | None]]:
    """The kernel, and then the private ones that it needs, each with its formulas."""
    op, library, floats = kernel.op, programs.environment.library, kernel.floats
    entry = library.entry(op)
    stated = differentiate_tensors(programs, op, floats, kernel.carriers)
    constant = entry.constant_results
    outputs = tuple(r for r in op.schema.results if r.name in floats - constant)
    unstated = tuple(t for t in entry.unstated if t.name in floats)
    if not (op.grad_order and outputs and unstated):
        return [(kernel, stated if stated and stated.gradients else None)]

    covered, source = entry.covered, kernel
    if not kernel.callees.isdisjoint(library.derivatives):
        around = StatedDerivatives(op.grad_order)
        source = lower_kernel(programs.environment, op, programs.report, around)
        source = place_local_arrays(source)

    is_sized_by_data = any(behind_sizes(v.program.body) for v in kernel.variants)
    may_save = not (op.handwritten or op.schema.written or is_sized_by_data)
    is_linear = not covered and all(r.name in entry.linear_results for r in outputs)

    def derive(names: set[str]) -> DerivedKernels:
        inputs = tuple(t for t in op.schema.tensors if t.name in names & floats)
        saves = may_save and source is kernel
        taken = library.overloads
        return derive_kernels(source, inputs, outputs, taken, saves, is_linear)

    # A second derivative of one gradient is by every input, whoever gave its formula.
    with suggesting_formula(op, unstated):
        try:
            derived = derive({t.name for t in (*unstated, *covered)})
        except Diagnostic:
            if not covered:
                raise
            derived = derive({t.name for t in unstated})

    # Beside a formula, tangents follow from the gradients, so that the modes agree.
    given = entry.linear_results | {r.name for f in entry.tangents for r in f.targets}
    tangents = [r for r in outputs if not covered and r.name not in given]
    own = Wiring(op, derived).of_op(unstated, tangents)
    if stated:
        own = replace(
            stated,
            gradients=stated.gradients + own.gradients,
            tangents=stated.tangents + own.tangents,
            unstated=(),
        )
    foreign = [t for t in covered if t not in derived.inputs]
    wired = (Wiring(op, derived, role).of_kernel(foreign) for role in derived.kernels)
    return [(kernel, own), *zip(derived.kernels.values(), wired, strict=True)]
