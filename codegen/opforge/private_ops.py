"""Makes the private ops that a library's formulas call when they run as tensor ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from opforge import ir
from opforge.compiled import PointwiseOp
from opforge.frontend.environment import Environment
from opforge.ir.builtins import Builtin, Target
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Report
from opforge.target.pointwise import plan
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
            yield (made := PointwiseOp(*masked_ops.define(environment, op, report)))
            called.update(_callees(made))

    builtins = {each for each in called if isinstance(each, Builtin)}
    while builtins:
        made = PointwiseOp(*builtin_op.define(sorted(builtins, key=repr)))
        further = {each for each in _callees(made) if isinstance(each, Builtin)}
        if further <= builtins:
            yield made
            return
        builtins |= further


def _callees(op: PointwiseOp) -> Iterator[Builtin | Op]:
    """The built-ins that it applies to tensors, and the ops that it calls masked."""
    if not op.derivatives:
        return
    yield builtin_op.IDENTITY
    kernels = op.derivatives.as_tensor_ops
    functions = {v.function.body: v.function for k in kernels for v in k.variants}
    for function in functions.values():
        planned = plan(function, Target.TENSOR)
        for statement in ir.walk(planned.body):
            if isinstance(statement, ir.Invoke) and statement.where is not ir.TRUE:
                yield statement.op
        for expr in ir.subexpressions(*ir.all_expressions(planned.body)):
            if (
                isinstance(expr, ir.Call)
                and expr.builtin.is_dispatched(expr.type)
                and planned.uniformity.varies(expr)
            ):
                yield expr.builtin
