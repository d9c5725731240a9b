"""Takes a project's folder through the stages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeAlias

from opforge import private_ops
from opforge.analysis.sharding import cuts
from opforge.analysis.uniformity import check_calls
from opforge.cache import Cache
from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.dependencies import Dependencies
from opforge.emit import output, package
from opforge.emit.fragments import Fragment, fragment
from opforge.frontend import inputs
from opforge.frontend.composite.programs import Programs
from opforge.frontend.environment import Environment, environment
from opforge.frontend.kernel.variants import lower_kernel
from opforge.frontend.keyed import add_keys
from opforge.frontend.scalar.variants import lower_op
from opforge.ir.plans import ShapedPlans
from opforge.ir.programs import ShapedKernel
from opforge.lower import index_widths
from opforge.lower.local_arrays import place_local_arrays
from opforge.pipeline import plan_pointwise, plan_shaped
from opforge.private_ops import Needs
from opforge.spec import limits
from opforge.spec.declarations import BodyKind, Library, Op
from opforge.spec.diagnostics import AlreadyReported, Report
from opforge.spec.loader import load
from opforge.transform.autodiff.formulas import differentiate
from opforge.transform.autodiff.refusals import refusal, suggesting_formula
from opforge.transform.autodiff.shaped import differentiate_kernel
from opforge.transform.autodiff.tensor_formulas import differentiate_composite

_Compile: TypeAlias = Callable[[], list[CheckedOp]]
_Visit: TypeAlias = Callable[[object, _Compile], Needs]
"""Takes all that an op is made from, and a function that compiles it if need be."""


def check(folder: Path, name: str = "") -> tuple[Library, list[CheckedOp]]:
    """The project's ops as IR, or a `UserError` with every mistake in them.

    Given the name of a declared op, only that op and those that it may call.
    """
    project, ops = _Project(folder), []

    def visit(_: object, compile_op: _Compile) -> Needs:
        ops.extend(made := compile_op())
        return private_ops.needs(made)

    project.for_each_op(visit, name)
    return project.library, ops


def render(folder: Path, cache: Cache | None = None) -> tuple[str, dict[str, str]]:
    """The package's name, and each of its files by path."""
    project, whole = _Project(folder), Fragment()
    library, owners = project.library, whole.symbols

    def visit(sources: object, compile_op: _Compile) -> Needs:
        """An op is printed alone, and again if another has taken one of its symbols."""
        avoided: list[str] = []

        def make() -> tuple[Fragment, Needs]:
            ops = compile_op()
            return fragment(library.name, ops, avoided), private_ops.needs(ops)

        while True:
            own, needs = cache.get([sources, avoided], make) if cache else make()
            taken = [s for s, op in own.symbols.items() if owners.get(s, op) != op]
            if not taken:
                whole.add(own)
                return needs
            avoided += taken

    try:
        project.for_each_op(visit)
    finally:
        if cache:
            cache.prune()
    return library.name, package.assemble(library, whole)


def generate(folder: Path, cache: Cache | None = None) -> tuple[Path, output.Changes]:
    """The package's folder, and the changes that would bring it up to date."""
    name, files = render(folder, cache)
    changes = output.compare(folder / "generated" / name, files)
    return changes.package, changes


class _Project:
    """Its declarations are all read and checked. An op is compiled only on demand."""

    def __init__(self, folder: Path) -> None:
        self._report = Report()
        self.library = add_keys(load(folder, self._report), self._report)
        self._names = environment(self.library, self._report)
        inputs.check(self._names, self._report)
        self._dependencies = Dependencies(self._names)
        self._programs = Programs(self._names, self._report)
        self._kernels: dict[Op, ShapedKernel | None] = {}

    def for_each_op(self, visit: _Visit, name: str = "") -> None:
        """The declared ops, and then the private ones that those need.

        After a mistake it only looks for more, and then raises.
        """
        report, inputs_of = self._report, self._dependencies.inputs
        called: set[str] = set()
        builtins: set[str] = set()

        def run(sources: object, compile_op: _Compile) -> None:
            @lru_cache
            def checked() -> list[CheckedOp]:
                ops = compile_op()
                if any(report):
                    raise AlreadyReported
                return ops

            with report.recovering():
                needs = visit(sources, checked)
                called.update(needs.masked)
                builtins.update(needs.builtins)

        named = self.library.overloads.get(name.partition(".")[0])
        for op in self._dependencies.ops(named[0]) if named else self.library.ops:
            run(inputs_of(op), partial(self._compile, op))
        report.raise_if_any()
        unmasked = list(self.library.ops)
        while callee := next((op for op in unmasked if op.name in called), None):
            unmasked.remove(callee)
            masked = partial(private_ops.masked, self._names, callee, report)
            run(["masked", inputs_of(callee)], masked)
        if names := sorted(builtins):
            run([self.library.name, names], partial(private_ops.of_builtins, names))
        report.raise_if_any()

    def _compile(self, op: Op) -> list[CheckedOp]:
        """The op, and the private ones that differentiate it."""
        self._lower(self._dependencies.ops(op))
        refused = refusal(self._names, op)
        with limits.enforced(op):
            match op.kind:
                case BodyKind.POINTWISE:
                    checked = _check_pointwise(self._names, op, self._report)
                    return [replace(checked, refusal=refused)]
                case BodyKind.COMPOSITE:
                    body = self._programs.composite(op)
                    formulas = differentiate_composite(self._programs, op)
                    return [CompositeOp(op, body, formulas, refused)]
                case BodyKind.KERNEL if kernel := self._kernels[op]:
                    own, *private = _check_shaped(self._programs, kernel)
                    return [replace(own, refusal=refused), *private]
        raise AlreadyReported

    def _lower(self, ops: list[Op]) -> None:
        """Each once. Composites ask which arguments of their kernels are floats."""
        for op in ops:
            if op.kind is BodyKind.KERNEL and op not in self._kernels:
                self._kernels[op] = None
                with self._report.recovering(), limits.enforced(op):
                    kernel = lower_kernel(self._names, op, self._report)
                    kernel = place_local_arrays(kernel)
                    self._kernels[op] = index_widths.share_programs(kernel)
                    self._names.floats[op] = kernel.floats
        # In the library's order, so that calls nest no deeper for what was cached.
        for op in (op for op in ops if op.kind is BodyKind.COMPOSITE):
            with self._report.recovering(), limits.enforced(op):
                self._programs.composite(op)


def _check_pointwise(names: Environment, op: Op, report: Report) -> PointwiseOp:
    forward = lower_op(names, op, report)
    derivatives = differentiate(names, op, report)
    for kernel in derivatives.as_tensor_ops if derivatives else ():
        for variant in kernel.variants:
            check_calls(variant.function)
    return PointwiseOp(forward, derivatives, plan_pointwise(forward, derivatives))


def _check_shaped(programs: Programs, kernel: ShapedKernel) -> list[CheckedOp]:
    """The op, and the private ones that differentiate it."""
    op, plans = kernel.op, _plans(kernel)
    (_, formulas), *derived = differentiate_kernel(programs, kernel)
    if saving := next((k.forward for k, _ in derived if k.forward), None):
        plans = _plans(kernel, saving)
    unstated = programs.environment.library.entry(op).unstated
    with suggesting_formula(op, (t for t in unstated if t.name in kernel.floats)):
        private = [ShapedOp(k, _plans(k), own, cuts(k)) for k, own in derived]
    whole = ShapedOp(kernel, plans, formulas, cuts(kernel))
    if saving:
        whole = replace(whole, saving=saving, saving_cuts=cuts(saving))
    return [whole, *private]


def _plans(kernel: ShapedKernel, saving: ShapedKernel | None = None) -> ShapedPlans:
    pairs = zip(kernel.variants, (saving or kernel).variants, strict=True)
    distinct = {written.program: run.program for written, run in pairs}
    return {written: plan_shaped(kernel.op, run) for written, run in distinct.items()}
