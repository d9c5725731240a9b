"""Builds the tensor-level IR of a formula that the generator itself writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opforge.frontend.composite import calls, ir, operators, subscripts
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
from opforge.transform.autodiff import tensor_formulas
from opforge.transform.autodiff.tensor_formulas import MASK
from opforge.transform.autodiff.vocabulary import Vocabulary


def _routine(name: str, first: str, rest: str = "") -> list[TorchFunction]:
    """See runtime/torch/tensors/values.h. A first operand of None gives None."""
    operands = ", ".join(f"{{{at}}}" for at in range(rest.count(":") + 1))
    spelling, trust = f"of::{name}({operands})", Determinism.REPRODUCIBLE
    plain = TorchFunction(name, f"x: {first}, {rest}", spelling, TENSOR, trust, False)
    optional = f"x: {first} = None, {rest}"
    return [plain, replace(plain, signature=optional, result=Maybe(TENSOR))]


WIDENED = _routine("widened", "Tensor")
HOLLOW = _routine("hollow", "Described", "widens: bool = False")
SEED_OF = _routine("seed_of", "Described", "seed: Tensor = None, wanted: bool = True")


class FormulaBuilder:
    """One formula of `op`. See Note [The values of a tensor formula]."""

    def __init__(
        self,
        op: Op,
        vocabulary: Vocabulary,
        targets: Sequence[Parameter],
        callees: tuple[Op, ...],
    ) -> None:
        self._op, self._targets = op, targets
        self._inputs = tensor_formulas.read_inputs(vocabulary)
        self._values = tensor_formulas.input_values(self._inputs, targets)
        environment = Environment(Library("", (), callees, {}, frozenset()))
        composite = Programs(environment, Report()).composite
        self._context = Context(environment, op, composite)
        self.converter = self._context.converter
        self.block: ir.Block = []

    def value(self, parameter: Parameter) -> ir.Expr:
        """An argument, a result or a seed."""
        return self._values[parameter.name]

    def is_wanted(self, target: Parameter) -> ir.Expr:
        return self.item(self._values[MASK], self._targets.index(target))

    def item(self, items: ir.Expr, position: int) -> ir.Expr:
        return subscripts.item(self.converter, items, ir.constant(position))

    def select(self, condition: ir.Expr, then: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
        return operators.choice(self.converter, condition, then, otherwise)

    def call_routine(self, routine: list[TorchFunction], *given: ir.Expr) -> ir.Expr:
        return calls.call_torch(self._context, routine, given, {})

    def call_op(self, op: Op, arguments: Sequence[ir.Expr]) -> ir.Expr:
        return calls.call_op(self._context, op.schema.name, arguments, {})

    def finish(self, *values: ir.Expr) -> TensorFormula:
        """Returns a value for each target, or one tuple that has them all."""
        if len(values) < len(self._targets):
            values = unpacked(self.block, *values)
        returned = (as_derivative(self.converter, value, TENSOR) for value in values)
        self.block.append(ir.Return(ir.pack(*returned)))
        read, uses = frozenset(self.converter.read), self._context.uses
        program = Program(tuple(self._inputs), self.block, read, uses)
        return TensorFormula.of(self._op.schema, self._targets, program)
