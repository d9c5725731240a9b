"""Takes a project's folder through the stages."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from opforge import private_ops
from opforge.analysis.sharding import cuts
from opforge.analysis.uniformity import check_calls
from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.emit import output, package
from opforge.frontend import inputs
from opforge.frontend.composite.programs import Programs
from opforge.frontend.environment import Environment, environment
from opforge.frontend.kernel.variants import lower_kernel
from opforge.frontend.scalar.variants import lower_op
from opforge.ir.plans import ShapedPlans
from opforge.ir.programs import ShapedKernel
from opforge.lower import index_widths
from opforge.pipeline import plan_pointwise, plan_shaped
from opforge.spec import limits
from opforge.spec.declarations import BodyKind, Library, Op
from opforge.spec.diagnostics import Report
from opforge.spec.loader import load
from opforge.transform.autodiff.activity import suggesting_formula
from opforge.transform.autodiff.formulas import differentiate
from opforge.transform.autodiff.shaped import differentiate_kernel
from opforge.transform.autodiff.tensor_formulas import differentiate_composite


def check(folder: Path) -> tuple[Library, list[CheckedOp]]:
    """The project's ops as IR, or a `UserError` with every mistake in it."""
    report = Report()
    library = load(folder, report)
    return library, list(_checked(library, report))


def _checked(library: Library, report: Report) -> Iterator[CheckedOp]:
    """Each op in its turn. After a mistake it only looks for more, and then raises."""
    names = environment(library, report)
    inputs.check(names, report)
    programs = Programs(names, report)
    # Tensor-level code asks which arguments of the kernels that it calls are floats.
    kernels: dict[Op, ShapedKernel] = {}
    for op in (op for op in library.ops if op.kind is BodyKind.KERNEL):
        with report.recovering(), limits.enforced(op):
            kernels[op] = index_widths.share_programs(lower_kernel(names, op, report))
            names.floats[op] = kernels[op].floats
    pointwise: list[PointwiseOp] = []
    for op in library.ops:
        ops: list[CheckedOp] = []
        with report.recovering(), limits.enforced(op):
            match op.kind:
                case BodyKind.POINTWISE:
                    pointwise.append(_check_pointwise(names, op, report))
                    ops.append(pointwise[-1])
                case BodyKind.KERNEL if op in kernels:
                    ops += _check_shaped(programs, kernels[op])
                case BodyKind.COMPOSITE:
                    body = programs.composite(op)
                    formulas = differentiate_composite(programs, op)
                    ops.append(CompositeOp(op, body, formulas))
        if not any(report):
            yield from ops
    if not any(report):
        yield from private_ops.private_ops(names, pointwise, report)
    report.raise_if_any()


def _check_pointwise(names: Environment, op: Op, report: Report) -> PointwiseOp:
    forward = lower_op(names, op, report)
    derivatives = differentiate(names, op, report)
    for kernel in derivatives.as_tensor_ops if derivatives else ():
        for variant in kernel.variants:
            check_calls(variant.function)
    return PointwiseOp(forward, derivatives, plan_pointwise(forward, derivatives))


def _check_shaped(programs: Programs, kernel: ShapedKernel) -> list[ShapedOp]:
    """The op, and the private ones that differentiate it."""
    op, plans = kernel.op, _plans(kernel)
    (_, formulas), *derived = differentiate_kernel(programs, kernel)
    unstated = programs.environment.library.unstated(op)
    with suggesting_formula(op, (t for t in unstated if t.name in kernel.floats)):
        private = [
            ShapedOp(each, _plans(each), own, cuts(each)) for each, own in derived
        ]
    return [ShapedOp(kernel, plans, formulas, cuts(kernel)), *private]


def _plans(kernel: ShapedKernel) -> ShapedPlans:
    distinct = dict.fromkeys(variant.program for variant in kernel.variants)
    return {each: plan_shaped(kernel.op, each) for each in distinct}


def generate(folder: Path) -> tuple[Path, output.Changes]:
    """The package's folder, and the changes that would bring it up to date."""
    report = Report()
    library = load(folder, report)
    # Earlier ops are formatted, on other cores, while later ones are planned.
    with report.recovering():  # Printing, too, may find that an op is too deep.
        files = package.render(library, _checked(library, report))
    report.raise_if_any()
    changes = output.compare(folder / "generated" / library.name, files)
    return changes.package, changes
