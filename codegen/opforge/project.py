"""Takes a project's folder through the stages."""

from __future__ import annotations

from pathlib import Path

from opforge.autodiff.formulas import differentiate
from opforge.emit import output, package
from opforge.emit.package import CheckedOp
from opforge.lang.environment import environment
from opforge.lang.variants import lower_op
from opforge.schedule.uniformity import check_calls
from opforge.spec.declarations import Library
from opforge.spec.diagnostics import Report
from opforge.spec.loader import load


def check(folder: Path) -> tuple[Library, list[CheckedOp]]:
    """The project's ops as IR, or a `UserError` with every mistake in it."""
    report = Report()
    library = load(folder, report)
    names = environment(library, report)
    ops = []
    for op in library.ops:
        with report.recovering():
            forward = lower_op(names, op, report)
            derivatives = differentiate(names, op, report)
            ops.append(CheckedOp(forward, derivatives))
            for kernel in derivatives.as_tensor_ops if derivatives else ():
                for variant in kernel.variants:
                    check_calls(variant.function)
    report.raise_if_any()
    return library, ops


def generate(folder: Path) -> tuple[Path, output.Changes]:
    """The package's folder, and the changes that would bring it up to date."""
    library, ops = check(folder)
    root = folder / "generated"
    files = package.render(library, ops)
    return root / library.name, output.compare(root, library.name, files)
