"""Rewrites `max` and `min` of many terms as a sum, whose derivative is known.

The whole derivative goes to the first term that attains the extreme:

    peak, winner = the largest x[i] for i in grid(N), and its first i
    result = grad_as(peak, sum(x[i] for i in grid(N) if i == winner))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, sites, stores
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Active
from opforge.transform.autodiff.shadows import Shadows
from opforge.transform.autodiff.tape import Tapes


def lower_to_sums(work: ir.Block, active: Active, tapes: Tapes) -> ir.Block:
    """Leaves an accumulation as it is if the host cannot number its iterations."""

    def lower(block: ir.Block) -> ir.Block:
        statements: list[ir.Statement] = []
        for each in block.statements:
            match each:
                case ir.For(carried=(result, *_), combine=(way, *others)) if (
                    way in builtins.EXTREMES
                    and set(others) <= {ir.WINNER}
                    and result in active
                ):
                    nest = _window_nest(each, tapes)
                    statements += _lower_reduction(nest, lower(nest[-1].body))
                case _:
                    statements.append(ir.map_blocks(each, lower))
        return ir.Block(tuple(statements), block.yields)

    stages = (_lower_accumulation(stage, active, tapes) for stage in work.statements)
    return lower(ir.Block.of(*(each for lowered in stages for each in lowered)))


def _window_nest(loop: ir.For, tapes: Tapes) -> list[ir.For]:
    """A reduction, with its further `for` clauses if none runs over a whole axis.

    Those have few terms, so one search is faster than one for each clause.
    """
    match loop.body.statements[-1:]:
        case [ir.For(carried=loop.body.yields, combine=loop.combine) as inner] if not (
            tapes.is_over_axis(loop) or tapes.is_over_axis(inner)
        ):
            return [loop, *_window_nest(inner, tapes)]
    return [loop]


def _lower_reduction(nest: Sequence[ir.For], body: ir.Block) -> list[ir.Statement]:
    """`body` is that of the innermost loop. An `argmax` has some winners already."""
    (result, *found), (term, *places) = nest[0].carried, body.yields
    known = dict(zip(places, found, strict=True))
    indices, extreme = [loop.index for loop in nest], replace(result)
    added = {i: ir.index(f"winning_{i.name}") for i in indices if i not in known}
    placed = replace(body, yields=(*body.yields, *added))
    ways = *nest[0].combine, *[ir.WINNER] * len(added)
    winning = ir.Var("winning", result.type)
    wins = ir.every(ir.equal(i, added.get(i) or known[i]) for i in indices)
    chosen = rules.or_zeros(wins, replace(body, yields=(term,)), "term")
    return [
        _reduce_over(nest, placed, [extreme, *found, *added.values()], *ways),
        _reduce_over(nest, chosen, [winning], builtins.ADD),
        ir.Let(result, ir.Call(builtins.GRAD_AS, (extreme, winning))),
    ]


def _reduce_over(
    nest: Sequence[ir.For], terms: ir.Block, totals: list[ir.Var], *ways: Builtin
) -> ir.For:
    loop, *inner = nest
    if inner:
        part = _reduce_over(inner, terms, [replace(var) for var in totals], *ways)
        terms = ir.Block((*loop.body.statements[:-1], part), part.carried)
    return ir.reduction(loop.range, terms, totals, *ways)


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
