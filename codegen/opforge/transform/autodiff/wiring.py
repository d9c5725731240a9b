"""The formulas by which an op and its derived kernels call one another.

With the names of `Derived`, the derivatives by each kind of argument are:

| Of | By the inputs x | By the seeds g | By the directions v |
|---|---|---|---|
| the op | `backward` | | |
| `backward` | `hessian` | `tangent` | |
| `tangent` | `hessian` | | `backward` |
| `hessian` | an error | `curvature` | `hessian` |
| `curvature` | an error | | `hessian` |

Residuals follow from x, so they have no derivatives of their own: `hessian` has those.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import compress
from typing import TypeAlias

from opforge.frontend.composite import ir, types
from opforge.frontend.composite.derivatives import TensorDerivatives, TensorFormula
from opforge.spec.declarations import Op
from opforge.spec.schema import Parameter
from opforge.transform.autodiff.formula_builder import FormulaBuilder
from opforge.transform.autodiff.kernels import Derived, DerivedKernels
from opforge.transform.autodiff.vocabulary import gradients_of, tangents_of

_ADVICE = "for more, give it formulas in derivatives.yaml"
_NO_THIRD_ORDER = f"has derivatives up to the second order; {_ADVICE}"
_NOT_BY_THIS = f"has no second derivative by '{{}}'; {_ADVICE}"
_PAST_ORDER = (
    "has no second derivative, since its grad_order is 1; raise that in ops.yaml"
)

_GIVE_GRADIENTS = (Derived.BACKWARD, Derived.HESSIAN)

_Tensors: TypeAlias = Sequence[Parameter]
_Targets: TypeAlias = Sequence[Parameter | None]
"""For each result of a kernel, the tensor whose derivative it is, if it is used."""
_Needs: TypeAlias = Mapping[Parameter, Collection[str]]
"""The tensors that are saved for each of a formula's targets."""
_ALL: _Needs = {}


class Wiring:
    """Builds the formulas of an op, or of its kernel that has a role."""

    def __init__(
        self, primal: Op, derived: DerivedKernels, role: Derived | None = None
    ) -> None:
        self._primal, self._derived, self._role = primal, derived, role
        self._op = _with_numbered_names(derived.kernels[role].op if role else primal)
        schema, arguments = self._op.schema, primal.schema.arguments
        self._arguments = dict(zip(arguments, schema.arguments, strict=False))
        """The owner's name for each of the primal op's arguments, which come first."""
        self._inputs = [self._arguments[p] for p in derived.inputs]
        self._seeds = gradients_of(schema.results)
        own = schema.arguments[len(arguments) :]
        self._residuals = derived.residuals if role is None else ()
        if role is Derived.BACKWARD and (count := len(derived.residuals)):
            own, self._residuals = own[:-count], own[-count:]
        self._linear = [p for p in own if p.is_tensor]
        self._flags = [p for p in own if not p.is_tensor]

    def of_op(
        self, inputs: Collection[Parameter], outputs: Collection[Parameter]
    ) -> TensorDerivatives:
        """The gradients of some of an op's inputs, and the tangents of some results."""
        derived, schema = self._derived, self._primal.schema
        results = dict(zip(schema.results, self._op.schema.results, strict=True))
        needs = {self._arguments[p]: n for p, n in derived.needs.items() if p in inputs}
        seeds = gradients_of(results[r] for r in derived.outputs)
        wanted = [p if p in needs else None for p in self._inputs]
        gradients = self._formula(wanted, Derived.BACKWARD, seeds, needs)
        names = dict(enumerate(p.name for p in schema.arguments))
        saves = tuple(
            tuple(at for at in read if names.get(at) in needed)
            for read, needed in zip(gradients.saves, needs.values(), strict=True)
        )
        given = [results[r] if r in outputs else None for r in derived.outputs]
        along = tangents_of(self._inputs)
        tangents = (self._formula(given, Derived.TANGENT, along),) if outputs else ()
        return TensorDerivatives((replace(gradients, saves=saves),), tangents)

    def of_kernel(self, foreign: Collection[Parameter]) -> TensorDerivatives:
        """`foreign` tensors have a gradient, though the kernels give none."""
        own, seeds, inputs = self._linear, self._seeds, self._derived.inputs
        first, v = own[: -len(inputs)], own[-len(inputs) :]
        tangents: tuple[TensorFormula, ...] = ()
        match self._role:
            case Derived.BACKWARD:
                gradients = [self._formula(own, Derived.TANGENT, seeds)]
                gradients += self._second_derivative([*own, *seeds])
                tangents = (self._product_rule(Derived.BACKWARD, Derived.HESSIAN),)
            case Derived.TANGENT:
                gradients = [self._formula(own, Derived.BACKWARD, seeds)]
                gradients += self._second_derivative([*seeds, *own])
                tangents = (self._product_rule(Derived.TANGENT, Derived.CURVATURE),)
            case Derived.HESSIAN:
                gradients = [
                    self._formula(first, Derived.CURVATURE, [*v, *seeds]),
                    self._formula(v, Derived.HESSIAN, [*first, *seeds]),
                    *self._refusals(inputs, _NO_THIRD_ORDER),
                ]
            case _:
                gradients = [
                    self._formula(first, Derived.HESSIAN, [*seeds, *v]),
                    self._formula(v, Derived.HESSIAN, [*seeds, *first]),
                    *self._refusals(inputs, _NO_THIRD_ORDER),
                ]
        if self._primal.grad_order < 2:
            refused = self._refusals([*inputs, *foreign], _PAST_ORDER)
        else:
            refused = self._refusals(foreign, _NOT_BY_THIS)
        # With no formula, a tangent comes from the gradients, and so is refused too.
        return TensorDerivatives((*gradients, *refused), () if refused else tangents)

    def _builder(
        self, targets: _Targets, role: Derived | None = None
    ) -> FormulaBuilder:
        callees = self._primal, *(each.op for each in self._derived.kernels.values())
        is_given = self._role is None and role is Derived.BACKWARD
        saved = self._residuals if is_given else ()
        return FormulaBuilder(self._op, list(filter(None, targets)), callees, saved)

    def _second_derivative(self, operands: _Tensors) -> list[TensorFormula]:
        """The gradients, by the inputs, of a first derivative."""
        if Derived.HESSIAN in self._derived.kernels:
            return [self._formula(self._inputs, Derived.HESSIAN, operands)]
        linear = self._inputs if self._primal.grad_order > 1 else []
        return [self._builder([p]).finish(ir.constant(0)) for p in linear]

    def _refusals(
        self, tensors: Collection[Parameter], reason: str
    ) -> list[TensorFormula]:
        message = f"'{self._primal.name}' {reason}"
        return [
            self._builder([own]).refuse(message.format(p.name))
            for p, own in self._arguments.items()
            if p in tensors and p.name in self._derived.reads
        ]

    def _formula(
        self, targets: _Targets, role: Derived, operands: _Tensors, needs: _Needs = _ALL
    ) -> TensorFormula:
        """Calls one kernel. One with several gradients takes a flag for each."""
        builder, flags = self._builder(targets, role), []
        if role in _GIVE_GRADIENTS and len(targets) > 1:
            flags = [builder.is_wanted(p) if p else ir.constant(False) for p in targets]
        found = self._call(builder, role, operands, flags, needs)
        if flags:
            found = [
                builder.select(*pair, ir.NONE)
                for pair in zip(flags, found, strict=True)
            ]
        return builder.finish(*compress(found, targets))

    def _product_rule(self, first: Derived, second: Derived) -> TensorFormula:
        """The tangent of a first derivative, which is linear in its own arguments."""
        builder = self._builder(self._op.schema.results)
        flags = list(map(builder.value, self._flags))
        found = self._call(builder, first, tangents_of(self._linear), flags)
        if second in self._derived.kernels:
            operands = [*self._linear, *tangents_of(self._inputs)]
            others = self._call(builder, second, operands, flags)
            found = list(map(builder.add, found, others))
        return builder.finish(*found)

    def _call(
        self,
        builder: FormulaBuilder,
        role: Derived,
        operands: _Tensors,
        flags: Sequence[ir.Expr],
        needs: _Needs = _ALL,
    ) -> Sequence[ir.Expr]:
        """A tensor that is not saved goes in hollow: with a shape, but with no data."""
        kernel = self._derived.kernels.get(role)
        callee = kernel.op if kernel else self._primal

        def with_data(value: ir.Expr) -> ir.Expr:
            return builder.call_routine("widened", value) if callee.is_rare else value

        def argument(p: Parameter) -> ir.Expr:
            value = builder.value(self._arguments[p])
            if not p.is_tensor:
                return value
            users = [target for target, names in needs.items() if p.name in names]
            is_read = bool(users) if needs else p.name in self._derived.reads
            if is_read and len(users) == len(needs):
                return with_data(value)
            hollow = builder.call_routine("hollow", value, ir.constant(callee.is_rare))
            if not is_read:
                return hollow
            either = partial(ir.call, "{0} || {1}", types.BOOL)
            is_saved = reduce(either, map(builder.is_wanted, users))
            return builder.select(is_saved, with_data(value), hollow)

        def operand(p: Parameter) -> ir.Expr:
            """A gradient that was not wanted is empty, and so is its seed."""
            if self._role not in _GIVE_GRADIENTS or p not in self._seeds:
                return with_data(builder.value(p))
            at = self._seeds.index(p)
            flag = builder.value(self._flags[at]) if self._flags else ir.constant(True)
            like, seed = builder.value(self._inputs[at]), builder.value(p)
            return with_data(builder.call_routine("seed_of", like, seed, flag))

        if not kernel:  # A linear op gives its own tangents.
            along = dict(zip(self._derived.inputs, map(operand, operands), strict=True))
            named = {p: along.get(p) or argument(p) for p in self._arguments}
            results = builder.call_op(callee, [], {p.name: named[p] for p in named})
            places = map(callee.schema.results.index, self._derived.outputs)
            return [results[place] for place in places]
        given = [*map(argument, self._arguments), *map(operand, operands), *flags]
        given += map(builder.value, self._residuals if role is Derived.BACKWARD else ())
        return builder.call_op(callee, given, {})


def _with_numbered_names(op: Op) -> Op:
    """Numbered names cannot clash with those of the seeds."""
    schema, count = op.schema, len(op.schema.arguments)
    named = tuple(
        replace(p, name=f"{p.name}_{at}", keyword_only=False, has_default=False)
        for at, p in enumerate(schema.arguments + schema.results)
    )
    schema = replace(schema, arguments=named[:count], results=named[count:])
    return replace(op, schema=schema, types=())
