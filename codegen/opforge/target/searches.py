"""Runs a search for a winner in order, where one lane takes all of its terms.

In any order, a tie must compare indices. In order, a later term wins only if it is
better, so one test selects both the extreme and its place.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.ir import builtins
from opforge.ir.lanes import is_vector_loop


def order_searches(version: ir.Version) -> ir.Version:
    return replace(version, body=ir.rewrite_each(ir.For, version.body, _in_order))


def _in_order(loop: ir.For) -> list[ir.Statement]:
    if loop.combine[1:] != (ir.WINNER,) or is_vector_loop(loop):
        return [loop]
    if not (counts := _when_counted(loop)):
        return [loop]
    (best, winner), term = loop.carried, loop.body.yields[0]
    place, wins = replace(winner), ir.Var("is_better", ir.TRUE.type)
    loses = term >= best if loop.combine[0] is builtins.MIN else best >= term
    is_better = ~loses & ir.equal(best, best) if best.type.is_float else ~loses
    # A term that equals the identity is no better, and yet the first one wins.
    if ir.known(counts):
        first, is_found = loop.start, loop.start < loop.stop
    else:
        first, is_found = loop.stop, place < loop.stop
        is_better = counts & (is_better | ~is_found)
    body = ir.Block.of(
        *loop.body.statements,
        ir.Let(wins, is_better),
        yields=(ir.Select(wins, term, best), ir.Select(wins, loop.index, place)),
    )
    start = loop.initial[0], first
    search = replace(loop.range.loop(), body=body, carried=(best, place), initial=start)
    return [search, ir.Let(winner, ir.select(is_found, place, loop.initial[1]))]


def _when_counted(loop: ir.For) -> ir.Expr | None:
    """Whether an iteration has a term. None unless the place is the loop's index."""
    place = loop.body.yields[1]
    if place is loop.index:
        return ir.TRUE
    for each in loop.body.statements:
        if isinstance(each, ir.If) and place in each.results:
            then, otherwise = ir.incoming(each, place)
            is_skipped = ir.is_number(otherwise, place.type.range[-1])
            return each.condition if then is loop.index and is_skipped else None
    return None
