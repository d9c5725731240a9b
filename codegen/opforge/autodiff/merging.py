"""Brings together what is added to one cell of a gradient, so that it is stored once.

Nothing reads a gradient, so the additions to it may be put off and reordered.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

from opforge.autodiff import nests, slopes, tidy
from opforge.lang import ir


def merged(work: ir.Block, gradients: Collection[ir.Buffer]) -> ir.Block:
    def only_adds(statement: ir.Statement) -> bool:
        stores = [s for s in ir.within(statement) if isinstance(s, ir.Store)]
        return all(s.combine and s.buffer.root in gradients for s in stores)

    return _stores_merged(tidy.numbered(_loops_fused(work, only_adds)), only_adds)


def _loops_fused(
    block: ir.Block, only_adds: Callable[[ir.Statement], bool]
) -> ir.Block:
    written = tidy.stored(*block.statements)
    statements: list[ir.Statement] = []
    waiting: list[ir.For] = []
    for loop in block.statements:
        if (
            isinstance(loop, ir.For)
            and loop.is_grid
            and only_adds(loop)
            and written.isdisjoint(tidy.loaded(loop))
        ):
            for earlier in list(waiting):
                shared = tidy.stored(earlier) & tidy.stored(loop)
                if shared and _extents(earlier) == _extents(loop):
                    waiting.remove(earlier)
                    statements.remove(earlier)
                    body = ir.substitute(earlier.body, {earlier.index: loop.index})
                    both = ir.Block(body.statements + loop.body.statements)
                    loop = replace(loop, body=both)
            waiting.append(loop)
        statements.append(loop)
    inner = (ir.map_blocks(s, lambda b: _loops_fused(b, only_adds)) for s in statements)
    return ir.Block(tuple(inner), block.yields)


def _extents(loop: ir.For) -> list[Hashable]:
    return [(tidy.key(each.start), tidy.key(each.stop)) for each in nests.perfect(loop)]


def _stores_merged(
    block: ir.Block, only_adds: Callable[[ir.Statement], bool]
) -> ir.Block:
    statements: list[ir.Statement] = []
    waiting: dict[Hashable, ir.Store] = {}
    for statement in block.statements:
        statement = ir.map_blocks(statement, lambda b: _stores_merged(b, only_adds))
        if isinstance(statement, ir.Store) and only_adds(statement):
            cell = statement.buffer, *map(tidy.key, statement.subscripts)
            if earlier := waiting.get(cell):
                statements.remove(earlier)
                total = slopes.total([earlier.value, statement.value])
                assert total
                statement = replace(statement, value=total)
            waiting[cell] = statement
        statements.append(statement)
    return ir.Block(tuple(statements), block.yields)
