"""Builds the tensor-level IR of a formula that the generator itself writes."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opforge.frontend.composite import calls, ir, iteration, operators, subscripts
from opforge.frontend.composite.context import Context, Program
from opforge.frontend.composite.conversions import unpacked
from opforge.frontend.composite.derivatives import TensorFormula
from opforge.frontend.composite.programs import Programs, as_derivative
from opforge.frontend.composite.records import Determinism, TorchFunction
from opforge.frontend.composite.types import TENSOR, Maybe
from opforge.frontend.environment import Environment
from opforge.spec.declarations import Library, Op
from opforge.spec.diagnostics import Report
from opforge.spec.schema import Parameter
from opforge.transform.autodiff.tensor_formulas import MASK, read_inputs, vocabulary_for

# See runtime/torch/tensors/values.h. A first operand of None gives None.
_ROUTINES = {
    "widened": ("Tensor", ""),
    "hollow": ("Described", "widens: bool = False"),
    "seed_of": ("Described", "seed: Tensor = None, wanted: bool = True"),
}


class FormulaBuilder:
    """One formula of `op`. See Note [The values of a tensor formula]."""

    def __init__(
        self,
        op: Op,
        targets: Sequence[Parameter],
        callees: tuple[Op, ...],
        residuals: Sequence[Parameter] = (),
    ) -> None:
        """A gradient's formula may be given `residuals`, after its flags."""
        self._op, self._targets = op, targets
        vocabulary = vocabulary_for(op, targets)
        vocabulary = replace(vocabulary, seeds=(*vocabulary.seeds, *residuals))
        self._inputs, self._values = read_inputs(vocabulary, targets)
        environment = Environment(Library("", (), callees, {}, frozenset()))
        composite = Programs(environment, Report()).composite
        self._context = Context(environment, op, composite)
        self._converter, self._block = self._context.converter, ir.Block()

    def value(self, parameter: Parameter) -> ir.Expr:
        """An argument, a result or a seed."""
        return self._values[parameter.name]

    def is_wanted(self, target: Parameter) -> ir.Expr:
        position = ir.constant(self._targets.index(target))
        return subscripts.item(self._converter, self._values[MASK], position)

    def select(self, condition: ir.Expr, then: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
        return operators.choice(self._converter, condition, then, otherwise)

    def add(self, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return operators.binary(self._converter, ast.Add(), a, b)

    def call_routine(self, name: str, *given: ir.Expr) -> ir.Expr:
        (first, rest), trust = _ROUTINES[name], Determinism.REPRODUCIBLE
        signature, spelling = f"x: {first}, {rest}", f"of::{name}({{*}})"
        plain = TorchFunction(name, signature, spelling, TENSOR, trust, False)
        optional = f"x: {first} = None, {rest}"
        overloads = [plain, replace(plain, signature=optional, result=Maybe(TENSOR))]
        return calls.call_torch(self._context, overloads, given, {})

    def call_op(
        self, op: Op, arguments: Sequence[ir.Expr], keywords: Mapping[str, ir.Expr]
    ) -> Sequence[ir.Expr]:
        """Each of its results."""
        name = op.schema.name
        call = calls.call_op(self._context, self._block, name, arguments, keywords)
        return unpacked(self._block, call) if len(op.schema.results) > 1 else [call]

    def refuse(self, message: str) -> TensorFormula:
        self._block.append(iteration.check(ir.constant(False), ir.constant(message)))
        return self.finish(ir.constant(0))

    def finish(self, *values: ir.Expr) -> TensorFormula:
        """Returns a value for each target."""
        returned = (as_derivative(self._converter, value, TENSOR) for value in values)
        self._block.append(ir.Return(ir.pack(*returned)))
        read, uses = frozenset(self._converter.read), self._context.uses
        program = Program(tuple(self._inputs), self._block, read, uses)
        return TensorFormula.of(self._op.schema, self._targets, program)
