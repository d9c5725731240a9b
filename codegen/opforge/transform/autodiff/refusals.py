"""What an op has in place of the derivatives that it cannot have, or does not want."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from opforge.frontend.environment import Environment
from opforge.ir.programs import Refusal
from opforge.spec.declarations import BodyKind, Op
from opforge.spec.diagnostics import Diagnostic
from opforge.spec.schema import Parameter


def refusal(environment: Environment, op: Op) -> Refusal | None:
    """For an op of `grad_order` 0, unless no order would give it a derivative."""
    schema, entry = op.schema, environment.library.entry(op)
    never_floats = op.kind is BodyKind.POINTWISE and not op.can_be_differentiated
    if op.grad_order or never_floats:
        return None
    every = frozenset(p.name for p in schema.arguments + schema.results)
    floats = environment.floats.get(op, every)
    inputs = [t for t in (*entry.covered, *entry.unstated) if t.name in floats]
    varying = floats - entry.constant_results
    constant = tuple(i for i, r in enumerate(schema.results) if r.name not in varying)
    if not inputs or len(constant) == len(schema.results):
        return None
    return Refusal(tuple(map(schema.arguments.index, inputs)), constant)


@contextmanager
def suggesting_formula(op: Op, tensors: Iterable[Parameter]) -> Iterator[None]:
    """Rewords a diagnostic as the reason why a body cannot be differentiated."""
    try:
        yield
    except Diagnostic as error:
        names = ", ".join(f"'{tensor.name}'" for tensor in tensors)
        message = (
            f"'{op.name}' cannot be differentiated from its body: {error.message}; "
            f"give a formula or non_differentiable for {names} in derivatives.yaml"
        )
        raise Diagnostic(error.span, message) from None
