"""Loop fusion: runs the bodies of two loops in one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from opforge import ir


def fuse(first: ir.For, second: ir.For) -> ir.For:
    """For independent loops of one kind, over one range. It carries what both do."""
    own, other = first.body, ir.substitute(second.body, {second.index: first.index})
    return replace(
        first,
        body=ir.Block(own.statements + other.statements, own.yields + other.yields),
        carried=first.carried + second.carried,
        initial=first.initial + second.initial,
        combine=first.combine + second.combine,
    )


def has_same_range(a: ir.For, b: ir.For) -> bool:
    ends = (a.start, b.start), (a.stop, b.stop)
    return all(ir.structural_key(x) == ir.structural_key(y) for x, y in ends)


def fuse_launches(stages: Sequence[ir.Stage]) -> list[ir.Stage]:
    """Independent stages of one axis each, as one that is as long as the longest."""
    if len(stages) < 2:
        return list(stages)
    entry = ir.index("entry")
    statements: list[ir.Statement] = []
    for stage in stages:
        body = ir.substitute(stage.body, {stage.indices[0]: entry})
        statements += ir.when(entry < stage.extents[0], *body.statements)
    longest = reduce(ir.maximum, (stage.extents[0] for stage in stages))
    return [ir.Stage((entry,), (longest,), ir.Block.of(*statements))]


def fuse_reductions(host: ir.Block) -> ir.Block:
    """Computes independent reductions over one range, such as two moments, together.

    Each loop waits for memory once, so a loop that fetches for two halves the waits.
    """
    lets = ir.find(ir.Let, *host.statements)
    values: dict[ir.Expr, ir.Expr] = {let.var: let.value for let in lets}

    def visit(block: ir.Block) -> ir.Block:
        done: list[ir.Statement] = []
        for each in block.statements:
            if not isinstance(each, ir.For) or not (
                _join(done, each) or _join(done, _unmasked(each, values.get(each.stop)))
            ):
                done.append(each)
        return ir.Block.of(
            *(ir.map_blocks(s, visit) for s in done), yields=block.yields
        )

    return visit(host)


def _join(before: list[ir.Statement], loop: ir.For) -> bool:
    """Fuses a reduction into an earlier one, if nothing from there on bears on it."""
    if not loop.combine or ir.contains(ir.Effect, loop):
        return False
    needs = set(ir.free_variables(loop))
    for place, other in reversed(list(enumerate(before))):
        if ir.contains(ir.Effect, other) or not needs.isdisjoint(ir.defined(other)):
            break
        if isinstance(other, ir.For) and other.combine and has_same_range(other, loop):
            before[place] = fuse(other, loop)
            return True
    return False


def _unmasked(loop: ir.For, end: ir.Expr | None) -> ir.For:
    """A reduction that may be left without iterations skips its terms instead."""
    match end:
        case ir.Select(runs, stop, none) if has_same_range(
            replace(loop, start=none), loop
        ):
            terms = tuple(ir.Var("term", total.type) for total in loop.carried)
            chosen = ir.If(runs, loop.body, ir.Block((), loop.initial), terms)
            return replace(loop, stop=stop, body=ir.Block((chosen,), terms))
    return loop
