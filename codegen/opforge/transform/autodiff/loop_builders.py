"""Builds the loops that the passes of autodiff have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from opforge import ir


def reduction_to_scan(loop: ir.For) -> ir.For:
    """Rewrites a reduction as a sequential loop that carries the running total."""
    return replace(ir.as_recurrence(loop), order=ir.Order.SEQUENTIAL)


def wrap_in_loops(
    loops: Sequence[ir.For], statements: Sequence[ir.Statement]
) -> ir.Statement:
    """Puts statements in copies of `loops`, which come outermost first."""
    body = ir.Block(tuple(statements))
    for loop in reversed(loops):
        body = ir.Block((replace(loop, body=body),))
    return body.statements[0]


def for_each_element(
    buffer: ir.Buffer, body: Callable[[tuple[ir.Var, ...]], Sequence[ir.Statement]]
) -> Sequence[ir.Statement]:
    """Builds a grid over a buffer. `body` gives the statements for some subscripts."""
    subscripts = tuple(ir.index("cell") for _ in buffer.shape)
    loops = [
        ir.For(index, ir.ZERO, size, ir.Block(), ir.Order.ANY)
        for index, size in zip(subscripts, buffer.shape, strict=True)
    ]
    return [wrap_in_loops(loops, body(subscripts))] if loops else body(subscripts)
