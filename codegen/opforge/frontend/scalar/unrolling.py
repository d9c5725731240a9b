"""Decides whether a loop with constant bounds is unrolled, or stays a loop.

Note [The budget for unrolling]
Each copy of a load or a store is planned, differentiated and vectorized apart, and a
compiler's time grows faster than their number. So in a kernel, a loop that could unroll
is first lowered as a loop. That stands if some access in it is inside more iterations
than the budget, counting the loops around this one too: both loops of a 7 x 7 stencil
stay. Any error on the way means that the body needs its index to be a constant, as does
a subscript of a tuple. The loop is then unrolled, whatever its size.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from contextlib import suppress
from typing import TypeGuard, TypeVar

from opforge.frontend import syntax
from opforge.frontend.scalar import sequences
from opforge.frontend.scalar.statements import Statements
from opforge.frontend.values import LoweringError, Range, Value, scoped
from opforge.spec import limits
from opforge.spec.diagnostics import AlreadyReported, Diagnostic

_Result = TypeVar("_Result")


def stays_a_loop(
    over: Value, frame: Statements, target: ast.expr, *body: ast.AST, short: int
) -> TypeGuard[Range]:
    """A constant range may unroll if it is `short`, or if it may subscript a tuple."""
    if (constants := sequences.constant_range(over)) is None:
        return isinstance(over, Range)
    indices, tensors = syntax.bound_names([target]), frame.context.tensors
    declared = [buffer.name for buffer in tensors.buffers] if tensors else []
    return bool(constants[short:]) and not any(
        any(name.id in indices for name in syntax.names_in(node.slice))
        and any(name.id not in declared for name in syntax.names_in(node.value))
        for node in syntax.walk(body)
        if isinstance(node, ast.Subscript)
    )


def unroll(
    frame: Statements,
    sequence: Value,
    unrolled: Callable[[tuple[Value, ...]], _Result],
    as_loop: Callable[[Range], _Result],
) -> _Result:
    """Lowers a loop over a tuple or a constant range, in one of the two ways."""
    builder, tensors = frame.builder, frame.context.tensors
    indices = sequences.constant_range(sequence)
    if not (tensors and indices and indices[1:] and isinstance(sequence, Range)):
        with builder.repeating(len(items := sequences.items(sequence))):
            return unrolled(items)
    with builder.repeating(len(indices[: limits.MAX_STEPS])):
        names, size, earlier = frame.scope.names, builder.size, len(tensors.iterations)
        frame.scope.names = dict(names)
        with suppress(LoweringError, Diagnostic, AlreadyReported):
            with scoped(builder, is_speculating=True), builder.block() as statements:
                result = as_loop(sequence)
            if max(tensors.iterations[earlier:], default=0) > limits.UNROLLING_BUDGET:
                builder.statements += statements
                return result
        frame.scope.names, builder.size = names, size
        return unrolled(sequences.items(sequence))
