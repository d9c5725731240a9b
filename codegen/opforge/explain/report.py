"""The text that `opforge explain` prints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opforge import ir
from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.emit import verdicts
from opforge.emit.fragments import fragment
from opforge.explain import variants
from opforge.frontend.composite import table, types
from opforge.frontend.composite.context import Program
from opforge.ir.remarks import Remark
from opforge.properties import determinism, host_syncs
from opforge.properties.determinism import DEVICES, CallGraph, Pass, Source
from opforge.spec import forms
from opforge.spec.declarations import Library
from opforge.spec.diagnostics import UserError, count, suggestion

_REASONS = {
    Source.ATOMICS: "{} has 'accumulate: atomic'",
    Source.HANDWRITTEN: "opforge cannot see into the hand-written kernel of {}",
    Source.TORCH: "{} is not known to give the same bits every time",
}


def explain(library: Library, ops: Sequence[CheckedOp], name: str) -> str:
    by_name = {checked.op.name: checked for checked in ops}
    graph = CallGraph(determinism.calls(ops))
    found = find(library, ops, name)
    return "\n\n".join(_Report(library, by_name, graph, each).text() for each in found)


def find(library: Library, ops: Sequence[CheckedOp], name: str) -> list[CheckedOp]:
    """`name` is that of an op, of one overload, or of a form that `autogen` adds."""
    wanted = name.removeprefix(f"{library.name}.").removeprefix(f"{library.name}::")
    known: dict[str, list[CheckedOp]] = {}
    for checked in ops:
        schemas = [form.schema for form in forms.forms(checked.op)]
        for word in {word for each in schemas for word in (each.name, each.full_name)}:
            known.setdefault(word, []).append(checked)
    if wanted not in known:
        hint = suggestion(wanted, known)
        raise UserError(f"opforge: error: {library.name} has no op '{name}'{hint}")
    return known[wanted]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _line(said: Remark | str) -> str:
    return said if isinstance(said, str) else f"{said.choice}  [{said.pass_name}]"


def _programs(checked: CheckedOp, which: Pass) -> list[Program]:
    """The tensor-level code that a pass runs itself."""
    if isinstance(checked, PointwiseOp):
        return []
    if which is Pass.FORWARD:
        return [checked.body] if isinstance(checked, CompositeOp) else []
    formulas = checked.derivatives.gradients if checked.derivatives else ()
    return [formula.program for formula in formulas]


def _saved(checked: CheckedOp) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The position of each input that has a gradient, and those that it saves."""
    if isinstance(checked, PointwiseOp):
        for gradient in checked.derivatives.gradients if checked.derivatives else ():
            yield gradient.position, gradient.saves
    else:
        for formula in checked.derivatives.gradients if checked.derivatives else ():
            yield from zip(formula.targets, formula.saves, strict=True)


def _torch_functions(programs: list[Program]) -> list[str]:
    """Those that give tensors."""
    used = (function for program in programs for function in program.uses.functions)
    public = (f for f in used if f.name in table.FUNCTIONS or f is table.INDEX)
    return sorted({f.name for f in public if types.holds_tensors(f.result)})


@dataclass(frozen=True)
class _Report:
    library: Library
    ops: Mapping[str, CheckedOp]
    graph: CallGraph
    checked: CheckedOp

    def text(self) -> str:
        op = self.checked.op
        sections = {
            **{f"Schedule on {device}": self._schedule(device) for device in DEVICES},
            "Slow schedules": self._slow() or ["none"],
            "Autograd": self._autograd(self.checked),
            "Synchronisations on cuda": self._synchronisations() or ["none"],
            "Determinism": self._determinism(),
            "Kernels compiled": self._kernels(),
            "Generated files": self._files(),
        }
        line, _, _ = op.schema.span.locate()
        lines = [
            str(op.schema),
            f"A {op.kind.value} op, at {op.schema.span.source.name}:{line}.",
        ]
        for title, body in sections.items():
            lines += ["", title, *_indented(body)]
        return "\n".join(lines)

    def _reached(self, which: Pass) -> tuple[list[CheckedOp], list[Program]]:
        """The compiled ops whose forward a pass may run, and its tensor-level code."""
        steps = self.graph.steps(self.checked.op.name, which)
        programs = [
            p for step in steps for p in _programs(self.ops[step.op], step.which)
        ]
        run = (self.ops[step.op] for step in steps if step.which is Pass.FORWARD)
        return [each for each in run if not isinstance(each, CompositeOp)], programs

    def _parts(self, device: str) -> Iterator[tuple[str, Sequence[Remark | str]]]:
        """Each kernel that the forward or the backward may run, with its remarks."""
        target, own = DEVICES[device], self.checked
        for which in (Pass.FORWARD, Pass.BACKWARD):
            reached, programs = self._reached(which)
            if names := _torch_functions(programs):
                yield f"{which.value}, in torch", [", ".join(names)]
            for checked in reached:
                is_own = checked is own and which is Pass.FORWARD
                label = which.value + ("" if is_own else f", in {checked.op.name}")
                if written := [k for k in checked.op.handwritten if k.device == device]:
                    yield label, [f"calls {written[0].function}, which is hand-written"]
                    continue
                for note, remarks in variants.distinct(checked, target):
                    yield label + note, remarks
        if not isinstance(own, PointwiseOp) or not (derivatives := own.derivatives):
            return
        if any(each.passes is None for each in derivatives.gradients):
            fused = variants.pointwise_remarks(own, derivatives.fused, target)
            yield "backward, with every gradient fused", fused

    def _schedule(self, device: str) -> list[str]:
        return [
            line
            for label, remarks in self._parts(device)
            for line in [f"{label}:", *_indented(map(_line, remarks))]
        ] or ["nothing is launched"]

    def _slow(self) -> list[str]:
        found = dict.fromkeys(
            (f"{device}, {label}: {slow.reason}", f"  to avoid it, {slow.advice}")
            for device in DEVICES
            for label, remarks in self._parts(device)
            for remark in remarks
            if isinstance(remark, Remark) and (slow := remark.slowdown)
        )
        return [line for lines in found for line in lines]

    def _autograd(self, checked: CheckedOp) -> list[str]:
        schema, derivatives = checked.op.schema, checked.derivatives
        names = [parameter.name for parameter in schema.arguments + schema.results]
        if checked.refusal:
            return ["its grad_order is 0, so it saves nothing, and its backward raises"]
        if isinstance(checked, CompositeOp) and not derivatives:
            lines = ["no node of its own: each call inside saves what it needs"]
            for op in dict.fromkeys(checked.body.uses.ops):
                lines += [f"{op.name}:", *_indented(self._autograd(self.ops[op.name]))]
            return lines
        tensors = {p.name for p in schema.tensors + schema.results}
        lines = []
        for target, saves in _saved(checked):
            listed = ", ".join(names[at] for at in saves if names[at] in tensors)
            lines.append(
                f"the gradient of {names[target]} saves {listed or 'no tensor'}"
            )
        return lines or ["it has no gradient, and saves nothing"]

    def _synchronisations(self) -> list[str]:
        found = []
        for which in (Pass.FORWARD, Pass.BACKWARD):
            reached, programs = self._reached(which)
            for checked in (each for each in reached if isinstance(each, ShapedOp)):
                if most := host_syncs.fetch_count(checked):
                    sizes = count(most, "size")
                    found.append(f"{which.value}: {checked.op.name} waits for {sizes}")
            found += [
                f"{which.value}: torch.{name} may wait, if it runs"
                for program in programs
                for name in host_syncs.torch_functions(program)
            ]
        if isinstance(own := self.checked, PointwiseOp) and own.derivatives:
            bodies = (each.function.body for each in own.derivatives.recorded.variants)
            if any(
                isinstance(s, ir.Check | ir.Loop) for b in bodies for s in ir.walk(b)
            ):
                found.append(
                    "backward: under create_graph=True, a check or a loop may wait"
                )
        return list(dict.fromkeys(found))

    def _determinism(self) -> list[str]:
        op, lines = self.checked.op, []
        for device, passes in verdicts.of(self.graph, [op]).items():
            if len(set(passes.values())) == 1:
                lines.append(f"{device}: {passes[Pass.FORWARD.value]}")
            else:
                lines += [f"{device}, {on}: {text}" for on, text in passes.items()]
        causes = {c for which in Pass for c in self.graph.causes(op.name, which)}
        lines += sorted(f"why: {_REASONS[c.source].format(c.name)}" for c in causes)
        if isinstance(self.checked, PointwiseOp) and not causes:
            lines.append("why: each element depends only on its own inputs")
        elif not causes:
            lines.append(
                "why: nothing that it runs adds floats atomically, or is a torch "
                "function that may vary"
            )
        return list(dict.fromkeys(lines))

    def _private(self) -> list[CheckedOp]:
        return [each for each in self.ops.values() if each.op not in self.library.ops]

    def _compiled(self) -> list[CheckedOp]:
        """The op, and those that were derived from it."""
        op = self.checked.op
        alike = (
            e for e in self._private() if e.op.name.startswith(f"_{op.schema.name}_")
        )
        return [self.checked, *(each for each in alike if each.op.body is op.body)]

    def _kernels(self) -> list[str]:
        lines = [line for each in self._compiled() for line in variants.counts(each)]
        return lines or ["none: it is made of other ops"]

    def _files(self) -> list[str]:
        name = self.library.name
        own = fragment(name, self._compiled())
        foreign = [
            f"csrc/handwritten/{kernel.device}/{source}"
            for kernel in self.checked.op.handwritten
            for source in kernel.sources
        ]
        glue = {
            "formulas": own.formulas,
            "shapes": own.shapes,
            "tensor_code": own.functions,
        }
        shared = [f"csrc/torch/{stem}.cpp" for stem, used in glue.items() if used]
        if own.formulas:  # They call these when they run as tensor ops.
            callees = [
                each for each in self._private() if isinstance(each, PointwiseOp)
            ]
            shared += fragment(name, callees).files
        shared += ["csrc/torch/library.cpp", "__init__.py"]
        paths = [*sorted(own.files), *foreign, *(f"{path} (shared)" for path in shared)]
        return [f"generated/{name}/{path}" for path in paths]
