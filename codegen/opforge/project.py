"""Takes a project's folder through the stages."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from opforge.autodiff.activity import asking_for_entry
from opforge.autodiff.formulas import differentiate
from opforge.autodiff.shaped import differentiate_kernel
from opforge.autodiff.tensor_formulas import differentiate_composite
from opforge.emit import output, package
from opforge.lang import inputs, limits
from opforge.lang.environment import Environment, environment
from opforge.lang.programs import ShapedKernel, lower_kernel
from opforge.lang.tensors.programs import Programs
from opforge.lang.variants import lower_op
from opforge.schedule import recorded
from opforge.schedule.ops import CheckedOp, CompositeOp, Plans, PointwiseOp, ShapedOp
from opforge.schedule.shaped import widths
from opforge.schedule.shaped.meetings import meetings
from opforge.schedule.shaped.plan import plan
from opforge.schedule.uniformity import check_calls
from opforge.spec.declarations import BodyKind, Library, Op
from opforge.spec.diagnostics import Report
from opforge.spec.loader import load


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
            kernels[op] = widths.shared(lower_kernel(names, op, report))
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
        yield from recorded.private_ops(names, pointwise, report)
    report.raise_if_any()


def _check_pointwise(names: Environment, op: Op, report: Report) -> PointwiseOp:
    forward = lower_op(names, op, report)
    derivatives = differentiate(names, op, report)
    for kernel in derivatives.as_tensor_ops if derivatives else ():
        for variant in kernel.variants:
            check_calls(variant.function)
    return PointwiseOp(forward, derivatives)


def _check_shaped(programs: Programs, kernel: ShapedKernel) -> list[ShapedOp]:
    """The op, and the private ones that differentiate it."""
    op, plans = kernel.op, _plans(kernel)
    (_, formulas), *derived = differentiate_kernel(programs, kernel, meetings)
    unstated = programs.environment.library.unstated(op)
    with asking_for_entry(op, (t for t in unstated if t.name in kernel.floats)):
        private = [ShapedOp(each, _plans(each), own) for each, own in derived]
    return [ShapedOp(kernel, plans, formulas), *private]


def _plans(kernel: ShapedKernel) -> Plans:
    distinct = dict.fromkeys(variant.program for variant in kernel.variants)
    return {each: plan(kernel.op, each) for each in distinct}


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
