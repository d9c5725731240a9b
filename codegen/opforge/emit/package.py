"""The last stage: checked ops in, the text of every file of the package out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import PurePath
from typing import TypeAlias

from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.emit import (
    cpp,
    formatting,
    handwritten,
    kernels,
    python,
    reference,
    registration,
    rendering,
    runtime_files,
    shaped,
    tensor_code,
    verdicts,
)
from opforge.emit.rendering import banner
from opforge.frontend.composite.derivatives import TensorDerivatives, TensorFormula
from opforge.ir.builtins import Target
from opforge.ir.plans import PointwisePlans
from opforge.ir.programs import Kernel
from opforge.properties import determinism
from opforge.properties.determinism import Causes
from opforge.properties.host_syncs import waiting
from opforge.spec import limits
from opforge.spec.declarations import Library, Op

_BACK_ENDS = {Target.SIMD: ("cpu", "cpp"), Target.CUDA: ("cuda", "cu")}


File: TypeAlias = tuple[str, str]
"""A path and a text."""


def render(library: Library, ops: Iterable[CheckedOp]) -> dict[str, str]:
    """By path within the package. An op's kernels are written as soon as it arrives."""
    sources, arrived = _Sources(library.name), []
    with closing(formatting.CppFormatter()) as formatter:
        for op in ops:
            arrived.append(op)
            for file in sources.add(op):
                formatter.add(*file)
        causes = determinism.causes(arrived)
        for file in sources.glue(causes, waiting(arrived)).items():
            formatter.add(*file)
        formatter.flush()
        module = _python_module(library, causes)
        formatted = formatter.results()
    return {
        "__init__.py": module,
        "REFERENCE.md": rendering.render(
            "docs/REFERENCE.md.jinja",
            library=library.name,
            entries=reference.entries(library, causes),
        ),
        "py.typed": banner("py.typed", "ops.yaml"),
        ".gitignore": banner(".gitignore", "ops.yaml") + "_build/\n__pycache__/\n",
        **formatted,
        **sources.handwritten_files(),
        **runtime_files.needed_by(set(runtime_files.needs(arrived))),
    }


class _Sources:
    """Gathers the C++ and CUDA of a library, op by op."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._names = cpp.Names()
        self._kernel_names: list[str] = []
        self._formulas: list[kernels.KernelView] = []
        self._formula_names = cpp.Names()
        self._shapes: list[shaped.ShapesView] = []
        self._tensor_code = tensor_code.File(library)
        self._handwritten = handwritten.Sources()
        self._ops: dict[Op, registration.OpView] = {}

    def add(self, op: CheckedOp) -> Iterator[File]:
        """The op's kernels. What the glue needs of it is kept."""
        with limits.enforced(op.op):
            match op:
                case PointwiseOp():
                    yield from self._pointwise(op)
                case ShapedOp():
                    yield from self._shaped(op)
                case CompositeOp():
                    self._composite(op)

    def handwritten_files(self) -> dict[str, str]:
        """These are not formatted, so that the compiler's lines are the author's."""
        return {
            path: rendering.render(
                "torch/handwritten.cpp.jinja",
                namespace=f"{self._library}_{PurePath(path).parts[2]}",
                source=source,
            )
            for path, source in self._handwritten.by_path.items()
        }

    def _symbols(self, op: Op) -> registration.Symbols:
        own = registration.Symbols.of(op, self._names)
        for kernel in op.handwritten:
            self._handwritten.add(kernel, own.handwritten)
        return own

    def _pointwise(self, op: PointwiseOp) -> Iterator[File]:
        own = self._symbols(op.op)
        # A file for each kernel, so that forward and backward compile side by side.
        stem = op.forward.op.name
        compiled = [(stem, own.kernel, op.forward)]
        if op.derivatives:
            compiled.append((f"{stem}-backward", own.backward, op.derivatives.fused))
            recorded = zip(
                (own.backward, own.tangents), op.derivatives.as_tensor_ops, strict=False
            )
            self._formulas += [
                kernels.view(kernel, op.plans, Target.TENSOR, name, self._formula_names)
                for name, kernel in recorded
            ]
        for stem, name, kernel in compiled:
            self._kernel_names.append(name)
            yield from _kernel_sources(
                self._library, stem, name, kernel, op.plans
            ).items()
        self._ops[op.op] = registration.view(op.op, op.derivatives, own)

    def _shaped(self, checked: ShapedOp) -> Iterator[File]:
        kernel, plans, op = checked.kernel, checked.plans, checked.kernel.op
        own = self._symbols(op)
        self._kernel_names.append(own.kernel)
        for target, (folder, suffix) in _BACK_ENDS.items():
            views = shaped.kernel_views(kernel, plans, target, own.kernel)
            for stem, view in views.items():
                yield f"csrc/{folder}/{stem}.{suffix}", rendering.render(
                    f"{folder}/stages.{suffix}.jinja",
                    namespace=f"{self._library}_{folder}",
                    kernel=view,
                )
        self._shapes.append(shaped.shapes_view(kernel, plans, own.shapes, self._names))
        self._register(checked, own)

    def _composite(self, checked: CompositeOp) -> None:
        op = checked.op
        own = self._symbols(op)
        self._tensor_code.add(own.kernel, f"The body of {op.name}.", checked.body)
        self._register(checked, own)

    def _register(
        self, checked: ShapedOp | CompositeOp, own: registration.Symbols
    ) -> None:
        formulas = self._add_formulas(checked.op, checked.derivatives)
        ways = checked.cuts if isinstance(checked, ShapedOp) else ()
        self._ops[checked.op] = registration.view(
            checked.op, None, own, formulas, cuts=ways
        )

    def _add_formulas(
        self, op: Op, derivatives: TensorDerivatives | None
    ) -> registration.FormulasView | None:
        if derivatives is None:
            return None
        declared = op.schema.arguments + op.schema.results

        def add(formula: TensorFormula, what: str) -> registration.FormulaView:
            targets = " and ".join(declared[at].name for at in formula.targets)
            name = self._names.fresh(f"{op.name}_{targets}_{what}")
            summary = f"The {what} of {targets} in {op.name}."
            self._tensor_code.add(name, summary, formula.program)
            return registration.FormulaView(name, formula.targets, formula.saves)

        return registration.FormulasView(
            registration.node_name(op),
            tuple(add(formula, "gradient") for formula in derivatives.gradients),
            tuple(add(formula, "tangent") for formula in derivatives.tangents),
            derivatives,
        )

    def glue(self, causes: Causes, waits: set[Op]) -> dict[str, str]:
        files, code = {}, self._tensor_code
        if self._formulas:
            files["csrc/torch/formulas.cpp"] = rendering.render(
                "torch/formulas.cpp.jinja",
                namespace=f"{self._library}_formulas",
                kernels=self._formulas,
            )
        if self._shapes:
            files["csrc/torch/shapes.cpp"] = rendering.render(
                "torch/shapes.cpp.jinja",
                namespace=f"{self._library}_formulas",
                ops=self._shapes,
            )
        if code.functions:
            files["csrc/torch/tensor_code.cpp"] = rendering.render(
                "torch/tensor_code.cpp.jinja",
                namespace=f"{self._library}_formulas",
                headers=sorted(code.headers),
                callees=code.callees.values(),
                functions=code.functions,
            )
        files["csrc/torch/library.cpp"] = rendering.render(
            "torch/library.cpp.jinja",
            library=self._library,
            kernel_names=self._kernel_names,
            formula_names=[formula.name for formula in self._formulas],
            shape_names=[op.name for op in self._shapes],
            tensor_code_names=[function.name for function in code.functions],
            ops=[
                replace(
                    view,
                    has_atomics=verdicts.has_atomics(causes, op),
                    waits=op in waits,
                )
                for op, view in self._ops.items()
            ],
        )
        return files


def _kernel_sources(
    library: str, stem: str, name: str, kernel: Kernel, plans: PointwisePlans
) -> dict[str, str]:
    return {
        f"csrc/{folder}/{stem}.{suffix}": rendering.render(
            f"{folder}/kernel.{suffix}.jinja",
            namespace=f"{library}_{folder}",
            kernel=kernels.view(kernel, plans, target, name, cpp.Names()),
        )
        for target, (folder, suffix) in _BACK_ENDS.items()
    }


def _python_module(library: Library, causes: Causes) -> str:
    module = python.Module(library, causes)
    source = rendering.render(
        "python/__init__.py.jinja",
        library=library.name,
        aliases=module.aliases,
        handles=module.handles,
        functions=module.functions,
        replaced=sorted({op.replaces for op in library.ops if op.replaces}),
        determinism=module.determinism,
        reproducible=verdicts.of(causes, ()),
        public_names=[f.name for f in module.functions if not f.name.startswith("_")],
    )
    return formatting.format_python(source)
