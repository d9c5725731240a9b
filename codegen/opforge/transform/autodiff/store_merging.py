"""Merges the additions to one element of a gradient, so that it is stored once.

Nothing reads a gradient, so the additions to it may be delayed and reordered.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import partial

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, stored_buffers, stores
from opforge.loops.fuse import fuse
from opforge.opt.cse import number_values
from opforge.transform.autodiff import rules

# Each addition that is folded into a loop costs a select in every iteration.
_MAX_FOLDED = 8


def merge_stores(work: ir.Block, gradients: Collection[ir.Buffer]) -> ir.Block:
    return _merge_additions(number_values(_fuse_loops(work, gradients)), gradients)


def _movable(block: ir.Block, gradients: Collection[ir.Buffer]) -> set[ir.Statement]:
    """The stores and the grids that only add to gradients, and so may run later."""
    written = stored_buffers(*block.statements)
    return {
        each
        for each in block.statements
        if isinstance(each, ir.Store) or (isinstance(each, ir.For) and each.is_grid)
        if all(s.combine and s.buffer.root in gradients for s in stores(each))
        and written.isdisjoint(loaded_buffers(each))
    }


def _fuse_loops(block: ir.Block, gradients: Collection[ir.Buffer]) -> ir.Block:
    """Fuses the grids of one shape that add to the same gradient, where the last is."""
    statements, movable = dict(enumerate(block.statements)), _movable(block, gradients)
    waiting: dict[Hashable, dict[int, tuple[ir.For, set[ir.Buffer]]]] = {}
    for at, loop in enumerate(block.statements):
        if isinstance(loop, ir.For) and loop in movable:
            alike = waiting.setdefault(_extents(loop), {})
            written = stored_buffers(loop)
            for place, (earlier, its_buffers) in list(alike.items()):
                if written & its_buffers:
                    del statements[place], alike[place]
                    loop, written = fuse(earlier, loop), written | its_buffers
            statements[at], alike[at] = loop, (loop, written)
    inside = partial(_fuse_loops, gradients=gradients)
    fused = (ir.map_blocks(each, inside) for each in statements.values())
    return ir.Block(tuple(fused), block.yields)


def _extents(loop: ir.For) -> tuple[Hashable, ...]:
    """The bounds of a grid, and of a grid in it that has only values beside it."""
    own = ir.structural_key(loop.start), ir.structural_key(loop.stop)
    match [s for s in loop.body.statements if not isinstance(s, ir.Let | ir.Load)]:
        case [ir.For(is_grid=True) as inner]:
            return own + _extents(inner)
    return own


def _merge_additions(block: ir.Block, gradients: Collection[ir.Buffer]) -> ir.Block:
    """Each element's additions become one, which may then join a loop over its row.

    That happens for a loss which reads both a row and its entry at a label.
    """
    statements, movable = dict(enumerate(block.statements)), _movable(block, gradients)
    additions: dict[ir.Buffer, dict[Hashable, dict[int, ir.Store]]] = defaultdict(dict)
    loops: dict[int, ir.For] = {}
    for at, each in statements.items():
        if isinstance(each, ir.Store) and each in movable:
            element = tuple(map(ir.structural_key, each.subscripts))
            additions[each.buffer].setdefault(element, {})[at] = each
        elif isinstance(each, ir.For) and each in movable:
            loops[at] = each

    for elements in additions.values():
        for own in elements.values():
            for at in own:
                del statements[at]
            total = rules.add_up([store.value for store in own.values()])
            statements[at] = store = replace(own[at], value=total)
            for place, loop in loops.items() if len(elements) <= _MAX_FOLDED else ():
                if folded := _fold_into_row(store, loop):
                    del statements[at], statements[place], loops[place]
                    statements[max(at, place)] = loops[max(at, place)] = folded
                    break
    inside = partial(_merge_additions, gradients=gradients)
    merged = (ir.map_blocks(statements[at], inside) for at in sorted(statements))
    return ir.Block(tuple(merged), block.yields)


def _fold_into_row(store: ir.Store, loop: ir.For) -> ir.For | None:
    """The loop with the same addition in each iteration, where all but one add zero."""
    key = ir.structural_key
    for other in loop.body.statements:
        if not isinstance(other, ir.Store) or other.buffer is not store.buffer:
            continue
        axes = zip(store.subscripts, other.subscripts, store.buffer.shape, strict=True)
        match [axis for axis in axes if key(axis[0]) != key(axis[1])]:
            case [(place, loop.index, n)] if _extents(loop) == (key(ir.ZERO), key(n)):
                is_here, nothing = ir.equal(loop.index, place), rules.zero(store.value)
                term = replace(other, value=ir.select(is_here, store.value, nothing))
                return replace(loop, body=ir.Block.of(*loop.body.statements, term))
    return None
