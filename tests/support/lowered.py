"""The IR that the front ends and autodiff make of a project, before any scheduling."""

from opforge.frontend.composite.programs import Programs
from opforge.frontend.environment import environment
from opforge.frontend.kernel.variants import lower_kernel
from opforge.frontend.keyed import add_keys
from opforge.frontend.scalar.variants import lower_op
from opforge.spec.declarations import BodyKind
from opforge.spec.diagnostics import Report
from opforge.spec.loader import load
from opforge.transform.autodiff.formulas import differentiate
from opforge.transform.autodiff.shaped import differentiate_kernel


def lowered(folder):
    """Each distinct `Function` and `Program`. An op's come before its derivatives'."""
    report = Report()
    library = add_keys(load(folder, report), report)
    names = environment(library, report)
    shaped = [op for op in library.ops if op.kind is BodyKind.KERNEL]
    kernels = [lower_kernel(names, op, report) for op in shaped]
    names.floats.update({kernel.op: kernel.floats for kernel in kernels})
    found = []
    for kernel in kernels:
        for each, _ in differentiate_kernel(Programs(names, report), kernel):
            found += (variant.program for variant in each.variants)
    for op in (op for op in library.ops if op.kind is BodyKind.POINTWISE):
        every = [lower_op(names, op, report)]
        if derivatives := differentiate(names, op, report):
            every += [derivatives.fused, *derivatives.as_tensor_ops]
        found += (variant.function for each in every for variant in each.variants)
    report.raise_if_any()
    return list({code.body: code for code in found}.values())
