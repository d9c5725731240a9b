"""Brings together what is added to one cell of a gradient, so that it is stored once.

Nothing reads a gradient, so the additions to it may be put off and reordered.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

from opforge import ir
from opforge.analysis.effects import loaded_buffers, stored_buffers
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.equality import structural_key
from opforge.ir.index_math import ZERO
from opforge.opt.cse import number_values
from opforge.transform.autodiff import rules


def merged(work: ir.Block, gradients: Collection[ir.Buffer]) -> ir.Block:
    def only_adds(statement: ir.Statement) -> bool:
        stores = [s for s in ir.within(statement) if isinstance(s, ir.Store)]
        return all(s.combine and s.buffer.root in gradients for s in stores)

    fused = _folded(number_values(_loops_fused(work, only_adds)), only_adds)
    return _stores_merged(fused, only_adds)


def _loops_fused(
    block: ir.Block, only_adds: Callable[[ir.Statement], bool]
) -> ir.Block:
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
    inner = (ir.map_blocks(s, lambda b: _loops_fused(b, only_adds)) for s in statements)
    return ir.Block(tuple(inner), block.yields)


def _extents(loop: ir.For) -> list[Hashable]:
    """Of a grid, and of those that it holds beside plain statements."""
    own: list[Hashable] = [(structural_key(loop.start), structural_key(loop.stop))]
    match [s for s in loop.body.statements if not isinstance(s, ir.Let | ir.Load)]:
        case [ir.For(is_grid=True) as inner]:
            return own + _extents(inner)
    return own


def _folded(block: ir.Block, only_adds: Callable[[ir.Statement], bool]) -> ir.Block:
    """Moves an addition to one cell of a row into the loop that adds to all of it.

    That is the gradient of a loss which reads both a row and its entry at a label.
    """
    written = stored_buffers(*block.statements)
    statements = [
        ir.map_blocks(s, lambda b: _folded(b, only_adds)) for s in block.statements
    ]
    for store in [s for s in statements if isinstance(s, ir.Store) and only_adds(s)]:
        for loop in statements:
            if (
                isinstance(loop, ir.For)
                and only_adds(loop)
                and written.isdisjoint(loaded_buffers(loop))
                and (term := _as_pass(store, loop))
            ):
                first, last = sorted([statements.index(store), statements.index(loop)])
                body = ir.Block((*loop.body.statements, term))
                statements[last] = replace(loop, body=body)
                del statements[first]
                break
    return ir.Block(tuple(statements), block.yields)


def _as_pass(store: ir.Store, loop: ir.For) -> ir.Store | None:
    """The same addition by each pass of a loop, in which all but one add zero."""
    for other in loop.body.statements if loop.is_grid else ():
        if not isinstance(other, ir.Store) or other.buffer is not store.buffer:
            continue
        axes = zip(store.subscripts, other.subscripts, store.buffer.shape, strict=True)
        match [
            axis for axis in axes if structural_key(axis[0]) != structural_key(axis[1])
        ]:
            case [(place, loop.index, size)] if _extents(loop) == [
                (structural_key(ZERO), structural_key(size))
            ]:
                is_here = build.call(builtins.EQUAL, loop.index, place)
                nothing = rules.zero(store.value.type)
                return replace(other, value=build.select(is_here, store.value, nothing))
    return None


def _stores_merged(
    block: ir.Block, only_adds: Callable[[ir.Statement], bool]
) -> ir.Block:
    statements: list[ir.Statement] = []
    waiting: dict[Hashable, ir.Store] = {}
    for statement in block.statements:
        statement = ir.map_blocks(statement, lambda b: _stores_merged(b, only_adds))
        if isinstance(statement, ir.Store) and only_adds(statement):
            cell = statement.buffer, *map(structural_key, statement.subscripts)
            if earlier := waiting.get(cell):
                statements.remove(earlier)
                total = rules.total([earlier.value, statement.value])
                assert total
                statement = replace(statement, value=total)
            waiting[cell] = statement
        statements.append(statement)
    return ir.Block(tuple(statements), block.yields)
