"""Rewrites a `max` or a `min` that accumulates in a tensor as a sum of the winners.

The whole derivative goes to the first term that attains each element's extreme.
"""

from __future__ import annotations

from dataclasses import replace
from math import inf

from opforge import ir
from opforge.analysis.accesses import (
    loaded_buffers,
    loads,
    sites,
    stored_buffers,
    stores,
)
from opforge.ir import builtins
from opforge.opt import anf
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Active
from opforge.transform.autodiff.shadows import NO_SLOT, Shadows, map_buffers
from opforge.transform.autodiff.tape import Tapes


def lower_to_sums(
    work: ir.Block, active: Active, tapes: Tapes, copies: dict[ir.Buffer, ir.Buffer]
) -> ir.Block:
    """Leaves an accumulation as it is if the host cannot number its iterations.

    `copies` gets each table of extremes that is exactly what its tensor ends as.
    """
    done: list[ir.Statement] = []
    for at, stage in enumerate(work.statements):
        if not (rank := _rank(stage, active, tapes)):
            done.append(stage)
            continue
        [store] = stores(stage)
        done, before = _set_aside(done, target := store.buffer.root)
        extremes, lowered = _add_only_winners(stage, store, rank, before)
        done += lowered
        is_last = target not in stored_buffers(*work.statements[at + 1 :])
        if is_last and _only_moves_values(work, target):
            copies[extremes] = target
    return anf.flatten(ir.Block.of(*done))


def _rank(stage: ir.Statement, active: Active, tapes: Tapes) -> ir.Expr | None:
    """Numbers the iterations of a nest whose only store accumulates an extreme."""
    match stores(stage):
        case [store] if store.combine in builtins.EXTREMES and _is_repeatable(stage):
            [nest] = (site.loops for site in sites(stage) if site.access is store)
            counts = list(filter(None, map(tapes.trip_count, nest)))
            if store.buffer.root in active and len(counts) == len(nest):
                steps = (r.index - r.start for loop in nest for r in ir.ranges(loop))
                return ir.linearize(steps, counts)
    return None


def _set_aside(
    earlier: list[ir.Statement], target: ir.Buffer
) -> tuple[list[ir.Statement], ir.Buffer | ir.Expr]:
    """Has some statements leave a tensor's values in another, and gives that.

    Nothing then reads the tensor itself, so a backward need not compute it.
    """
    declared = [s for s in ir.find(ir.Declare, *earlier) if s.buffer.root is target]
    if target.role is ir.Role.ARGUMENT:
        return earlier, target
    if target not in stored_buffers(*earlier) and (start := declared[0].start):
        return earlier, start
    before = replace(target, name=f"{target.name}_before", slot=NO_SLOT)
    moved = map_buffers(ir.Block.of(*earlier), lambda b: before if b is target else b)
    return [*moved.statements, *declared], before


def _only_moves_values(work: ir.Block, target: ir.Buffer) -> bool:
    """Whether nothing is rounded on its way into a tensor, whatever the dtype."""
    every = loads(*work.statements)
    given = (load for load in every if load.buffer.is_read_only)
    alike = {load.var for load in given if load.buffer.element == target.element}
    own = [store for store in stores(*work.statements) if store.buffer.root is target]
    declared = (s for s in ir.find(ir.Declare, *work.statements) if s.buffer is target)
    return all(s.combine in (None, *builtins.EXTREMES) for s in own) and all(
        value in alike or (isinstance(value, ir.Const) and abs(value.value) in (0, inf))
        for value in (
            *(s.value for s in own),
            *filter(None, (s.start for s in declared)),
        )
    )


def _is_repeatable(stage: ir.Statement) -> bool:
    """Whether a second run gives the same bits. A schedule may reorder a sum."""
    is_reread = stores(stage)[0].buffer.root in loaded_buffers(stage)
    rounds = any(
        way in (builtins.ADD, builtins.MULTIPLY) and total.type.is_float
        for loop in ir.find(ir.For, stage)
        for way, total in zip(loop.combine, loop.carried, strict=False)
    )
    return not (is_reread or rounds or ir.defined(stage))


def _add_only_winners(
    stage: ir.Statement, store: ir.Store, rank: ir.Expr, before: ir.Buffer | ir.Expr
) -> tuple[ir.Buffer, list[ir.Statement]]:
    """Finds each element's extreme, then its first winner, and adds only that term.

    `rank` numbers the iterations, in the order that Python would run them. The table
    of the extremes is given too.
    """
    target, reached, at = store.buffer.root, store.buffer, store.subscripts
    axes = ir.axes_over(target.shape)
    element = tuple(axis.index for axis in axes)

    def temporary(name: str, dtype: DType) -> tuple[Shadows, ir.Var]:
        own = replace(target, name=f"{target.name}_{name}", element=dtype, type=dtype)
        (made := Shadows()).add(target, ir.declare(replace(own, slot=NO_SLOT)))
        return made, ir.Var(name, dtype)

    def put(buffer: ir.Buffer, value: ir.Expr) -> ir.Store:
        return ir.Store(buffer, element, value, span=store.span)

    def rerun(*instead: ir.Statement) -> tuple[ir.Statement, ...]:
        block = ir.rewrite_each(ir.Store, ir.Block.of(stage), lambda _: instead)
        return block.statements

    extremes, extreme = temporary("extreme", target.type)
    winners, winner = temporary("winner", DType.i64)
    old = ir.Var("old", target.type)
    read = (
        ir.Load(old, before, element)
        if isinstance(before, ir.Buffer)
        else ir.Let(old, before)
    )
    stays, unclaimed = ir.attains(old, extreme), ir.identity(ir.WINNER, DType.i64)
    claim = replace(store, buffer=winners[reached], value=rank, combine=builtins.MIN)
    work = [
        *ir.nest(axes, read, put(extremes[target], old)),
        *rerun(replace(store, buffer=extremes[reached])),
        *ir.nest(
            axes,
            read,
            ir.Load(extreme, extremes[target], element),
            put(winners[target], ir.select(stays, ir.integer(-1), unclaimed)),
            put(target, ir.select(stays, old, rules.zero(target))),
        ),
        *rerun(
            ir.Load(extreme, extremes[reached], at),
            *ir.when(ir.attains(store.value, extreme), claim),
        ),
        *rerun(
            ir.Load(winner, winners[reached], at),
            *ir.when(ir.equal(winner, rank), replace(store, combine=builtins.ADD)),
        ),
    ]
    return extremes[target], [*extremes.declared, *winners.declared, *work]
