"""Loop fusion: runs the bodies of two loops in one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from opforge import ir
from opforge.analysis.value_numbers import ValueNumbers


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


def share_searches(
    statements: list[ir.Statement], first_new: int
) -> list[ir.Statement]:
    """Lets a search for a winner also give the extreme of the same terms.

    Each reduction from `first_new` on is compared with those before it.
    """
    loops = [s for s in statements if isinstance(s, ir.For) and s.combine]
    if not any(ir.WINNER in loop.combine for loop in loops):
        return statements
    numbers, done = ValueNumbers(*statements), statements[:first_new]
    for each in statements[first_new:]:
        if not (isinstance(each, ir.For) and _share(done, each, numbers)):
            done.append(each)
    return done


def _share(before: list[ir.Statement], loop: ir.For, numbers: ValueNumbers) -> bool:
    """Of two searches with the same terms, keeps the one with more values, if any."""
    for place, other in enumerate(before):
        if (
            not isinstance(other, ir.For)
            or ir.WINNER not in other.combine + loop.combine
        ):
            continue
        pairs = list(zip(loop.carried, other.carried, strict=False))
        if not pairs or any(numbers.of(a) != numbers.of(b) for a, b in pairs):
            continue
        if len(loop.carried) <= len(other.carried):
            before += (ir.Let(own, known) for own, known in pairs)
            return True
        # It moves up, and so do its bounds, as copies of the other's.
        known = {numbers.of(var): var for s in before[:place] for var in ir.defined(s)}
        needs, between = set(ir.free_variables(loop)), before[place + 1 :]
        moved = [s for s in (other, *between) if needs.intersection(ir.defined(s))]
        copies = [
            ir.Let(s.var, known[numbers.of(s.var)])
            for s in moved
            if isinstance(s, ir.Let | ir.Load) and numbers.of(s.var) in known
        ]
        if len(copies) == len(moved):
            given = (ir.Let(old, new) for new, old in pairs)
            rest = (s for s in between if s not in moved)
            before[place:] = [*copies, loop, *given, *rest]
            return True
    return False


def fuse_reductions(host: ir.Block) -> ir.Block:
    """Computes independent reductions over one range, such as two moments, together.

    Each loop waits for memory once, so a loop that fetches for two halves the waits.
    """
    lets = ir.find(ir.Let, *host.statements)
    values = {let.var: let.value for let in lets}

    def visit(block: ir.Block) -> ir.Block:
        done: list[ir.Statement] = []
        for each in block.statements:
            if not isinstance(each, ir.For) or not (
                _join(done, each) or _join(done, _unmasked(each, values))
            ):
                done.append(each)
        return ir.Block.of(
            *(ir.map_blocks(s, visit) for s in done), yields=block.yields
        )

    return visit(host)


def _join(before: list[ir.Statement], loop: ir.For) -> bool:
    """Fuses a reduction into an earlier one, if nothing from there on bears on it.

    That is the first to load the same elements, or else the nearest.
    """
    if not loop.combine or ir.contains(ir.Effect, loop):
        return False
    needs, found, is_fenced = set(ir.free_variables(loop)), None, False
    for place, other in reversed(list(enumerate(before))):
        if not needs.isdisjoint(ir.defined(other)):
            break
        if ir.contains(ir.Effect, other):
            is_fenced = True
        elif (
            isinstance(other, ir.For) and other.combine and has_same_range(other, loop)
        ):
            is_nearest = not (found or is_fenced)
            if is_nearest or _loads_all(other, before[place + 1 :], loop):
                found = place, other
    if found:
        before[found[0]] = fuse(found[1], loop)
    return bool(found)


def _loads_all(first: ir.For, between: list[ir.Statement], second: ir.For) -> bool:
    """Then the second needs none of the checks between them, and none of the stores."""
    numbers = ValueNumbers(first, *between, second)
    certain = (s.var for s in first.body.statements if isinstance(s, ir.Load))
    wanted = numbers.all(load.var for load in ir.find(ir.Load, second))
    return bool(wanted) and set(wanted) <= set(numbers.all(certain))


def masked_range(
    loop: ir.For, values: Mapping[ir.Var, ir.Expr]
) -> tuple[ir.Expr | None, ir.Expr]:
    """For `range(N if wanted else 0)`, that is `wanted` and `N`."""
    match values.get(loop.stop) if isinstance(loop.stop, ir.Var) else None:
        case ir.Select(runs, stop, none) if has_same_range(
            replace(loop, start=none), loop
        ):
            return runs, stop
    return None, loop.stop


def _unmasked(loop: ir.For, values: Mapping[ir.Var, ir.Expr]) -> ir.For:
    """A reduction that may be left without iterations skips its terms instead."""
    runs, stop = masked_range(loop, values)
    if not runs:
        return loop
    terms = tuple(ir.Var("term", total.type) for total in loop.carried)
    chosen = ir.If(runs, loop.body, ir.Block((), loop.initial), terms)
    return replace(loop, stop=stop, body=ir.Block((chosen,), terms))
