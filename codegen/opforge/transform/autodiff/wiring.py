"""The formulas by which an op and its derived kernels call one another.

They are written in the language of derivatives.yaml, and lowered like any others.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from opforge.frontend.composite.context import Routine
from opforge.frontend.composite.programs import Programs
from opforge.frontend.composite.records import Determinism, TorchFunction
from opforge.frontend.composite.types import TENSOR, Maybe
from opforge.frontend.environment import Environment
from opforge.ir.programs import ShapedKernel
from opforge.spec.declarations import Derivative, Formula, Library, Op
from opforge.spec.diagnostics import Report
from opforge.spec.schema import Parameter
from opforge.spec.text import Text
from opforge.transform.autodiff.kernels import DerivedKernels
from opforge.transform.autodiff.tensor_formulas import (
    MASK,
    TensorDerivatives,
    lower_entry,
)


def _routine(name: str, first: str, rest: str = "") -> Routine:
    """See runtime/torch/tensors/values.h. A first operand of None gives None."""
    operands = ", ".join(f"{{{at}}}" for at in range(rest.count(":") + 1))
    spelling, trust = f"of::{name}({operands})", Determinism.REPRODUCIBLE
    plain = TorchFunction(name, f"x: {first}, {rest}", spelling, TENSOR, trust, False)
    optional = f"x: {first} = None, {rest}"
    return Routine((plain, replace(plain, signature=optional, result=Maybe(TENSOR))))


_NO_THIRD_ORDER = "has derivatives up to the second order"

_ROUTINES = {
    "widened": _routine("widened", "Tensor"),
    "hollow": _routine("hollow", "Described", "widens: bool = False"),
    "seed_of": _routine(
        "seed_of", "Described", "seed: Tensor = None, wanted: bool = True"
    ),
}


class Wiring:
    """`foreign` are the tensors that have a gradient, though the kernels give none."""

    def __init__(
        self, op: Op, derived: DerivedKernels, foreign: Collection[Parameter]
    ) -> None:
        self._op, self._derived, self._foreign = op, derived, foreign
        self._arguments = _with_numbered_names(op).schema.arguments
        self._inputs = [
            self._arguments[op.schema.arguments.index(p)] for p in derived.inputs
        ]

    def of_op(
        self, inputs: Collection[Parameter], outputs: Collection[Parameter]
    ) -> TensorDerivatives:
        """The gradients of some inputs, and the tangents of some results."""
        derived, op = self._derived, _with_numbered_names(self._op)
        results = [
            op.schema.results[self._op.schema.results.index(r)] for r in derived.outputs
        ]
        x = self._inputs
        wanted = [
            p if own in inputs else None
            for p, own in zip(x, derived.inputs, strict=True)
        ]
        given = [
            r if own in outputs else None
            for r, own in zip(results, derived.outputs, strict=True)
        ]
        needs = [derived.needs[p] for p in derived.inputs if p in inputs]
        found = self._lower(
            op,
            [self._per_input(wanted, derived.backward, _seeds(results), needs=needs)],
            [self._per_output(given, derived.tangent, _tangents(x))] if outputs else [],
        )
        [gradients], arguments = found.gradients, self._op.schema.arguments
        saves = tuple(
            tuple(
                at for at in some if at < len(arguments) and arguments[at].name in names
            )
            for some, names in zip(gradients.saves, needs, strict=True)
        )
        return replace(found, gradients=(replace(gradients, saves=saves),))

    def of_kernel(self, kernel: ShapedKernel) -> TensorDerivatives:
        derived, op = self._derived, _with_numbered_names(kernel.op)
        own, results = op.schema.arguments[len(self._arguments) :], op.schema.results
        inputs, outputs = len(derived.inputs), len(derived.outputs)
        x = self._inputs
        tangents: list[Formula] = []
        if kernel is derived.backward:
            g, flags = own[:outputs], _names(own[outputs:])
            u = self._seeds_if_wanted(results, flags)
            gradients = [
                self._per_output(g, derived.tangent, u),
                *self._second_derivative(_names(g), u),
            ]
            terms = [self._call(kernel, _tangents(g), flags=flags)]
            if derived.hessian:
                terms.append(
                    self._call(derived.hessian, _names(g), _tangents(x), flags=flags)
                )
            tangents = [_sum(results, terms)]
        elif kernel is derived.tangent:
            v, g = own, tuple(results)
            gradients = [
                self._per_input(v, derived.backward, _seeds(g)),
                *self._second_derivative(_seeds(g), _names(v)),
            ]
            terms = [self._call(kernel, _tangents(v))]
            if derived.curvature:
                terms.append(self._call(derived.curvature, _names(v), _tangents(x)))
            tangents = [_sum(results, terms)]
        elif kernel is derived.hessian:
            assert derived.curvature
            g, v = own[:outputs], own[outputs : outputs + inputs]
            u = self._seeds_if_wanted(results, _names(own[outputs + inputs :]))
            gradients = [
                self._per_output(g, derived.curvature, _names(v), u),
                self._per_input(v, kernel, _names(g), u),
                *self._refusals(derived.inputs, _NO_THIRD_ORDER),
            ]
        else:
            assert derived.hessian
            v, w = own[:inputs], own[inputs:]
            gradients = [
                self._per_input(v, derived.hessian, _seeds(results), _names(w)),
                self._per_input(w, derived.hessian, _seeds(results), _names(v)),
                *self._refusals(derived.inputs, _NO_THIRD_ORDER),
            ]
        refused = self._refusals(self._foreign, "has no second derivative by '{}'")
        # With no formula, a tangent comes from the gradients, and so is refused too.
        return self._lower(op, gradients + refused, [] if refused else tangents)

    def _second_derivative(
        self, seeds: list[str], directions: list[str]
    ) -> list[Formula]:
        """The gradient, by the inputs, of a first derivative."""
        if hessian := self._derived.hessian:
            return [self._per_input(self._inputs, hessian, seeds, directions)]
        return [_formula([p], "0") for p in self._inputs]

    def _refusals(self, tensors: Collection[Parameter], reason: str) -> list[Formula]:
        advice = "for more, give it formulas in derivatives.yaml"
        return [
            _formula([own], f"check(False, {message!r})\nreturn 0")
            for p, own in zip(self._op.schema.arguments, self._arguments, strict=True)
            if p in tensors and p.name in self._derived.reads
            if (message := f"'{self._op.name}' {reason.format(p.name)}; {advice}")
        ]

    def _seeds_if_wanted(
        self, results: Sequence[Parameter], flags: list[str]
    ) -> list[str]:
        """A result that was not wanted is empty, and so is its seed."""
        every = zip(self._inputs, _seeds(results), flags or ["True"], strict=True)
        return [f"seed_of({x.name}, {seed}, {flag})" for x, seed, flag in every]

    def _call(
        self,
        kernel: ShapedKernel,
        *tensors: list[str],
        flags: Sequence[str] = (),
        needs: Sequence[Collection[str]] = (),
    ) -> str:
        """`needs` has the tensors that are saved for each of a formula's targets."""
        widens, given = kernel is not self._derived.backward, []
        prefix = "widened" if widens else ""
        for p, own in zip(self._op.schema.arguments, self._arguments, strict=True):
            users = [f"{MASK}[{at}]" for at, each in enumerate(needs) if p.name in each]
            is_read = bool(users) if needs else p.name in self._derived.reads
            whole, hollow = f"{prefix}({own.name})", f"hollow({own.name}, {widens})"
            if 0 < len(users) < len(needs):
                whole += f" if {' or '.join(users)} else {hollow}"
            given.append((whole if is_read else hollow) if p.is_tensor else own.name)
        given += [f"{prefix}({name})" for names in tensors for name in names]
        return f"{kernel.op.schema.name}({', '.join([*given, *flags])})"

    def _per_input(
        self,
        targets: Sequence[Parameter | None],
        kernel: ShapedKernel,
        *tensors: list[str],
        needs: Sequence[Collection[str]] = (),
    ) -> Formula:
        """Calls a kernel that has a result for each input. Not all need be targets."""
        real = list(filter(None, targets))
        if len(targets) == 1:
            return _formula(real, self._call(kernel, *tensors, needs=needs))
        flags = [f"{MASK}[{real.index(p)}]" if p else "False" for p in targets]
        items = (
            f"found[{at}] if {flags[at]} else None" for at, p in enumerate(targets) if p
        )
        call = self._call(kernel, *tensors, flags=flags, needs=needs)
        return _formula(real, f"found = {call}\nreturn {', '.join(items)}")

    def _per_output(
        self,
        targets: Sequence[Parameter | None],
        kernel: ShapedKernel,
        *tensors: list[str],
    ) -> Formula:
        real, call = list(filter(None, targets)), self._call(kernel, *tensors)
        if len(real) == len(targets):
            return _formula(real, call)
        items = (f"found[{at}]" for at, p in enumerate(targets) if p)
        return _formula(real, f"found = {call}\nreturn {', '.join(items)}")

    def _lower(
        self, op: Op, gradients: list[Formula], tangents: list[Formula]
    ) -> TensorDerivatives:
        callees = tuple(kernel.op for kernel in self._derived.kernels)
        report = Report()
        programs = Programs(
            Environment(Library("", (), callees, {}, frozenset())), report, _ROUTINES
        )
        entry = Derivative(op.schema.span, tuple(gradients), tuple(tangents))
        found = lower_entry(programs, op, entry, {})
        assert not any(report), "\n".join(map(str, report))
        return replace(found, is_transposable=True)


def _with_numbered_names(op: Op) -> Op:
    """Numbered names meet none of those that have a meaning in a formula."""
    schema = op.schema
    every = enumerate(schema.arguments + schema.results)
    named = tuple(
        replace(p, name=f"{p.name}_{at}", keyword_only=False, has_default=False)
        for at, p in every
    )
    count = len(schema.arguments)
    return replace(
        op,
        schema=replace(schema, arguments=named[:count], results=named[count:]),
        types=(),
    )


def _names(parameters: Sequence[Parameter]) -> list[str]:
    return [p.name for p in parameters]


def _seeds(results: Sequence[Parameter]) -> list[str]:
    return [f"grad_{r.name}" for r in results]


def _tangents(tensors: Sequence[Parameter]) -> list[str]:
    return [f"{t.name}_t" for t in tensors]


def _sum(results: Sequence[Parameter], calls: list[str]) -> Formula:
    if len(results) == 1 or len(calls) == 1:
        return _formula(results, " + ".join(calls))
    sums = (f"first[{at}] + second[{at}]" for at in range(len(results)))
    return _formula(
        results, f"first, second = {', '.join(calls)}\nreturn {', '.join(sums)}"
    )


def _formula(targets: Sequence[Parameter], text: str) -> Formula:
    return Formula(tuple(targets), Text.standalone("<derived>", text))
