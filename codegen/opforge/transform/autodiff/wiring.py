"""The formulas by which an op and its derived kernels call one another.

With the names of the table in bodies.py, the derivatives by each kind of argument are:

| Of | By the inputs x | By the seeds g | By the directions v |
|---|---|---|---|
| the op | `backward` | | |
| `backward` | `hessian` | `tangent` | |
| `tangent` | `hessian` | | `backward` |
| `hessian` | an error | `curvature` | `hessian` |
| `curvature` | an error | | `hessian` |
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import TypeAlias

from opforge.frontend.composite import ir, iteration, operators, types
from opforge.frontend.composite.derivatives import TensorDerivatives, TensorFormula
from opforge.ir.programs import ShapedKernel
from opforge.spec.declarations import Op
from opforge.spec.schema import Parameter
from opforge.transform.autodiff.formula_builder import (
    HOLLOW,
    SEED_OF,
    WIDENED,
    FormulaBuilder,
)
from opforge.transform.autodiff.kernels import DerivedKernels
from opforge.transform.autodiff.tensor_formulas import reverse_vocabulary
from opforge.transform.autodiff.vocabulary import Vocabulary

_ADVICE = "for more, give it formulas in derivatives.yaml"
_NO_THIRD_ORDER = f"has derivatives up to the second order; {_ADVICE}"
_FOREIGN = f"has no second derivative by '{{}}'; {_ADVICE}"
_FIRST_ORDER_ONLY = (
    "has no second derivative, since its grad_order is 1; raise that in ops.yaml"
)


@dataclass(frozen=True)
class _OptionalSeed:
    """The seed of a gradient. If that was not wanted, both are empty."""

    like: Parameter
    seed: Parameter
    flag: Parameter | None


_Operands: TypeAlias = Sequence[Parameter | _OptionalSeed]
_Targets: TypeAlias = Sequence[Parameter | None]
"""For each result of a kernel, the tensor whose derivative it is, if it is used."""


def wire_op(
    op: Op,
    derived: DerivedKernels,
    inputs: Collection[Parameter],
    outputs: Collection[Parameter],
) -> TensorDerivatives:
    """The gradients of some of an op's inputs, and the tangents of some results."""
    return _Wiring(op, derived, op).of_op(inputs, outputs)


def wire_kernel(
    op: Op,
    derived: DerivedKernels,
    kernel: ShapedKernel,
    foreign: Collection[Parameter],
) -> TensorDerivatives:
    """`foreign` are the tensors that have a gradient, though the kernels give none."""
    return _Wiring(op, derived, kernel.op).of_kernel(kernel, foreign)


class _Wiring:
    """Builds the formulas of `owner`, which is the primal op or one of its kernels."""

    def __init__(self, primal: Op, derived: DerivedKernels, owner: Op) -> None:
        self._primal, self._derived = primal, derived
        self._op = _with_numbered_names(owner)
        arguments = primal.schema.arguments
        self._arguments = dict(zip(arguments, self._op.schema.arguments, strict=False))
        """The owner's name for each of the primal op's arguments, which come first."""
        self._inputs = [self._arguments[p] for p in derived.inputs]

    def of_op(
        self, inputs: Collection[Parameter], outputs: Collection[Parameter]
    ) -> TensorDerivatives:
        derived, schema = self._derived, self._primal.schema
        results = dict(zip(schema.results, self._op.schema.results, strict=True))
        needs = {
            self._arguments[p]: derived.needs[p] for p in derived.inputs if p in inputs
        }
        gradients = self._per_input(
            [p if p in needs else None for p in self._inputs],
            derived.backward,
            _seeds([results[r] for r in derived.outputs]),
            needs,
        )
        names = dict(enumerate(p.name for p in schema.arguments))
        saves = tuple(
            tuple(at for at in read if names.get(at) in needed)
            for read, needed in zip(gradients.saves, needs.values(), strict=True)
        )
        given = [results[r] if r in outputs else None for r in derived.outputs]
        x_t = _tangents(self._inputs)
        tangents = [self._per_output(given, derived.tangent, x_t)] if outputs else []
        return _derivatives([replace(gradients, saves=saves)], tangents)

    def of_kernel(
        self, kernel: ShapedKernel, foreign: Collection[Parameter]
    ) -> TensorDerivatives:
        derived, schema = self._derived, self._op.schema
        own, seeds = schema.arguments[len(self._arguments) :], _seeds(schema.results)
        inputs, outputs = len(derived.inputs), len(derived.outputs)
        tangents: list[TensorFormula] = []
        if kernel is derived.backward:
            g, flags = own[:outputs], own[outputs:]
            u = self._optional_seeds(flags)
            gradients = [self._per_output(g, derived.tangent, u)]
            gradients += self._second_derivative([*g, *u])
            tangents = [self._tangent(kernel, derived.hessian, g, flags)]
        elif kernel is derived.tangent:
            gradients = [self._per_input(own, derived.backward, seeds)]
            gradients += self._second_derivative([*seeds, *own])
            tangents = [self._tangent(kernel, derived.curvature, own, ())]
        elif kernel is derived.hessian:
            assert derived.curvature
            g, v = own[:outputs], own[outputs : outputs + inputs]
            u = self._optional_seeds(own[outputs + inputs :])
            gradients = [
                self._per_output(g, derived.curvature, [*v, *u]),
                self._per_input(v, kernel, [*g, *u]),
                *self._refusals(derived.inputs, _NO_THIRD_ORDER),
            ]
        else:
            assert derived.hessian
            v, w = own[:inputs], own[inputs:]
            gradients = [
                self._per_input(v, derived.hessian, [*seeds, *w]),
                self._per_input(w, derived.hessian, [*seeds, *v]),
                *self._refusals(derived.inputs, _NO_THIRD_ORDER),
            ]
        refused = self._refusals(foreign, _FOREIGN)
        if self._primal.grad_order < 2:
            refused = self._refusals([*derived.inputs, *foreign], _FIRST_ORDER_ONLY)
        # With no formula, a tangent comes from the gradients, and so is refused too.
        return _derivatives(gradients + refused, [] if refused else tangents)

    def _builder(self, targets: _Targets) -> FormulaBuilder:
        """Results get tangents, and arguments get gradients."""
        schema, used = self._op.schema, list(filter(None, targets))
        mode = Vocabulary.forward if used[0] in schema.results else reverse_vocabulary
        callees = tuple(kernel.op for kernel in self._derived.kernels)
        return FormulaBuilder(self._op, mode(schema), used, callees)

    def _optional_seeds(self, flags: Sequence[Parameter]) -> list[_OptionalSeed]:
        """A kernel with one result has no flag."""
        every = zip_longest(self._inputs, _seeds(self._op.schema.results), flags)
        return [_OptionalSeed(*each) for each in every]

    def _second_derivative(self, operands: _Operands) -> list[TensorFormula]:
        """The gradients, by the inputs, of a first derivative."""
        if self._primal.grad_order < 2:
            return []
        if hessian := self._derived.hessian:
            return [self._per_input(self._inputs, hessian, operands)]
        return [self._builder([p]).finish(ir.constant(0)) for p in self._inputs]

    def _refusals(
        self, tensors: Collection[Parameter], reason: str
    ) -> list[TensorFormula]:
        found = []
        for p, own in self._arguments.items():
            if p in tensors and p.name in self._derived.reads:
                message = f"'{self._primal.name}' {reason.format(p.name)}"
                builder = self._builder([own])
                failure = iteration.check(ir.constant(False), ir.constant(message))
                builder.block.append(failure)
                found.append(builder.finish(ir.constant(0)))
        return found

    def _per_input(
        self,
        targets: _Targets,
        kernel: ShapedKernel,
        operands: _Operands,
        needs: Mapping[Parameter, Collection[str]] | None = None,
    ) -> TensorFormula:
        """Calls a kernel that has a result for each input, and a flag for each."""
        builder = self._builder(targets)
        if len(targets) == 1:
            return builder.finish(self._call(builder, kernel, operands, (), needs))
        flags = [builder.is_wanted(p) if p else ir.constant(False) for p in targets]
        call = self._call(builder, kernel, operands, flags, needs)
        found = ir.let(builder.block, "found", call)
        used = (at for at, target in enumerate(targets) if target)
        return builder.finish(
            *(
                builder.select(flags[at], builder.item(found, at), ir.NONE)
                for at in used
            )
        )

    def _per_output(
        self, targets: _Targets, kernel: ShapedKernel, operands: _Operands
    ) -> TensorFormula:
        """Calls a kernel that has a result for each output."""
        builder = self._builder(targets)
        call = self._call(builder, kernel, operands)
        if all(targets):
            return builder.finish(call)
        found = ir.let(builder.block, "found", call)
        used = (at for at, target in enumerate(targets) if target)
        return builder.finish(*(builder.item(found, at) for at in used))

    def _tangent(
        self,
        kernel: ShapedKernel,
        second: ShapedKernel | None,
        linear: Sequence[Parameter],
        flags: Sequence[Parameter],
    ) -> TensorFormula:
        """The product rule, for a first derivative that is linear in some arguments."""
        results = self._op.schema.results
        builder = self._builder(results)
        wanted = list(map(builder.value, flags))
        a = self._call(builder, kernel, _tangents(linear), wanted)
        if not second:
            return builder.finish(a)
        b = self._call(builder, second, [*linear, *_tangents(self._inputs)], wanted)
        pairs = [(a, b)]
        if len(results) > 1:
            a, b = ir.let(builder.block, "first", a), ir.let(builder.block, "second", b)
            positions = range(len(results))
            pairs = [(builder.item(a, at), builder.item(b, at)) for at in positions]
        sums = (operators.binary(builder.converter, ast.Add(), *pair) for pair in pairs)
        return builder.finish(*sums)

    def _call(
        self,
        builder: FormulaBuilder,
        kernel: ShapedKernel,
        operands: _Operands,
        flags: Sequence[ir.Expr] = (),
        needs: Mapping[Parameter, Collection[str]] | None = None,
    ) -> ir.Expr:
        """`needs` has the tensors that are saved for each of a formula's targets.

        Any other tensor goes in hollow: it has a shape and a dtype, but no data.
        """
        widens = kernel is not self._derived.backward

        def with_data(value: ir.Expr) -> ir.Expr:
            return builder.call_routine(WIDENED, value) if widens else value

        def argument(p: Parameter) -> ir.Expr:
            value = builder.value(self._arguments[p])
            if not p.is_tensor:
                return value
            users = [t for t, names in (needs or {}).items() if p.name in names]
            is_read = bool(users) if needs else p.name in self._derived.reads
            if is_read and len(users) == len(needs or ()):
                return with_data(value)
            hollow = builder.call_routine(HOLLOW, value, ir.constant(widens))
            if not is_read:
                return hollow
            is_saved = _any([builder.is_wanted(target) for target in users])
            return builder.select(is_saved, with_data(value), hollow)

        def operand(item: Parameter | _OptionalSeed) -> ir.Expr:
            if isinstance(item, Parameter):
                return with_data(builder.value(item))
            like, seed = builder.value(item.like), builder.value(item.seed)
            flag = builder.value(item.flag) if item.flag else ir.constant(True)
            return with_data(builder.call_routine(SEED_OF, like, seed, flag))

        given = [*map(argument, self._arguments), *map(operand, operands), *flags]
        return builder.call_op(kernel.op, given)


def _with_numbered_names(op: Op) -> Op:
    """Numbered names cannot clash with those of the seeds."""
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


def _seeds(results: Sequence[Parameter]) -> list[Parameter]:
    return [replace(r, name=f"grad_{r.name}") for r in results]


def _tangents(tensors: Sequence[Parameter]) -> list[Parameter]:
    return [replace(t, name=f"{t.name}_t") for t in tensors]


def _any(conditions: Sequence[ir.Expr]) -> ir.Expr:
    first, *rest = conditions
    return ir.call("{0} || {1}", types.BOOL, first, _any(rest)) if rest else first


def _derivatives(
    gradients: list[TensorFormula], tangents: list[TensorFormula]
) -> TensorDerivatives:
    return TensorDerivatives(tuple(gradients), tuple(tangents))
