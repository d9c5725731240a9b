"""Makes the private ops that a library's formulas call when they run as tensor ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from opforge import ir
from opforge.compiled import PointwiseOp
from opforge.frontend.environment import Environment
from opforge.ir.builtins import Builtin, Target
from opforge.ir.programs import Derivatives, Kernel
from opforge.pipeline import plan_pointwise
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Report
from opforge.transform.autodiff import builtin_op, masked_ops


def private_ops(
    environment: Environment, ops: Iterable[PointwiseOp], report: Report
) -> Iterator[PointwiseOp]:
    """Those that `ops` need, and those that they need in turn."""
    called = {callee for op in ops for callee in _callees(op)}
    masked: set[Op] = set()
    while waiting := [op for op in environment.library.ops if op in called - masked]:
        for op in waiting:
            masked.add(op)
            yield (made := _planned(*masked_ops.define(environment, op, report)))
            called.update(_callees(made))

    builtins = {each for each in called if isinstance(each, Builtin)}
    while builtins:
        made = _planned(*builtin_op.define(sorted(builtins, key=repr)))
        further = {each for each in _callees(made) if isinstance(each, Builtin)}
        if further <= builtins:
            yield made
            return
        builtins |= further


def _planned(forward: Kernel, derivatives: Derivatives | None) -> PointwiseOp:
    return PointwiseOp(forward, derivatives, plan_pointwise(forward, derivatives))


def _callees(op: PointwiseOp) -> Iterator[Builtin | Op]:
    """The built-ins that it applies to tensors, and the ops that it calls masked."""
    if not op.derivatives:
        return
    yield builtin_op.IDENTITY
    for plan in (p for (_, target), p in op.plans.items() if target is Target.TENSOR):
        yield from plan.masked
        for expr in ir.subexpressions(*ir.all_expressions(plan.body)):
            if (
                isinstance(expr, ir.Call)
                and expr.builtin.is_dispatched(expr.type)
                and plan.varying.varies(expr)
            ):
                yield expr.builtin
