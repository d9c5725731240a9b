"""The text that `opforge explain` prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from opforge import ir
from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.emit import package, verdicts
from opforge.emit.fragments import fragment
from opforge.emit.rendering import render_plain
from opforge.explain import residuals, variants
from opforge.explain.cliffs import find_cliffs, for_derived, squares
from opforge.explain.invariance import describe_invariance
from opforge.explain.work import Work, count_work, listed
from opforge.frontend.composite import table, types
from opforge.frontend.composite.context import Program
from opforge.ir.programs import Gradient
from opforge.ir.programs import Program as KernelProgram
from opforge.ir.remarks import Remark, Slowdown
from opforge.properties import batching, determinism, host_syncs
from opforge.properties.determinism import DEVICES, CallGraph, Pass, Source
from opforge.spec import forms
from opforge.spec.declarations import Library
from opforge.spec.diagnostics import UserError, count, suggestion

_REASONS = {
    Source.ATOMICS: "{} has 'accumulate: atomic'",
    Source.HANDWRITTEN: "opforge cannot see into the hand-written kernel of {}",
    Source.TORCH: "{} is not known to give the same bits every time",
    Source.GENERATOR: "{} calls rand() or randn(), and repeats only for the same seed",
}
_OVER_LISTS = {
    "cpu": ["the members of one dtype share a parallel region"],
    "cuda": [
        "the members of one dtype share launches, as many as fit in the parameters",
        "one whose tensors differ in layout, or have gaps, is launched on its own",
    ],
}
_ELEMENTWISE = "each element depends only on its own inputs"
_NO_CAUSE = (
    "nothing that it runs adds floats atomically, or is a torch function that may vary"
)


def explain(library: Library, ops: Sequence[CheckedOp], name: str) -> str:
    by_name = {checked.op.name: checked for checked in ops}
    graph = CallGraph(determinism.calls(ops))
    reports = (_Report(library, by_name, graph, op) for op in find(library, ops, name))
    texts = (render_plain("explain/report.txt.jinja", report=each) for each in reports)
    return "\n".join(texts).rstrip()


def find(library: Library, ops: Sequence[CheckedOp], name: str) -> list[CheckedOp]:
    """`name` is that of an op, of one overload, or of a form that `autogen` adds."""
    wanted = name.removeprefix(f"{library.name}.").removeprefix(f"{library.name}::")
    known: dict[str, list[CheckedOp]] = {}
    for checked in ops:
        schemas = [form.schema for form in forms.every_form(checked.op)]
        for word in {word for each in schemas for word in (each.name, each.full_name)}:
            known.setdefault(word, []).append(checked)
    if wanted not in known:
        hint = suggestion(wanted, known)
        raise UserError(f"opforge: error: {library.name} has no op '{name}'{hint}")
    return known[wanted]


@dataclass(frozen=True)
class _Report:
    """The facts about one op, for each section of the template."""

    library: Library
    ops: Mapping[str, CheckedOp]
    graph: CallGraph
    checked: CheckedOp

    def _reached(self) -> Iterator[tuple[Pass, list[CheckedOp], list[Program]]]:
        """Each pass, the ops whose forward it may run, and its tensor-level code."""
        for which in (Pass.FORWARD, Pass.BACKWARD):
            kernels, programs = list[CheckedOp](), list[Program]()
            for step in self.graph.steps(self.checked.op.name, which):
                match step.which, self.ops[step.op]:
                    case Pass.FORWARD, CompositeOp(body=body):
                        programs.append(body)
                    case Pass.FORWARD, checked:
                        kernels.append(checked)
                    case _, ShapedOp(derivatives=own) | CompositeOp(
                        derivatives=own
                    ) if own:
                        programs += [formula.program for formula in own.gradients]
            yield which, kernels, programs

    def schedules(self) -> dict[str, list[tuple[str, Sequence[Remark | str]]]]:
        return {device: list(self._parts(device)) for device in DEVICES}

    def _parts(self, device: str) -> Iterator[tuple[str, Sequence[Remark | str]]]:
        """Each kernel that the forward or the backward may run, with its remarks."""
        target, own = DEVICES[device], self.checked
        for which, kernels, programs in self._reached():
            if names := _torch_functions(programs):
                yield f"{which.value}, in torch", [", ".join(names)]
            for checked in kernels:
                label = self._label(which, checked)
                if written := [k for k in checked.op.handwritten if k.device == device]:
                    yield label, [f"calls {written[0].function}, which is hand-written"]
                    continue
                for note, remarks in variants.distinct(checked, target):
                    yield label + note, remarks
        for form in forms.foreach_forms(own.op)[:1]:
            yield f"forward, in {form.schema.name}", _OVER_LISTS[device]
        if not isinstance(own, PointwiseOp) or not (derivatives := own.derivatives):
            return
        if any(each.passes is None for each in derivatives.gradients):
            fused = variants.pointwise_remarks(own, derivatives.fused, target)
            yield "backward, with every gradient fused", fused

    def _label(self, which: Pass, checked: CheckedOp) -> str:
        is_own = checked is self.checked and which is Pass.FORWARD
        return which.value + ("" if is_own else f", in {checked.op.name}")

    def _shaped(self, device: str) -> Iterator[tuple[str, ShapedOp]]:
        """The shaped kernels that may run, unless they are hand-written."""
        for which, kernels, _ in self._reached():
            for checked in (each for each in kernels if isinstance(each, ShapedOp)):
                if all(each.device != device for each in checked.op.handwritten):
                    yield self._label(which, checked), checked

    def work(self, device: str) -> Iterator[tuple[str, Sequence[str]]]:
        for label, checked in self._shaped(device):
            works = _works(checked, device).items()
            lines = {program: tuple(_describe(work)) for program, work in works}
            for note, own in variants.grouped(checked, lines.__getitem__):
                yield label + note, own

    def _cliffs(self, device: str) -> Iterator[tuple[str, Slowdown]]:
        for label, checked in self._shaped(device):
            sources = (
                each
                for each in self.ops.values()
                if checked.op not in self.library.ops and each.op in self.library.ops
                if isinstance(each, ShapedOp) and each.op.body is checked.op.body
            )
            forwards = [w for each in sources for w in _works(each, device).values()]
            found = {
                program: tuple(find_cliffs(program, work, DEVICES[device], forwards))
                for program, work in _works(checked, device).items()
            }
            for note, cliffs in variants.grouped(checked, found.__getitem__):
                yield from ((label + note, cliff) for cliff in cliffs)

    def slowdowns(self) -> Iterator[tuple[str, str, Slowdown]]:
        for device, parts in self.schedules().items():
            derived = tuple(
                label
                for label, checked in self._shaped(device)
                if checked.op not in self.library.ops
                if label.startswith(Pass.BACKWARD.value)
            )
            for label, remarks in parts:
                said = (each.slowdown for each in remarks if isinstance(each, Remark))
                for slow in filter(None, said):
                    is_derived = label.startswith(derived)
                    yield device, label, for_derived(slow) if is_derived else slow
            yield from ((device, *cliff) for cliff in self._cliffs(device))

    def callees(self, checked: CheckedOp) -> list[CheckedOp] | None:
        """Of an op that has no autograd node of its own."""
        if isinstance(checked, CompositeOp) and not checked.derivatives:
            return [self.ops[op.name] for op in dict.fromkeys(checked.body.uses.ops)]
        return None

    def saved(self, checked: CheckedOp) -> Iterator[tuple[str, list[str]]]:
        """Each input that has a gradient, and the tensors that it saves."""
        declared = checked.op.schema.arguments + checked.op.schema.results
        for each in checked.derivatives.gradients if checked.derivatives else ():
            saves = (
                [(each.position, each.saves)]
                if isinstance(each, Gradient)
                else zip(each.targets, each.saves, strict=True)
            )
            for target, kept in saves:
                tensors = [declared[at].name for at in kept if declared[at].is_tensor]
                yield declared[target].name, tensors

    def residuals(self, checked: CheckedOp) -> list[str]:
        return residuals.listed(checked)

    def batching(self) -> list[str]:
        return batching.describe(self.checked)

    def synchronisations(self) -> Iterator[str]:
        for which, kernels, programs in self._reached():
            for checked in (each for each in kernels if isinstance(each, ShapedOp)):
                if most := host_syncs.fetch_count(checked):
                    sizes = count(most, "size")
                    yield f"{which.value}: {checked.op.name} waits for {sizes}"
            for name in chain(*map(host_syncs.torch_functions, programs)):
                yield f"{which.value}: torch.{name} may wait, if it runs"
        if isinstance(own := self.checked, PointwiseOp) and own.derivatives:
            bodies = (each.function.body for each in own.derivatives.recorded.variants)
            if any(ir.contains(ir.Check | ir.Loop, *b.statements) for b in bodies):
                yield "backward: under create_graph=True, a check or a loop may wait"

    def verdicts(self) -> verdicts.Verdicts:
        return verdicts.of(self.graph, [self.checked.op])

    def invariance(self) -> Iterator[str]:
        return describe_invariance(self.checked, self.ops, self.graph)

    def reasons(self) -> list[str]:
        """For those verdicts."""
        causes = chain(*(self.graph.causes(self.checked.op.name, p) for p in Pass))
        if found := sorted({_REASONS[c.source].format(c.name) for c in causes}):
            return found
        return [_ELEMENTWISE if isinstance(self.checked, PointwiseOp) else _NO_CAUSE]

    def _private(self) -> list[CheckedOp]:
        return [each for each in self.ops.values() if each.op not in self.library.ops]

    def _compiled(self) -> list[CheckedOp]:
        """The op, and those that were derived from it."""
        op = self.checked.op
        stem = f"{forms.private_name(op.schema.name)}_"
        alike = (each for each in self._private() if each.op.name.startswith(stem))
        return [self.checked, *(each for each in alike if each.op.body is op.body)]

    def kernels(self) -> list[str]:
        return [line for each in self._compiled() for line in variants.counts(each)]

    def files(self) -> Iterator[str]:
        """By path within the package."""
        name = self.library.name
        own = fragment(name, self._compiled())
        yield from sorted(own.files)
        for kernel in self.checked.op.handwritten:
            yield from (f"csrc/handwritten/{kernel.device}/{s}" for s in kernel.sources)
        shared = [*dict(package.glue(name, own, [])), "__init__.py"]
        if own.formulas:  # They call these when they run as tensor ops.
            callees = [op for op in self._private() if isinstance(op, PointwiseOp)]
            shared += fragment(name, callees).files
        yield from (f"{path} (shared)" for path in shared)


def _works(checked: ShapedOp, device: str) -> dict[KernelProgram, Work]:
    each = ((v, b) for v in checked.kernel.variants for b in v.program.buffers)
    halves = frozenset(b.name for variant, b in each if variant.dtype(b).bits < 32)
    return {
        program: count_work(program, plan.launches[DEVICES[device]], halves)
        for program, plan in checked.plans.items()
    }


def _describe(work: Work) -> Iterator[str]:
    for launch in work.launches:
        sizes = ", ".join(dict.fromkeys(s.name for _, s in squares(launch, work)))
        yield f"{launch}  [quadratic in {sizes}]" if sizes else str(launch)
    alike: dict[str, list[str]] = {}
    for space in work.workspaces:
        alike.setdefault(f"{space.dtype}[{space.elements}]", []).append(space.name)
    yield from (f"workspace {size}: {listed(own)}" for size, own in alike.items())


def _torch_functions(programs: list[Program]) -> list[str]:
    """Those that give tensors."""
    used = (function for program in programs for function in program.uses.functions)
    public = (f for f in used if f.name in table.FUNCTIONS or f is table.INDEX)
    return sorted({f.name for f in public if types.holds_tensors(f.result)})
