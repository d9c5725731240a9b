"""Makes the private ops that a library's formulas call when they run as tensor ops."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from opforge import ir
from opforge.compiled import CheckedOp, PointwiseOp
from opforge.frontend.environment import Environment
from opforge.ir import builtins, philox, strong_zeros
from opforge.ir.builtins import Builtin, Target
from opforge.ir.programs import Derivatives, Kernel
from opforge.pipeline import plan_pointwise
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Report
from opforge.transform.autodiff import builtin_op, masked_ops
from opforge.transform.autodiff.refusals import refusal

_BUILTINS = {
    each.name: each
    for each in (
        builtin_op.IDENTITY,
        *builtins.EXTREMES,
        *builtins.FLOAT8_CASTS.values(),
        *builtins.RULE_FUNCTIONS.values(),
        *vars(builtins).values(),
        *vars(strong_zeros).values(),
    )
    if isinstance(each, Builtin)
}


@dataclass(frozen=True)
class Needs:
    """By name, the ops that some formulas call masked, and the built-ins they apply."""

    masked: list[str]
    builtins: list[str]


def needs(ops: Iterable[CheckedOp]) -> Needs:
    masked: set[str] = set()
    applied: set[str] = set()
    for op in (op for op in ops if isinstance(op, PointwiseOp) and op.derivatives):
        applied.add(builtin_op.IDENTITY.name)
        for plan in (p for (_, on), p in op.plans.items() if on is Target.TENSOR):
            masked.update(callee.name for callee in plan.masked)
            every = ir.subexpressions(*ir.all_expressions(plan.body))
            for expr in filter(plan.varying.varies, every):
                match expr:
                    case ir.Call(
                        builtin
                    ) if builtin is philox.PHILOX or builtin.is_dispatched(expr.type):
                        applied.add(builtin.name)
                    case ir.Cast(_, to) if to in builtins.FLOAT8_CASTS:
                        applied.add(builtins.FLOAT8_CASTS[to].name)
    return Needs(sorted(masked), sorted(applied))


def masked(environment: Environment, op: Op, report: Report) -> list[CheckedOp]:
    [made] = _planned(*masked_ops.define(environment, op, report))
    return [replace(made, refusal=refusal(environment, op))]


def of_builtins(names: Collection[str]) -> list[CheckedOp]:
    """The one op for these built-ins, and for those that their slopes apply in turn."""
    if philox.PHILOX.name in names:
        drawing = _planned(builtin_op.of_integers(philox.PHILOX, philox.OP_NAME), None)
        return [*of_builtins({*names} - {philox.PHILOX.name}), *drawing]
    made = _planned(*builtin_op.define([_BUILTINS[name] for name in sorted(names)]))
    every = {*names, *needs(made).builtins}
    return made if len(every) == len(names) else of_builtins(every)


def _planned(forward: Kernel, derivatives: Derivatives | None) -> list[CheckedOp]:
    return [PointwiseOp(forward, derivatives, plan_pointwise(forward, derivatives))]
