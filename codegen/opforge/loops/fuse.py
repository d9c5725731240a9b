"""Loop fusion: computes a row's independent reductions in one loop.

Each loop waits for memory once, so a loop that fetches for two halves the waits. Every
reduction keeps its own order, and so its bits.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.ir.equality import structural_key


def group_reductions(stage: ir.Stage, host: ir.Block) -> ir.Stage:
    """Moves each reduction up behind an earlier one of its length that it can join."""
    lets = (s for s in ir.walk(host) if isinstance(s, ir.Let))
    values: dict[ir.Expr, ir.Expr] = {let.var: let.value for let in lets}
    done: list[ir.Statement] = []
    for statement in stage.body.statements:
        place = len(done)
        if isinstance(statement, ir.For) and statement.combine:
            whole = _at_full_length(statement, values.get(statement.stop))
            if (partner := _partner(done, whole)) is not None:
                statement, place = whole, partner + 1
        done.insert(place, statement)
    return replace(stage, body=ir.Block(tuple(done)))


def fuse_vector_loops(body: ir.Block) -> ir.Block:
    """Joins the vector loops of a version, once their reductions are lowered."""
    done: list[ir.Statement] = []
    for statement in body.statements:
        if not isinstance(statement, ir.For) or statement.order is not ir.Order.LANES:
            done.append(ir.map_blocks(statement, fuse_vector_loops))
        elif (partner := _partner(done, statement)) is None:
            done.append(statement)
        else:
            done[partner] = _fuse(done[partner], statement)
    return ir.Block(tuple(done), body.yields)


def _partner(before: list[ir.Statement], loop: ir.For) -> int | None:
    """The place of a loop like this one, from which on nothing bears on it."""
    if not _only_reads(loop):
        return None
    needs = set(ir.free_variables(ir.Block((loop,))))
    for place, other in reversed(list(enumerate(before))):
        if not _only_reads(other) or not needs.isdisjoint(ir.defined(other)):
            break
        if isinstance(other, ir.For) and _range(other) == _range(loop):
            return place
    return None


def _only_reads(statement: ir.Statement) -> bool:
    return not any(isinstance(s, ir.Store | ir.Check) for s in ir.within(statement))


def _range(loop: ir.For) -> tuple[object, ...]:
    return loop.order, structural_key(loop.start), structural_key(loop.stop)


def _at_full_length(loop: ir.For, end: ir.Expr | None) -> ir.For:
    """A reduction that may be left without iterations skips its terms instead."""
    match end:
        case ir.Select(runs, stop, none) if structural_key(none) == structural_key(
            loop.start
        ):
            term = ir.Var("term", loop.carried[0].type)
            chosen = ir.If(runs, loop.body, ir.Block((), loop.initial), (term,))
            return replace(loop, stop=stop, body=ir.Block((chosen,), (term,)))
    return loop


def _fuse(first: ir.Statement, second: ir.For) -> ir.For:
    assert isinstance(first, ir.For)
    own, other = first.body, ir.substitute(second.body, {second.index: first.index})
    return replace(
        first,
        body=ir.Block(own.statements + other.statements, own.yields + other.yields),
        carried=first.carried + second.carried,
        initial=first.initial + second.initial,
    )
