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
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opforge import ir
from opforge.frontend.environment import Environment
from opforge.frontend.scalar.expressions import Context
from opforge.frontend.scalar.frames import run_code
from opforge.frontend.scalar.variants import cases, declared_at, lower_cases
from opforge.frontend.syntax import Code
from opforge.frontend.values import Namespace, Value
from opforge.ir import builtins
from opforge.ir.programs import Derivatives, Gradient, Kernel
from opforge.spec.declarations import Formula, Op
from opforge.spec.diagnostics import Report
from opforge.spec.dtypes import DType
from opforge.spec.schema import Parameter
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.pointwise import emit_gradient, saved_tensors
from opforge.transform.autodiff.vocabulary import Vocabulary, subject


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
    declared, results = schema.arguments + schema.results, enumerate(schema.results)
    constant = tuple(i for i, r in results if r.name in entry.constant_results)
    has_floats = op.can_be_differentiated and len(constant) < len(schema.results)
    unstated = entry.unstated if has_floats and op in environment.bodies else ()
    if not op.grad_order or not (entry.gradients or unstated):
        return None
    reverse = _Mode(environment, op, report, Vocabulary.reverse(schema), "grad_")
    everything = frozenset(argument.name for argument in schema.arguments)
    parsed = reverse.parse(entry.gradients)
    parsed += [_Parsed((tensor,), None, everything) for tensor in unstated]
    fused = reverse.kernel(parsed, inline_ops=True)
    recorded = reverse.kernel(parsed, inline_ops=False)

    gradients: list[Gradient] = []
    for formula in parsed:
        if formula.code:
            read = (p for p in declared if p.is_tensor and p.name in formula.reads)
            saves = tuple(map(declared.index, read))
            passes = reverse.passed_seed(formula.code)
        else:
            saves, passes = saved_tensors([fused, recorded], len(gradients))
        for target in formula.targets:
            gradients.append(Gradient(declared.index(target), saves, passes))

    forward = _Mode(environment, op, report, Vocabulary.forward(schema), "")
    stated = forward.parse(entry.tangents)
    tangents = forward.kernel(stated, inline_ops=False) if stated else None
    return Derivatives(tuple(gradients), constant, fused, recorded, tangents)


@dataclass(frozen=True)
class _Mode:
    """Reverse or forward mode."""

    environment: Environment
    op: Op
    report: Report
    vocabulary: Vocabulary
    prefix: str
    """Before a target's name, it gives that of the derivative."""

    def parse(self, formulas: tuple[Formula, ...]) -> list[_Parsed]:
        vocabulary, parsed = self.vocabulary, []
        others = "torch", self.op.types[0].name
        for each in formulas:
            with self.report.recovering():
                code = vocabulary.parse(each, self.environment, self.report, *others)
                parsed.append(_Parsed(each.targets, code, vocabulary.reads(code)))
        return parsed

    def passed_seed(self, code: Code) -> int | None:
        """The seed that a formula only hands on."""
        seeds = [seed.name for seed in self.vocabulary.seeds]
        match code.statements:
            case [ast.Return(ast.Name(name))]:
                meant = self.vocabulary.meanings.get(name)
                return seeds.index(meant) if meant in seeds else None
            case [ast.Return(ast.Subscript(ast.Name("grads"), ast.Constant(int(at))))]:
                return at
        return None

    def kernel(self, formulas: list[_Parsed], inline_ops: bool) -> Kernel:
        """See Note [The arguments of a derivative]."""
        op, schema = self.op, self.op.schema
        # An argument may have a seed's name, if no formula reads it.
        seeds = {
            seed.name: replace(schema.results[0], name=f"<{seed.name}>")
            for seed in self.vocabulary.seeds
        }
        taken = (*schema.arguments, *schema.results, *seeds.values())
        targets = [target.name for formula in formulas for target in formula.targets]

        def lower(context: Context, values: dict[str, Value]) -> tuple[ir.Expr, ...]:
            context.inline_ops, builder = inline_ops, context.arithmetic.builder
            seeded = {name: values[seed.name] for name, seed in seeds.items()}
            results: list[ir.Expr] = []
            for formula in formulas:
                own = {targets.index(t.name): t.name for t in formula.targets}
                name = self.prefix + formula.targets[0].name
                with builder.block() as statements:
                    found = self._emit_formula(context, formula, name, values, seeded)
                body = ir.Block.of(*statements, yields=found)
                builder.emit(branch := if_wanted(len(taken), own, body, name))
                results += branch.results
            return tuple(results)

        floats = [dtype for dtype in op.types[0].dtypes if dtype.is_float]
        every = cases(op, floats, {name for each in formulas for name in each.reads})
        seeded = schema.results if self.prefix else schema.tensors
        given = declared_at(op, (*schema.arguments, *schema.results, *seeded))
        made = declared_at(op, (t for formula in formulas for t in formula.targets))
        variants = lower_cases(
            self.environment, op, taken, every, lower, self.report, given
        )
        names = tuple(self.prefix + name for name in targets)
        return Kernel(op, names, variants, given, made)

    def _emit_formula(
        self,
        context: Context,
        formula: _Parsed,
        name: str,
        values: dict[str, Value],
        seeds: dict[str, Value],
    ) -> Sequence[ir.Expr]:
        """Zeros for tensors that were not given, or after an error."""
        targets, builder = formula.targets, context.arithmetic.builder
        dtypes = [
            self.op.declared.get(t.name, context.arithmetic.dtype) for t in targets
        ]
        zeros = [ir.constant(0, dtype) for dtype in dtypes]
        if all(values[t.name] is None and t.name in formula.reads for t in targets):
            return zeros
        with context.report.recovering():
            if not (code := formula.code):
                return [emit_gradient(context, self.op, targets[0], values, seeds)]
            names = self.vocabulary.values(values | seeds, tuple)
            names.setdefault("torch", Namespace())
            found = run_code(context, code, names, name, dtypes, subject(targets))
            read = ir.free_variables(ir.Block.of(*builder.statements, yields=found))
            used = [var for var in read if var in seeds.values()]
            return [_with_strong_zero(builder, value, used, name) for value in found]
        return zeros


def _with_strong_zero(
    builder: ir.Builder, value: ir.Expr, seeds: list[ir.Var], name: str
) -> ir.Expr:
    """A formula's value, or 0 for a NaN where all its seeds are 0.

    So `grad / self` needs no guard of its own. See Note [Strong zeros].
    """
    if not seeds or value in seeds:
        return value
    value = builder.bind(value, name)
    tests = [ir.call(builtins.IS_NAN, value), *(ir.equal(seed, 0) for seed in seeds)]
    return ir.select(ir.every(tests), rules.zero(value), value)


def if_wanted(
    position: int, targets: Mapping[int, str], body: ir.Block, name: str
) -> ir.If:
    """Runs a block only if the flags at a position ask for one of some targets."""
    flags = (
        ir.Read(position, f"wants_{target}", DType.bool, ir.Field.ITEM, at)
        for at, target in targets.items()
    )
    results = tuple(ir.Var(name, value.type) for value in body.yields)
    skipped = ir.Block.of(yields=(ir.Undefined(var.type) for var in results))
    return ir.If(ir.disjunction(flags), body, skipped, results)
