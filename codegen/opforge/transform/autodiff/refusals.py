"""What an op has in place of derivatives, where its `grad_order` is 0."""

from __future__ import annotations

from opforge.frontend.environment import Environment
from opforge.ir.programs import Refusal
from opforge.spec.declarations import BodyKind, Op


def refusal(environment: Environment, op: Op) -> Refusal | None:
    """None too if no order would give the op a derivative, so that none is missed."""
    schema, entry = op.schema, environment.library.entry(op)
    if op.grad_order or (
        op.kind is BodyKind.POINTWISE and not op.can_be_differentiated
    ):
        return None
    every = frozenset(p.name for p in schema.arguments + schema.results)
    floats = environment.floats.get(op, every)
    inputs = [t for t in (*entry.covered, *entry.unstated) if t.name in floats]
    varying = floats - entry.constant_results
    constant = tuple(i for i, r in enumerate(schema.results) if r.name not in varying)
    if not inputs or len(constant) == len(schema.results):
        return None
    return Refusal(tuple(map(schema.arguments.index, inputs)), constant)
