"""Builds the loops that the passes of autodiff have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from opforge import ir
from opforge.ir import builtins
from opforge.ir.index_math import ZERO
from opforge.spec.dtypes import DType


def reduction_to_scan(loop: ir.For) -> ir.For:
    """Rewrites a reduction as a sequential loop that carries the running total."""
    assert loop.combine
    step = builtins.reduction_step(loop.combine, loop.carried[0].type)
    total = ir.Call(step, (*loop.carried, *loop.body.yields))
    body = replace(loop.body, yields=(total,))
    return replace(loop, body=body, order=ir.Order.SEQUENTIAL, combine=None)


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
    subscripts = tuple(ir.Var("cell", DType.i64) for _ in buffer.shape)
    loops = [
        ir.For(index, ZERO, size, ir.Block(), ir.Order.ANY)
        for index, size in zip(subscripts, buffer.shape, strict=True)
    ]
    return [wrap_in_loops(loops, body(subscripts))] if loops else body(subscripts)
