"""Lowers the formulas of the ops that are not pointwise, to run as tensor ops.

Note [The values of a tensor formula]
A formula takes, in this order: the op's arguments, its results, and the seeds (a
gradient for each result, or a tangent for each tensor argument). A gradient's formula
then takes a flag for each of its targets, which says whether that one is wanted, and
last the op's residuals. Every tensor comes with its sizes, dtype and device, but with
data only if some wanted formula reads that. A seed that autograd left undefined reads
as zeros, which frontend/composite/seeds.py keeps from becoming NaN.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opforge.frontend.composite import ir, types
from opforge.frontend.composite.derivatives import TensorDerivatives, TensorFormula
from opforge.frontend.composite.programs import (
    Programs,
    as_derivative,
    composite_carriers,
    read_input,
)
from opforge.frontend.environment import TENSOR_NAMES
from opforge.spec.declarations import BodyKind, Formula, Op
from opforge.spec.diagnostics import Diagnostic
from opforge.spec.schema import Kind, Parameter
from opforge.transform.autodiff.vocabulary import Vocabulary, gradients_of, subject

MASK = "grad_input_mask"


def differentiate_composite(programs: Programs, op: Op) -> TensorDerivatives | None:
    """With no entry, autograd follows the calls inside.

    A composite does not declare its tensors' dtypes, so an argument that it uses as an
    index or a mask is taken not to be a float.
    """
    names = frozenset(p.name for p in op.schema.arguments + op.schema.results)
    integers = set(programs.composite(op).uses.indices)
    integers |= {p.name for p in op.schema.results if not p.is_tensor}
    integers |= {p.name for p in op.schema.arguments if p.has_gaps}
    if not any(dtype.is_float for dtype in op.types[0].dtypes):
        integers.update(composite_carriers(op).values())
    return differentiate_tensors(programs, op, names - integers, composite_carriers(op))


def differentiate_tensors(
    programs: Programs, op: Op, floats: frozenset[str], carriers: Mapping[str, str]
) -> TensorDerivatives | None:
    """`floats` names the arguments and the results that can be floats.

    `carriers` names, for each dtype variable, an argument or a result of that dtype.
    """
    schema, entry = op.schema, programs.environment.library.derivatives.get(op)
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

    def lower(formulas: tuple[Formula, ...]) -> Iterator[TensorFormula]:
        for formula in formulas:
            with programs.report.recovering():
                yield _lower(programs, op, carriers, formula)

    gradients, results = tuple(lower(entry.gradients)), schema.results
    seeds = [seed.name for seed in gradients_of(results)]
    # A view is linear, and only a view of the tangent lets a write reach the base's.
    linear = entry.linear_results | {r.name for r in results if r.alias}
    return TensorDerivatives(
        gradients,
        tuple(lower(entry.tangents)),
        tuple(i for i, r in enumerate(results) if r.name in entry.constant_results),
        tuple(i for i, r in enumerate(results) if r.name in linear),
        all(each.program.uses.detached.isdisjoint(seeds) for each in gradients),
        tuple(map(schema.arguments.index, entry.unstated)),
    )


def _lower(
    programs: Programs, op: Op, carriers: Mapping[str, str], formula: Formula
) -> TensorFormula:
    targets, vocabulary = formula.targets, vocabulary_for(op, formula.targets)
    inputs, values = read_inputs(vocabulary, targets)
    names = vocabulary.values(values, lambda items: ir.pack(*items))
    seeds = [s.var for s in inputs[-len(vocabulary.seeds) :] if s.var.name != MASK]
    others = *TENSOR_NAMES, *(variable.name for variable in op.types)
    program = programs.lower(
        op,
        vocabulary.parse(formula, programs.environment, programs.report, *others),
        inputs,
        carriers,
        names,
        subject(targets),
        [types.of_parameter(replace(target, optional=False)) for target in targets],
        as_derivative,
        seeds,
    )
    return TensorFormula.of(op.schema, targets, program)


def vocabulary_for(op: Op, targets: Sequence[Parameter]) -> Vocabulary:
    """Results get tangents, and arguments get gradients."""
    if targets[0] in op.schema.results:
        return Vocabulary.forward(op.schema)
    mask = Parameter(MASK, Kind.BOOL, op.schema.span, is_list=True)
    return Vocabulary.reverse(op.schema, mask)


def read_inputs(
    vocabulary: Vocabulary, targets: Sequence[Parameter]
) -> tuple[list[ir.Let], dict[str, ir.Expr]]:
    """The statements that read a formula's values, and those values by name."""
    schema = vocabulary.schema
    every = enumerate([*schema.arguments, *schema.results, *vocabulary.seeds])
    inputs = [read_input(parameter, at, types.DESCRIBED) for at, parameter in every]
    values: dict[str, ir.Expr] = {each.var.name: each.var for each in inputs}
    if len(targets) == 1 and targets[0].optional:
        # A gradient is wanted only for a tensor that was given.
        name = targets[0].name
        values[name] = ir.call("*{0}", types.DESCRIBED, values[name])
    return inputs, values
