"""Queries about loop nests: which loops enclose a statement, and what they store."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import has_loop, loaded_buffers, stored_buffers, stores
from opforge.analysis.dataflow import Dataflow
from opforge.ir import builtins

Nest: TypeAlias = tuple[ir.For | ir.Loop, ...]
"""The loops around a statement, outermost first."""


def walk_with_nests(
    block: ir.Block, nest: Nest = ()
) -> Iterator[tuple[ir.Statement, Nest]]:
    for statement in block.statements:
        yield statement, nest
        inside = (*nest, statement) if isinstance(statement, ir.For | ir.Loop) else nest
        for inner in ir.blocks(statement):
            yield from walk_with_nests(inner, inside)


def is_sequential(loop: ir.For | ir.Loop) -> bool:
    return isinstance(loop, ir.Loop) or loop.order is ir.Order.SEQUENTIAL


def perfect_nest(loop: ir.For) -> tuple[ir.For, ...]:
    """A grid loop, and the grid loops that are perfectly nested in it."""
    match loop.body.statements:
        case [ir.For(is_grid=True) as inner]:
            return loop, *perfect_nest(inner)
    return (loop,)


def separable_nest(loop: ir.For, flow: Dataflow) -> tuple[ir.For, ...]:
    """Loops with the host's bounds, that are one grid or one reduction over them all.

    Any box of their iterations can run by itself. Loads, arithmetic and checks may
    stand ahead of an inner loop.
    """
    if loop.order is not ir.Order.ANY or not flow.is_fixed(loop.index):
        return ()
    match loop.body.statements:
        case [*before, ir.For(combine=loop.combine, carried=loop.body.yields) as inner]:
            if not (stores(*before) or has_loop(*before)):
                return loop, *separable_nest(inner, flow)
    return (loop,)


def scattered_buffers(stage: ir.Statement) -> set[ir.Buffer]:
    """The buffers that are stored into at data-dependent subscripts."""
    is_data = Dataflow(stage).is_data
    return {store.buffer.root for store in stores(stage) if is_data(*store.subscripts)}


def is_ragged(stage: ir.Statement) -> bool:
    """Whether a loop that stores has data-dependent bounds, such as offsets."""
    is_data, loops = Dataflow(stage).is_data, ir.find(ir.For, stage)
    return any(stores(loop) and is_data(loop.start, loop.stop) for loop in loops)


def column_sums(body: ir.Block) -> dict[ir.Store, ir.For]:
    """Finds `dw[j] += ...` in a body that also reduces, and writes a row `dx[i, j]`.

    This is the shape of a norm's backward. Each such store comes with its loop over
    `j`. Autodiff leaves these sums in the rows' stage, and the scheduler runs them
    there, so that each row is read once.
    """
    reduces = any(isinstance(s, ir.For) and s.combine for s in body.statements)
    is_reread = stored_buffers(*body.statements) & loaded_buffers(*body.statements)
    if not reduces or is_reread:
        return {}
    every = [(s, nest) for s, nest in walk_with_nests(body) if isinstance(s, ir.Store)]
    along = {
        store: loop
        for store, nest in every
        for loop in nest
        if len(nest) == 1 and isinstance(loop, ir.For) and loop.is_grid
        if store.subscripts[-1:] == (loop.index,) and ir.is_number(loop.start, 0)
    }
    rows = {
        ir.structural_key(loop.stop)
        for s, loop in along.items()
        if len(s.subscripts) > 1
    }
    return {
        store: loop
        for store, loop in along.items()
        if store.combine is builtins.ADD
        and len(store.subscripts) == 1
        and ir.structural_key(loop.stop) in rows
        and sum(other.buffer.root is store.buffer for other, _ in every) == 1
    }
