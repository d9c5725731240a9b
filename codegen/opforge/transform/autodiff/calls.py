"""Gives a call of one of the library's ops the derivative that the op's entry states.

A body inlines such a call, and would otherwise be differentiated through the inlined
code, which may be an approximation or a `while` loop.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge import ir
from opforge.frontend import syntax
from opforge.frontend.scalar.expressions import Context, RunOp
from opforge.frontend.scalar.frames import run_code
from opforge.frontend.values import Namespace, Value
from opforge.spec.declarations import Formula, Op
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.vocabulary import Vocabulary


@dataclass(frozen=True)
class StatedDerivatives:
    order: int
    """How often the code will be differentiated here, as opposed to by autograd."""

    def __call__(
        self, context: Context, op: Op, values: dict[str, Value], run: RunOp
    ) -> tuple[ir.Expr, ...]:
        library = context.environment.library
        inner = StatedDerivatives(self.order - 1) if self.order > 1 else None
        plain = run(replace(context, around_calls=None), values, context.inline_ops)
        if not all(result.type.is_float for result in plain):
            return plain
        bind = context.arithmetic.builder.bind
        results = [bind(rules.detach(r) if context.inline_ops else r) for r in plain]

        def add_slope(at: int, operand: ir.Expr, slope: ir.Expr) -> None:
            results[at] = bind(ir.Call(rules.WITH_SLOPE, (results[at], operand, slope)))

        entry = library.entry(op)
        if entry.unstated:
            detached: dict[str, Value] = {
                p.name: rules.detach(value)
                for p in op.schema.tensors
                if p not in entry.unstated
                and isinstance(value := values[p.name], ir.Expr)
            }
            for at, through in enumerate(run(context, values | detached, True)):
                add_slope(at, through, ir.constant(1, through.type))
        if op not in library.derivatives:
            return tuple(results)

        # A formula may read the results, and then needs their derivatives in turn.
        known = inner(context, op, values, run) if inner else plain
        given = values | {r.name: known[at] for at, r in enumerate(op.schema.results)}
        context = replace(context, around_calls=inner, stack=())
        for at, result in enumerate(op.schema.results):
            if result.name in entry.constant_results:
                results[at] = rules.detach(results[at])
                continue
            for formula in entry.gradients:
                for operand, slope in _slopes(context, op, formula, given, at):
                    add_slope(at, operand, slope)
        return tuple(results)


def _slopes(
    context: Context, op: Op, formula: Formula, values: dict[str, Value], seeded: int
) -> list[tuple[ir.Expr, ir.Expr]]:
    """Each target that is present, with one result's derivative by it."""
    operands = [values[target.name] for target in formula.targets]
    if all(operand is None for operand in operands):
        return []
    dtype, vocabulary = context.arithmetic.dtype, Vocabulary.reverse(op.schema)
    every = enumerate(vocabulary.seeds)
    seeds = {seed.name: ir.constant(int(at == seeded), dtype) for at, seed in every}
    names = {"torch": Namespace(), **vocabulary.values(values | seeds, tuple)}
    code, subject = syntax.parse_formula(formula.text), f"a formula of '{op.name}'"
    found = run_code(context, code, names, "slope", [dtype] * len(operands), subject)
    pairs = zip(operands, found, strict=True)
    return [(value, slope) for value, slope in pairs if isinstance(value, ir.Expr)]
