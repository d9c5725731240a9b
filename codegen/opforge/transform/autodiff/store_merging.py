"""Merges the additions to one element of a gradient, so that it is stored once.

Nothing reads a gradient, so the additions to it may be delayed and reordered.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, stored_buffers
from opforge.ir import builtins
from opforge.opt.cse import number_values
from opforge.transform.autodiff import rules


def merge_stores(work: ir.Block, gradients: Collection[ir.Buffer]) -> ir.Block:
    def only_adds(statement: ir.Statement) -> bool:
        stores = [s for s in ir.within(statement) if isinstance(s, ir.Store)]
        return all(s.combine and s.buffer.root in gradients for s in stores)

    work = _fuse_loops(work, only_adds)
    work = number_values(work)
    work = _fold_into_row_loops(work, only_adds)
    return _merge_same_element(work, only_adds)


def _fuse_loops(block: ir.Block, only_adds: Callable[[ir.Statement], bool]) -> ir.Block:
    written = stored_buffers(*block.statements)
    statements: list[ir.Statement] = []
    waiting: dict[ir.For, list[Hashable]] = {}
    for loop in block.statements:
        if (
            isinstance(loop, ir.For)
            and loop.is_grid
            and only_adds(loop)
            and written.isdisjoint(loaded_buffers(loop))
        ):
            extents = _extents(loop)
            for earlier in list(waiting):
                shared = stored_buffers(earlier) & stored_buffers(loop)
                if shared and waiting[earlier] == extents:
                    del waiting[earlier]
                    statements.remove(earlier)
                    body = ir.substitute(earlier.body, {earlier.index: loop.index})
                    both = ir.Block(body.statements + loop.body.statements)
                    loop = replace(loop, body=both)
            waiting[loop] = extents
        statements.append(loop)
    inner = (ir.map_blocks(s, lambda b: _fuse_loops(b, only_adds)) for s in statements)
    return ir.Block(tuple(inner), block.yields)


def _extents(loop: ir.For) -> list[Hashable]:
    """The bounds of a grid, and of a grid in it that has only values beside it."""
    own: list[Hashable] = [
        (ir.structural_key(loop.start), ir.structural_key(loop.stop))
    ]
    match [s for s in loop.body.statements if not isinstance(s, ir.Let | ir.Load)]:
        case [ir.For(is_grid=True) as inner]:
            return own + _extents(inner)
    return own


def _fold_into_row_loops(
    block: ir.Block, only_adds: Callable[[ir.Statement], bool]
) -> ir.Block:
    """Moves an addition to one element of a row into the loop that adds to all of it.

    That is the gradient of a loss which reads both a row and its entry at a label.
    """
    written = stored_buffers(*block.statements)
    statements = [
        ir.map_blocks(s, lambda b: _fold_into_row_loops(b, only_adds))
        for s in block.statements
    ]
    for store in [s for s in statements if isinstance(s, ir.Store) and only_adds(s)]:
        for loop in statements:
            if (
                isinstance(loop, ir.For)
                and only_adds(loop)
                and written.isdisjoint(loaded_buffers(loop))
                and (term := _as_loop_term(store, loop))
            ):
                first, last = sorted([statements.index(store), statements.index(loop)])
                body = ir.Block((*loop.body.statements, term))
                statements[last] = replace(loop, body=body)
                del statements[first]
                break
    return ir.Block(tuple(statements), block.yields)


def _as_loop_term(store: ir.Store, loop: ir.For) -> ir.Store | None:
    """The same addition in each iteration of a loop, where all but one add zero."""
    for other in loop.body.statements if loop.is_grid else ():
        if not isinstance(other, ir.Store) or other.buffer is not store.buffer:
            continue
        axes = zip(store.subscripts, other.subscripts, store.buffer.shape, strict=True)
        match [
            axis
            for axis in axes
            if ir.structural_key(axis[0]) != ir.structural_key(axis[1])
        ]:
            case [(place, loop.index, size)] if _extents(loop) == [
                (ir.structural_key(ir.ZERO), ir.structural_key(size))
            ]:
                is_here = ir.call(builtins.EQUAL, loop.index, place)
                nothing = rules.zero(store.value.type)
                return replace(other, value=ir.select(is_here, store.value, nothing))
    return None


def _merge_same_element(
    block: ir.Block, only_adds: Callable[[ir.Statement], bool]
) -> ir.Block:
    statements: list[ir.Statement] = []
    waiting: dict[Hashable, ir.Store] = {}
    for statement in block.statements:
        statement = ir.map_blocks(
            statement, lambda b: _merge_same_element(b, only_adds)
        )
        if isinstance(statement, ir.Store) and only_adds(statement):
            subscripts = statement.buffer, *map(ir.structural_key, statement.subscripts)
            if earlier := waiting.get(subscripts):
                statements.remove(earlier)
                total = rules.add_up([earlier.value, statement.value])
                assert total
                statement = replace(statement, value=total)
            waiting[subscripts] = statement
        statements.append(statement)
    return ir.Block(tuple(statements), block.yields)
