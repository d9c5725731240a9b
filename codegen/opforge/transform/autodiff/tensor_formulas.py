"""Lowers the formulas of the ops that are not pointwise, to run as tensor ops.

Note [The values of a tensor formula]
A formula takes, in this order: the op's arguments, its results, and the seeds (a
gradient for each result, or a tangent for each tensor argument). A gradient's formula
then takes a flag for each of its targets, which says whether that one is wanted. Every
tensor comes with its sizes, dtype and device, but with data only if some wanted formula
reads that. A seed that autograd left undefined reads as zeros, which
frontend/composite/seeds.py keeps from becoming NaN.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opforge.frontend import syntax
from opforge.frontend.composite import ir, types
from opforge.frontend.composite.derivatives import TensorDerivatives, TensorFormula
from opforge.frontend.composite.programs import (
    Programs,
    as_derivative,
    composite_carriers,
    read_input,
)
from opforge.frontend.environment import TENSOR_NAMES
from opforge.spec.declarations import BodyKind, Derivative, Formula, Op
from opforge.spec.diagnostics import Diagnostic
from opforge.spec.schema import Kind, Parameter, Schema
from opforge.transform.autodiff.vocabulary import Vocabulary

MASK = "grad_input_mask"


def differentiate_composite(programs: Programs, op: Op) -> TensorDerivatives | None:
    """With no entry, autograd follows the calls inside.

    A composite does not declare its tensors' dtypes, so an argument that it uses as an
    index or a mask is taken not to be a float.
    """
    if op not in programs.environment.library.derivatives:
        return None
    names = frozenset(p.name for p in op.schema.arguments + op.schema.results)
    integers = set(programs.composite(op).uses.indices)
    if not any(dtype.is_float for dtype in op.types[0].dtypes):
        integers.add(op.schema.tensors[0].name)
    return differentiate_tensors(programs, op, names - integers, composite_carriers(op))


def differentiate_tensors(
    programs: Programs, op: Op, floats: frozenset[str], carriers: Mapping[str, str]
) -> TensorDerivatives | None:
    """`floats` names the arguments and the results that can be floats.

    `carriers` names, for each dtype variable, an argument or a result of that dtype.
    """
    schema, library = op.schema, programs.environment.library
    entry = library.derivatives.get(op)
    if entry is None or not op.grad_order:
        return None
    if any(result.name in floats for result in schema.results):
        missing = [f"'{t.name}'" for t in entry.unstated if t.name in floats]
        if missing and op.kind is BodyKind.COMPOSITE:
            message = (
                f"'{op.name}' has no derivative for {', '.join(missing)}; "
                "give a formula or non_differentiable in derivatives.yaml"
            )
            programs.report.add(entry.span, message, topic="derivative")
    elif entry.gradients or entry.tangents:
        message = f"'{op.name}' never returns floats, so it has no derivative"
        raise Diagnostic(entry.span, message)
    return _lower_entry(programs, op, entry, carriers)


def _lower_entry(
    programs: Programs, op: Op, entry: Derivative, carriers: Mapping[str, str]
) -> TensorDerivatives:
    schema = op.schema
    reverse, forward = reverse_vocabulary(schema), Vocabulary.forward(schema)
    gradients = _Mode(programs, op, carriers, reverse).lower(entry.gradients)
    seeds = [seed.name for seed in reverse.seeds]
    results = [result.name for result in schema.results]
    # A view is linear, and only a view of the tangent lets a write reach the base's.
    linear = entry.linear_results | {r.name for r in schema.results if r.alias}
    return TensorDerivatives(
        gradients,
        _Mode(programs, op, carriers, forward).lower(entry.tangents),
        tuple(i for i, name in enumerate(results) if name in entry.constant_results),
        tuple(i for i, name in enumerate(results) if name in linear),
        all(each.program.uses.detached.isdisjoint(seeds) for each in gradients),
        tuple(map(schema.arguments.index, entry.unstated)),
    )


@dataclass(frozen=True)
class _Mode:
    """Reverse or forward mode. See Note [The values of a tensor formula]."""

    programs: Programs
    op: Op
    carriers: Mapping[str, str]
    vocabulary: Vocabulary

    def lower(self, formulas: tuple[Formula, ...]) -> tuple[TensorFormula, ...]:
        lowered = []
        for formula in formulas:
            with self.programs.report.recovering():
                lowered.append(self._lower(formula))
        return tuple(lowered)

    def _lower(self, formula: Formula) -> TensorFormula:
        op, programs = self.op, self.programs
        declared = op.schema.arguments + op.schema.results
        inputs = read_inputs(self.vocabulary)
        values = input_values(inputs, formula.targets)
        names = self.vocabulary.values(values, lambda items: ir.pack(*items))
        code = syntax.parse_formula(formula.text)
        given = {*names, *TENSOR_NAMES, *(variable.name for variable in op.types)}
        programs.environment.check_names(code, given, programs.report)
        self.vocabulary.refuse_ambiguous(code)
        seeds = [each.var for each in inputs[len(declared) :] if each.var.name != MASK]
        program = programs.lower(
            op,
            code,
            inputs,
            self.carriers,
            names,
            f"the formula for '{', '.join(target.name for target in formula.targets)}'",
            [types.of_parameter(replace(t, optional=False)) for t in formula.targets],
            as_derivative,
            seeds,
        )
        return TensorFormula.of(op.schema, formula.targets, program)


def reverse_vocabulary(schema: Schema) -> Vocabulary:
    mask = Parameter(MASK, Kind.BOOL, schema.span, is_list=True)
    return Vocabulary.reverse(schema, mask)


def read_inputs(vocabulary: Vocabulary) -> list[ir.Let]:
    schema = vocabulary.schema
    every = enumerate([*schema.arguments, *schema.results, *vocabulary.seeds])
    return [read_input(parameter, at, types.DESCRIBED) for at, parameter in every]


def input_values(
    inputs: Sequence[ir.Let], targets: Sequence[Parameter]
) -> dict[str, ir.Expr]:
    values: dict[str, ir.Expr] = {each.var.name: each.var for each in inputs}
    if len(targets) == 1 and targets[0].optional:
        # A gradient is wanted only for a tensor that was given.
        name = targets[0].name
        values[name] = ir.call("*{0}", types.DESCRIBED, values[name])
    return values
