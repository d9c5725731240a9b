"""The text that `opforge explain` prints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opforge import ir
from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.emit import verdicts
from opforge.emit.parts import parts
from opforge.explain import variants
from opforge.frontend.composite import table, types
from opforge.frontend.composite.context import Program
from opforge.ir.remarks import Remark
from opforge.properties import determinism, host_syncs
from opforge.properties.determinism import DEVICES, Causes, Pass, Source
from opforge.spec import forms
from opforge.spec.declarations import Library, Op
from opforge.spec.diagnostics import UserError, count, suggestion

_SUFFIXES = {"cpu": "cpp", "cuda": "cu"}
_REASONS = {
    Source.ATOMICS: "{} has 'accumulate: atomic'",
    Source.HANDWRITTEN: "opforge cannot see into the hand-written kernel of {}",
    Source.TORCH: "{} is not known to give the same bits every time",
}


def explain(library: Library, ops: Sequence[CheckedOp], name: str) -> str:
    by_op, causes = {checked.op: checked for checked in ops}, determinism.causes(ops)
    found = find(library, ops, name)
    return "\n\n".join(_Report(library, by_op, causes, each).text() for each in found)


def find(library: Library, ops: Sequence[CheckedOp], name: str) -> list[CheckedOp]:
    """`name` is that of an op, of one overload, or of a form that `autogen` adds."""
    wanted = name.removeprefix(f"{library.name}.").removeprefix(f"{library.name}::")
    names = {
        checked.op: {
            word
            for form in forms.forms(checked.op)
            for word in (form.schema.name, form.schema.full_name)
        }
        for checked in ops
    }
    found = [checked for checked in ops if wanted in names[checked.op]]
    if not found:
        hint = suggestion(wanted, {word for each in names.values() for word in each})
        raise UserError(f"opforge: error: {library.name} has no op '{name}'{hint}")
    return found


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _line(remark: Remark | str) -> str:
    if isinstance(remark, str):
        return remark
    return f"{remark.choice}  [{remark.pass_name}]"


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
    return sorted(
        {
            function.name
            for program in programs
            for function in program.uses.functions
            if types.holds_tensors(function.result)
            and (function.name in table.FUNCTIONS or function is table.INDEX)
        }
    )


@dataclass(frozen=True)
class _Report:
    library: Library
    ops: Mapping[Op, CheckedOp]
    causes: Causes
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
        seen: dict[tuple[Op, Pass], None] = {}
        programs: list[Program] = []

        def visit(checked: CheckedOp, now: Pass) -> None:
            if (checked.op, now) in seen:
                return
            seen[checked.op, now] = None
            programs.extend(own := _programs(checked, now))
            for callee in (op for program in own for op in program.uses.ops):
                visit(self.ops[callee], Pass.FORWARD)
            if isinstance(checked, CompositeOp) and not checked.derivatives:
                for callee in checked.body.uses.ops:
                    visit(self.ops[callee], now)

        visit(self.checked, which)
        run = (self.ops[op] for op, now in seen if now is Pass.FORWARD)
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
                label = (
                    which.value if is_own else f"{which.value}, in {checked.op.name}"
                )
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
        if isinstance(checked, CompositeOp) and not derivatives:
            lines = ["no node of its own: each call inside saves what it needs"]
            for op in dict.fromkeys(checked.body.uses.ops):
                lines += [f"{op.name}:", *_indented(self._autograd(self.ops[op]))]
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
        own = self.checked
        recorded = (
            own.derivatives.recorded.variants
            if isinstance(own, PointwiseOp) and own.derivatives
            else ()
        )
        statements = (s for each in recorded for s in ir.walk(each.function.body))
        if any(isinstance(statement, ir.Check | ir.Loop) for statement in statements):
            found.append(
                "backward: under create_graph=True, a check or a loop may wait"
            )
        return list(dict.fromkeys(found))

    def _determinism(self) -> list[str]:
        found = verdicts.of(self.causes, [self.checked.op])
        lines = []
        for device, passes in found.items():
            if len(set(passes.values())) == 1:
                lines.append(f"{device}: {passes[Pass.FORWARD.value]}")
            else:
                lines += [
                    f"{device}, {which}: {text}" for which, text in passes.items()
                ]
        causes = {c for which in Pass for c in self.causes[self.checked.op, which]}
        lines += sorted(f"why: {_REASONS[c.source].format(c.name)}" for c in causes)
        if isinstance(self.checked, PointwiseOp) and not causes:
            lines.append("why: each element depends only on its own inputs")
        elif not causes:
            lines.append(
                "why: nothing that it runs adds floats atomically, or is a torch "
                "function that may vary"
            )
        return list(dict.fromkeys(lines))

    def _compiled(self) -> list[CheckedOp]:
        """The op, and those that were derived from it."""
        declared = set(self.library.ops)
        prefix = f"_{self.checked.op.schema.name}_"
        derived = [
            each
            for op, each in self.ops.items()
            if op not in declared
            and op.name.startswith(prefix)
            and op.body is self.checked.op.body
        ]
        return [self.checked, *derived]

    def _kernels(self) -> list[str]:
        lines = []
        for checked in self._compiled():
            if isinstance(checked, PointwiseOp):
                kernels = {"forward": checked.forward}
                if checked.derivatives:
                    kernels["backward"] = checked.derivatives.fused
                lines += [
                    f"{which}: {len(kernel.variants)} on each device, one for each "
                    "choice of dtype, static value and optional argument"
                    for which, kernel in kernels.items()
                ]
            elif isinstance(checked, ShapedOp):
                lines.append(variants.kernel_counts(checked))
        return lines or ["none: it is made of other ops"]

    def _files(self) -> list[str]:
        stems: list[str] = []
        glue = ["library"]
        for checked in self._compiled():
            if isinstance(checked, ShapedOp):
                stems += parts(checked.kernel, checked.plans)
            elif isinstance(checked, PointwiseOp):
                stems.append(checked.op.name)
            if isinstance(checked, PointwiseOp) and checked.derivatives:
                stems.append(f"{checked.op.name}-backward")
                glue.append("formulas")
            glue += ["shapes"] * isinstance(checked, ShapedOp)
            if _programs(checked, Pass.FORWARD) or _programs(checked, Pass.BACKWARD):
                glue.append("tensor_code")
        # What formulas call when they run as tensor ops.
        shared = [
            stem
            for op, each in self.ops.items()
            if "formulas" in glue and op not in self.library.ops
            if isinstance(each, PointwiseOp)
            for stem in [op.name, *[f"{op.name}-backward"] * bool(each.derivatives)]
        ]
        root = f"generated/{self.library.name}"
        return [
            *(
                f"{root}/csrc/{device}/{stem}.{suffix}{' (shared)' * (stem in shared)}"
                for device, suffix in _SUFFIXES.items()
                for stem in stems + shared
            ),
            *(
                f"{root}/csrc/handwritten/{kernel.device}/{name}"
                for kernel in self.checked.op.handwritten
                for name in kernel.sources
            ),
            *(f"{root}/csrc/torch/{name}.cpp (shared)" for name in dict.fromkeys(glue)),
            f"{root}/__init__.py (shared)",
        ]
