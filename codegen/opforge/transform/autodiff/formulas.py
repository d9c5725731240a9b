"""Turns an op's formulas into the kernels that autograd runs.

Note [The arguments of a derivative]
Every derivative of an op takes, in this order: the op's arguments, its results, the
seeds (a gradient for each result, or a tangent for each tensor argument), and a list
of flags that says which of its own results are wanted. A tensor that no wanted formula
names is not saved, and arrives as None. Such a tensor reads as zeros, as does a seed
that autograd left undefined.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace
from functools import reduce

from opforge import ir
from opforge.frontend import syntax
from opforge.frontend.environment import Environment
from opforge.frontend.scalar import variants
from opforge.frontend.scalar.expressions import Context
from opforge.frontend.scalar.frames import run_code
from opforge.frontend.syntax import Code
from opforge.frontend.values import Namespace, Value
from opforge.ir import builtins
from opforge.ir.programs import Derivatives, Gradient, Kernel
from opforge.spec.declarations import Formula, Op
from opforge.spec.diagnostics import Report
from opforge.spec.dtypes import DType
from opforge.spec.schema import Parameter
from opforge.transform.autodiff import pointwise, rules
from opforge.transform.autodiff.vocabulary import Vocabulary


@dataclass(frozen=True)
class _Parsed:
    targets: tuple[Parameter, ...]
    code: Code | None
    """None for a gradient that is derived from the body."""
    reads: frozenset[str]


def differentiate(
    environment: Environment, op: Op, report: Report
) -> Derivatives | None:
    schema, entry = op.schema, environment.library.entry(op)
    outputs = [r.name for r in schema.results if r.name not in entry.constant_results]
    is_derived = outputs and op.can_be_differentiated and op in environment.bodies
    unstated = entry.unstated if is_derived else ()
    if not op.grad_order or not (entry.gradients or unstated):
        return None
    values = [parameter.name for parameter in schema.arguments + schema.results]
    reverse = _Mode(environment, op, report, Vocabulary.reverse(schema))
    everything = frozenset(argument.name for argument in schema.arguments)
    parsed = reverse.parse(entry.gradients)
    parsed += [_Parsed((tensor,), None, everything) for tensor in unstated]
    fused = reverse.kernel(parsed, "grad_{}", inline_ops=True)
    recorded = reverse.kernel(parsed, "grad_{}", inline_ops=False)

    gradients: list[Gradient] = []
    for formula in parsed:
        saves = tuple(
            position
            for position, parameter in enumerate(schema.arguments + schema.results)
            if parameter.is_tensor and parameter.name in formula.reads
        )
        passes = reverse.passed_seed(formula)
        if not formula.code:
            saves, passes = pointwise.saved_tensors([fused, recorded], len(gradients))
        for target in formula.targets:
            gradients.append(Gradient(values.index(target.name), saves, passes))

    forward = _Mode(environment, op, report, Vocabulary.forward(schema))
    return Derivatives(
        tuple(gradients),
        tuple(
            i for i, r in enumerate(schema.results) if r.name in entry.constant_results
        ),
        fused,
        recorded,
        (
            forward.kernel(forward.parse(entry.tangents), "{}", inline_ops=False)
            if entry.tangents
            else None
        ),
    )


@dataclass(frozen=True)
class _Mode:
    """Reverse or forward mode."""

    environment: Environment
    op: Op
    report: Report
    vocabulary: Vocabulary

    def parse(self, formulas: tuple[Formula, ...]) -> list[_Parsed]:
        vocabulary = self.vocabulary
        given = {*vocabulary.meanings, "torch", self.op.types[0].name}
        parsed = []
        for formula in formulas:
            with self.report.recovering():
                code = syntax.parse_formula(formula.text)
                self.environment.check_names(code, given, self.report)
                vocabulary.refuse_ambiguous(code)
                parsed.append(_Parsed(formula.targets, code, vocabulary.reads(code)))
        return parsed

    def passed_seed(self, formula: _Parsed) -> int | None:
        seeds = {seed.name: at for at, seed in enumerate(self.vocabulary.seeds)}
        match formula.code and formula.code.statements:
            case [ast.Return(ast.Name(name))]:
                meant = self.vocabulary.meanings.get(name)
                return seeds.get(meant) if isinstance(meant, str) else None
            case [
                ast.Return(ast.Subscript(ast.Name("grads"), ast.Constant(int(index))))
            ]:
                return index
        return None

    def kernel(self, formulas: list[_Parsed], pattern: str, inline_ops: bool) -> Kernel:
        """See Note [The arguments of a derivative]."""
        op, schema = self.op, self.op.schema
        # An argument may have a seed's name, if no formula reads it.
        seeds = {
            seed.name: replace(schema.results[0], name=f"<{seed.name}>")
            for seed in self.vocabulary.seeds
        }
        parameters = (*schema.arguments, *schema.results, *seeds.values())

        def lower(context: Context, values: dict[str, Value]) -> tuple[ir.Expr, ...]:
            context.inline_ops = inline_ops
            seeded = {name: values[seed.name] for name, seed in seeds.items()}
            results: list[ir.Expr] = []
            for formula in formulas:
                flags = [
                    ir.Read(
                        len(parameters), f"wants_{t.name}", DType.bool, ir.Field.ITEM, i
                    )
                    for i, t in enumerate(formula.targets, start=len(results))
                ]
                name = pattern.format(formula.targets[0].name)
                with context.arithmetic.builder.block() as statements:
                    found = self._emit_formula(context, formula, name, values, seeded)
                body = ir.Block(tuple(statements), found)
                results += _emit_if_wanted(
                    context.arithmetic.builder, flags, name, body
                )
            return tuple(results)

        floats = [dtype for dtype in op.types[0].dtypes if dtype.is_float]
        read = {name for formula in formulas for name in formula.reads}
        every = variants.cases(op, floats, read)
        return Kernel(
            op,
            tuple(pattern.format(t.name) for f in formulas for t in f.targets),
            variants.lower_cases(
                self.environment, op, parameters, every, lower, self.report
            ),
        )

    def _emit_formula(
        self,
        context: Context,
        formula: _Parsed,
        name: str,
        values: dict[str, Value],
        seeds: dict[str, Value],
    ) -> tuple[ir.Expr, ...]:
        """Zeros for tensors that were not given, or after an error."""
        op, targets, dtype = self.op, formula.targets, context.arithmetic.dtype
        zeros = (rules.zero(dtype.compute),) * len(targets)
        if all(values[t.name] is None and t.name in formula.reads for t in targets):
            return zeros
        with context.report.recovering():
            if not formula.code:
                given = list(seeds.values())
                return (
                    pointwise.emit_gradient(context, op, targets[0], values, given),
                )
            names = {"torch": Namespace()} | self.vocabulary.values(
                values | seeds, tuple
            )
            subject = f"the formula for '{', '.join(t.name for t in targets)}'"
            builder = context.arithmetic.builder
            with builder.block() as statements:
                found = run_code(
                    context, formula.code, names, name, len(targets), dtype, subject
                )
            read = ir.free_variables(ir.Block(tuple(statements), found))
            builder.statements += statements
            used = [var for var in read if var in seeds.values()]
            return tuple(
                _with_strong_zero(builder, value, used, name) for value in found
            )
        return zeros


def _with_strong_zero(
    builder: ir.Builder, value: ir.Expr, seeds: list[ir.Var], name: str
) -> ir.Expr:
    """A formula's value, or 0 for a NaN where all its seeds are 0.

    So `grad / self` needs no guard of its own. See Note [Strong zeros].
    """
    if not seeds or value in seeds:
        return value
    value, nothing = builder.bind(value, name), rules.zero(value.type)
    tests = [ir.call(builtins.EQUAL, seed, nothing) for seed in seeds]
    is_nan = ir.call(builtins.FUNCTIONS["isnan"], value)
    return ir.select(reduce(ir.conjunction, tests, is_nan), nothing, value)


def _emit_if_wanted(
    builder: ir.Builder, flags: list[ir.Read], name: str, body: ir.Block
) -> tuple[ir.Var, ...]:
    """What a block yields, computed only if one of the flags is set."""
    results = tuple(ir.Var(name, value.type) for value in body.yields)
    skipped = ir.Block((), tuple(ir.Undefined(var.type) for var in results))
    builder.emit(ir.If(ir.disjunction(flags), body, skipped, results))
    return results
