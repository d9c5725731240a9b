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
from functools import cached_property

from opforge.autodiff import pointwise
from opforge.lang import builder as build
from opforge.lang import ir, syntax, variants
from opforge.lang.environment import Environment
from opforge.lang.expressions import Context
from opforge.lang.frames import run_code
from opforge.lang.syntax import Code
from opforge.lang.values import Literal, Namespace, Value, number
from opforge.lang.variants import Kernel
from opforge.spec.declarations import Derivative, Formula, Op
from opforge.spec.diagnostics import Mistake, Report
from opforge.spec.dtypes import DType
from opforge.spec.schema import Parameter


@dataclass(frozen=True)
class Gradient:
    """How one input gets its gradient. Positions count arguments, then results."""

    position: int
    saves: tuple[int, ...]
    passes: int | None
    """The result whose gradient this is, unchanged. No kernel runs for it."""


@dataclass(frozen=True)
class Derivatives:
    gradients: tuple[Gradient, ...]
    constant_results: tuple[int, ...]
    fused: Kernel
    """Every gradient, in one pass over the data."""
    recorded: Kernel
    """The same, with the library's ops left as calls, to run as tensor ops."""
    tangents: Kernel | None
    """Forward-mode formulas. Other results take their tangents from the gradients."""

    @property
    def as_tensor_ops(self) -> list[Kernel]:
        return [self.recorded, self.tangents] if self.tangents else [self.recorded]


@dataclass(frozen=True)
class _Parsed:
    targets: tuple[Parameter, ...]
    code: Code | None
    """None for a gradient that is derived from the body."""
    reads: frozenset[str]


def differentiate(
    environment: Environment, op: Op, report: Report
) -> Derivatives | None:
    schema, library = op.schema, environment.library
    nothing = Derivative((), (), frozenset(), frozenset(), (), schema.span)
    entry = library.derivatives.get(op, nothing)
    outputs = [r.name for r in schema.results if r.name not in entry.constant_results]
    is_derived = outputs and op.can_be_differentiated and op in environment.bodies
    unstated = library.unstated(op) if is_derived else ()
    if not entry.gradients and not unstated:
        return None
    values = [parameter.name for parameter in schema.arguments + schema.results]
    grads = [f"grad_{result.name}" for result in schema.results]
    reverse = _Mode(
        environment, op, report, grads, {"grad": grads[0], "grads": "grads"}
    )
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
            saves, passes = pointwise.needs([fused, recorded], len(gradients))
        for target in formula.targets:
            gradients.append(Gradient(values.index(target.name), saves, passes))

    tangents = [f"{tensor.name}_t" for tensor in schema.tensors]
    primals = {f"{tensor.name}_p": tensor.name for tensor in schema.tensors}
    forward = _Mode(environment, op, report, tangents, primals)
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
    seeds: list[str]
    aliases: dict[str, str]
    """Further names that its formulas have, with what each means."""

    @cached_property
    def _declared(self) -> list[str]:
        return [p.name for p in self.op.schema.arguments + self.op.schema.results]

    @cached_property
    def _meanings(self) -> dict[str, str]:
        results = self.op.schema.results
        only = {"result": results[0].name} if len(results) == 1 else {}
        return (
            only | {name: name for name in self._declared + self.seeds} | self.aliases
        )

    def parse(self, formulas: tuple[Formula, ...]) -> list[_Parsed]:
        meanings = self._meanings
        given = {*meanings, "torch", self.op.types[0].name}
        ambiguous = {*self.seeds, *self.aliases}.intersection(self._declared)
        parsed = []
        for formula in formulas:
            with self.report.recovering():
                code = syntax.parse_formula(formula.text)
                self.environment.check_names(code, given, self.report)
                nodes = [n for s in code.statements for n in ast.walk(s)]
                names = [
                    n for n in nodes if isinstance(n, ast.Name) and n.id in meanings
                ]
                for name in (name for name in names if name.id in ambiguous):
                    message = (
                        f"'{name.id}' has a meaning of its own in a formula; "
                        "give the op's argument another name"
                    )
                    raise Mistake(code.span(name), message)
                reads = frozenset(meanings[name.id] for name in names)
                parsed.append(_Parsed(formula.targets, code, reads))
        return parsed

    def passed_seed(self, formula: _Parsed) -> int | None:
        match formula.code and formula.code.statements:
            case [ast.Return(ast.Name(name))] if self._meanings.get(name) in self.seeds:
                return self.seeds.index(self._meanings[name])
            case [
                ast.Return(ast.Subscript(ast.Name("grads"), ast.Constant(int(index))))
            ]:
                return index
        return None

    def kernel(self, formulas: list[_Parsed], pattern: str, inline_ops: bool) -> Kernel:
        """See Note [The arguments of a derivative]."""
        op, schema = self.op, self.op.schema
        seeds = (replace(schema.results[0], name=f"<{seed}>") for seed in self.seeds)
        parameters = (*schema.arguments, *schema.results, *seeds)

        def lower(context: Context, values: dict[str, Value]) -> tuple[ir.Expr, ...]:
            context.inline_ops = inline_ops
            seeded = {seed: values[f"<{seed}>"] for seed in self.seeds}
            known: dict[str, Value] = {
                **values,
                **seeded,
                "grads": tuple(seeded.values()),
            }
            names: dict[str, Value] = {"torch": Namespace()}
            names |= {name: known[meant] for name, meant in self._meanings.items()}
            results: list[ir.Expr] = []
            for formula in formulas:
                flags = [
                    ir.Read(
                        len(parameters), f"wants_{t.name}", DType.bool, ir.Field.ITEM, i
                    )
                    for i, t in enumerate(formula.targets, start=len(results))
                ]
                results += _when_wanted(
                    context, op, formula, names, flags, pattern, list(seeded.values())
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


def _when_wanted(
    context: Context,
    op: Op,
    formula: _Parsed,
    names: dict[str, Value],
    flags: list[ir.Read],
    pattern: str,
    seeds: list[Value],
) -> list[ir.Expr]:
    """A formula's values, computed only if one of its flags is set."""
    arithmetic = context.arithmetic
    dtype, targets = arithmetic.dtype, formula.targets
    name = pattern.format(targets[0].name)
    values: tuple[Value, ...] = (Literal(0.0),) * len(targets)
    absent = all(names[t.name] is None and t.name in formula.reads for t in targets)
    with arithmetic.builder.block() as statements, context.report.recovering():
        if not absent and not formula.code:
            values = (pointwise.gradient(context, op, targets[0], names, seeds),)
        elif not absent and formula.code:
            subject = f"the formula for '{', '.join(t.name for t in targets)}'"
            values = run_code(
                context, formula.code, names, name, len(targets), dtype, subject
            )
    wanted = build.disjunction(flags)
    results = tuple(ir.Var(name, dtype.compute) for _ in targets)
    yields = tuple(arithmetic.coerce(number(value), dtype.compute) for value in values)
    skipped = ir.Block((), tuple(ir.Undefined(dtype.compute) for _ in targets))
    arithmetic.builder.emit(
        ir.If(wanted, ir.Block(tuple(statements), yields), skipped, results)
    )
    return list(results)
