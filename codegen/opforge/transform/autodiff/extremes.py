"""Rewrites a `max` or a `min` that accumulates in a tensor as a sum of the winners.

The whole derivative goes to the first term that attains each element's extreme.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, sites, stores
from opforge.ir import builtins
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Active
from opforge.transform.autodiff.shadows import Shadows
from opforge.transform.autodiff.tape import Tapes


def lower_to_sums(work: ir.Block, active: Active, tapes: Tapes) -> ir.Block:
    """Leaves an accumulation as it is if the host cannot number its iterations."""
    stages = (_lower_accumulation(stage, active, tapes) for stage in work.statements)
    return ir.Block.of(*(each for lowered in stages for each in lowered))


def _lower_accumulation(
    stage: ir.Statement, active: Active, tapes: Tapes
) -> list[ir.Statement]:
    """Keeps a loop nest parallel, if its only store accumulates a `max` or a `min`."""
    match stores(stage):
        case [store] if store.combine in builtins.EXTREMES and _is_repeatable(stage):
            [nest] = (site.loops for site in sites(stage) if site.access is store)
            counts = list(filter(None, map(tapes.trip_count, nest)))
            if store.buffer.root in active and len(counts) == len(nest):
                steps = (r.index - r.start for loop in nest for r in ir.ranges(loop))
                return _add_only_winners(stage, store, ir.linearize(steps, counts))
    return [stage]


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
    stage: ir.Statement, store: ir.Store, rank: ir.Expr
) -> list[ir.Statement]:
    """Finds each element's extreme, then its first winner, and adds only that term.

    `rank` numbers the iterations, in the order that Python would run them.
    """
    target, reached, at = store.buffer.root, store.buffer, store.subscripts
    axes = ir.axes_over(target.shape)
    element = tuple(axis.index for axis in axes)

    def temporary(name: str, dtype: DType) -> tuple[Shadows, ir.Var]:
        own = replace(target, name=f"{target.name}_{name}", element=dtype, type=dtype)
        (made := Shadows()).add(target, ir.declare(own))
        return made, ir.Var(name, dtype)

    def put(buffer: ir.Buffer, value: ir.Expr) -> ir.Store:
        return ir.Store(buffer, element, value, span=store.span)

    def rerun(*instead: ir.Statement) -> tuple[ir.Statement, ...]:
        block = ir.rewrite_each(ir.Store, ir.Block.of(stage), lambda _: instead)
        return block.statements

    extremes, extreme = temporary("extreme", target.type)
    winners, winner = temporary("winner", DType.i64)
    old = ir.Load.of(target, element, "old")
    stays, unclaimed = ir.attains(old.var, extreme), ir.identity(ir.WINNER, DType.i64)
    claim = replace(store, buffer=winners[reached], value=rank, combine=builtins.MIN)
    work = [
        *ir.nest(axes, old, put(extremes[target], old.var)),
        *rerun(replace(store, buffer=extremes[reached])),
        *ir.nest(
            axes,
            old,
            ir.Load(extreme, extremes[target], element),
            put(winners[target], ir.select(stays, ir.integer(-1), unclaimed)),
            put(target, ir.select(stays, old.var, rules.zero(target))),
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
    return [*extremes.declared, *winners.declared, *work]
