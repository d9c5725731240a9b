"""Prints one op's part of a package: its kernels, and what the glue needs of it.

A fragment is text and plain records, with no IR, so that the cache can hold it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.emit import (
    cpp,
    kernels,
    registration,
    residuals,
    runtime_files,
    shaped,
    tensor_code,
)
from opforge.emit.registration import FormulasView, FormulaView, OpView, Symbols
from opforge.emit.rendering import render_cpp
from opforge.frontend.composite.derivatives import TensorDerivatives, TensorFormula
from opforge.ir.builtins import Target
from opforge.properties import batching, determinism, host_syncs
from opforge.spec import limits
from opforge.spec.declarations import Autogen, BodyKind, Op

_BACK_ENDS = {Target.SIMD: ("cpu", "cpp"), Target.CUDA: ("cuda", "cu")}


@dataclass
class Fragment:
    calls: list[determinism.Calls] = field(default_factory=list)
    runtime: list[BodyKind | str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    ops: dict[str, OpView] = field(default_factory=dict)
    kernel_names: list[str] = field(default_factory=list)
    formulas: list[kernels.KernelView] = field(default_factory=list)
    shapes: list[shaped.ShapesView] = field(default_factory=list)
    functions: list[tensor_code.FunctionView] = field(default_factory=list)
    headers: list[str] = field(default_factory=list)
    callees: dict[str, tensor_code.CalleeView] = field(default_factory=dict)
    symbols: dict[str, str] = field(default_factory=dict)
    """The C++ names that it takes in the glue, each with the op that it belongs to."""

    def add(self, other: Fragment) -> None:
        for name, own in vars(self).items():
            extend = own.update if isinstance(own, dict) else own.extend
            extend(getattr(other, name))


def fragment(
    library: str, ops: Sequence[CheckedOp], avoided: Collection[str] = ()
) -> Fragment:
    """Of an op and those derived from it. None of its symbols is one of `avoided`."""
    result = Fragment(determinism.calls(ops), list(set(runtime_files.needs(ops))))
    names = _RecordedNames(avoided)
    callee_names = cpp.Names(symbol.removeprefix("ops::") for symbol in avoided)
    code = tensor_code.File(library, symbols=callee_names)
    for checked in ops:
        with limits.enforced(checked.op):
            _Printer(library, result, names, code).add(checked)
    result.symbols = dict.fromkeys(names.given, ops[0].op.name)
    for op, callee in code.callees.items():
        result.callees[callee.symbol] = callee
        result.symbols[f"ops::{callee.symbol}"] = op
    return replace(result, functions=code.functions, headers=sorted(code.headers))


class _RecordedNames(cpp.Names):
    def __init__(self, taken: Collection[str]) -> None:
        super().__init__(taken)
        self.given: list[str] = []

    def fresh(self, wanted: str) -> str:
        self.given.append(super().fresh(wanted))
        return self.given[-1]


@dataclass(frozen=True)
class _Printer:
    library: str
    result: Fragment
    names: cpp.Names
    code: tensor_code.File

    def add(self, checked: CheckedOp) -> None:
        op, own = checked.op, Symbols.of(checked.op, self.names)
        match checked:
            case PointwiseOp():
                self._pointwise(checked, own)
                view = registration.view(op, checked.derivatives, own)
            case ShapedOp():
                self._shaped(checked, own)
                formulas = self._formulas(op, checked.derivatives)
                view = registration.view(op, None, own, formulas, cuts=checked.cuts)
                view = replace(view, residuals=residuals.view(checked))
                view = replace(view, may_be_sparse=batching.may_be_sparse(checked))
            case CompositeOp():
                self.code.add(own.kernel, f"The body of {op.name}.", checked.body)
                formulas = self._formulas(op, checked.derivatives)
                view = registration.view(op, None, own, formulas)
        waits = host_syncs.waits(checked)
        self.result.ops[op.name] = replace(view, refusal=checked.refusal, waits=waits)

    def _pointwise(self, checked: PointwiseOp, own: Symbols) -> None:
        # A file for each kernel, so that forward and backward compile side by side.
        plans, compiled = checked.plans, [("", own.kernel, checked.forward)]
        if derivatives := checked.derivatives:
            names = own.backward, own.tangents
            compiled.append(("-backward", own.backward, derivatives.fused))
            self.result.formulas += [
                kernels.view(kernel, plans, Target.TENSOR, name, self.names)
                for name, kernel in zip(names, derivatives.as_tensor_ops, strict=False)
            ]
        for suffix, name, kernel in compiled:
            self.result.kernel_names.append(name)
            lists = Autogen.FOREACH in checked.op.autogen and kernel is checked.forward
            for target in _BACK_ENDS:
                view = kernels.view(kernel, plans, target, name, cpp.Names(), lists)
                self._add_file(target, checked.op.name + suffix, "kernel", view)

    def _shaped(self, checked: ShapedOp, own: Symbols) -> None:
        kernel, plans = checked.planned
        self.result.kernel_names.append(own.kernel)
        for target in _BACK_ENDS:
            views = shaped.kernel_views(kernel, plans, target, own.kernel)
            for stem, view in views.items():
                self._add_file(target, stem, "stages", view)
            if view.header:
                folder, _ = _BACK_ENDS[target]
                text = render_cpp(f"{folder}/stages.h.jinja", kernel=view)
                self.result.files[f"csrc/{folder}/{view.header}"] = text
        shapes = shaped.shapes_view(kernel, plans, own.shapes, self.names)
        self.result.shapes.append(shapes)

    def _add_file(self, target: Target, stem: str, template: str, view: object) -> None:
        folder, suffix = _BACK_ENDS[target]
        self.result.files[f"csrc/{folder}/{stem}.{suffix}"] = render_cpp(
            f"{folder}/{template}.{suffix}.jinja",
            namespace=f"{self.library}_{folder}",
            kernel=view,
        )

    def _formulas(self, op: Op, rules: TensorDerivatives | None) -> FormulasView | None:
        if rules is None:
            return None
        declared = op.schema.arguments + op.schema.results

        def add(formula: TensorFormula, what: str) -> FormulaView:
            targets = " and ".join(declared[at].name for at in formula.targets)
            name = self.names.fresh(f"{op.name}_{targets}_{what}")
            summary = f"The {what} of {targets} in {op.name}."
            self.code.add(name, summary, formula.program)
            return FormulaView(name, formula.targets, formula.saves)

        return FormulasView(
            tuple(add(formula, "gradient") for formula in rules.gradients),
            tuple(add(formula, "tangent") for formula in rules.tangents),
            replace(rules, gradients=(), tangents=()),
        )
