"""Register tiles, for the stencils and contractions that arithmetic limits, not memory.

A tile is a further version of a stage, in which a few points along a second axis run
side by side, and share their operands and masks. Each point adds the same terms in the
same order as it would alone. So the bits do not depend on which version runs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import (
    accesses,
    can_fail,
    has_loop,
    loaded_buffers,
    loads,
    sites,
    stored_buffers,
    stores,
)
from opforge.analysis.cost import block_cost
from opforge.analysis.prover import Facts
from opforge.analysis.reuse import VECTOR_LOAD, Reuse, hot_loops
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.analysis.uniformity import Uniformity
from opforge.analysis.vector_axes import stride
from opforge.ir import builtins
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import ACROSS, ANY, FILLS, RAMP, UNIT
from opforge.ir.lanes import is_ramp, is_vector_loop
from opforge.ir.remarks import remark
from opforge.ir.strong_zeros import STRONG_MULTIPLY
from opforge.loops import guards
from opforge.loops.unroll_and_jam import unroll_and_jam
from opforge.opt.code_motion import hoist, is_in_range
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone
from opforge.spec.dtypes import DType

_Values: TypeAlias = dict[ir.Var, ir.Expr]

# Copies of a larger body would take long to compile, and run out of registers.
_MAX_COST = 250
_MAX_JAMMED_COST = 100
# The points of a tile, by the totals that each has.
_POINTS = {1: 4, 2: 2, 3: 2}
# The terms of a row that one of a GPU's threads takes, at most.
_TERMS_OF_THREAD = 32
_LANES_OF_THREAD = 4
_FEW_TAPS = 4
# In a channels-last tensor, this axis has unit stride.
_CHANNEL_AXIS = 1
_IMAGE_RANK = 4


def create_tiles(stage: ir.Stage, target: Target) -> list[ir.Statement]:
    """Puts a tile ahead of each version that gains by one. `jam_tiles` finishes it."""
    if not _is_plain(stage) or (target is Target.CUDA and can_fail(stage)):
        return [stage]
    found = (_tile(stage, version, target) for version in stage.versions[:-1])
    tiles = list(filter(None, found))
    return [replace(stage, versions=(*tiles, *stage.versions))]


def _is_plain(stage: ir.Stage) -> bool:
    """Whether its points are independent, and each runs counted loops over tensors."""
    assert stage.schedule
    return (
        loaded_buffers(stage).isdisjoint(stored_buffers(stage))
        and not (stage.schedule.private or stage.schedule.has_barriers)
        and not stage.schedule.sweeps
        and not any(store.collides or store.is_atomic for store in stores(stage))
        and not any(load.buffer.limit for load in loads(stage))
        and not ir.contains(ir.Loop, stage)
    )


def _tile(stage: ir.Stage, plain: ir.Version, target: Target) -> ir.Version | None:
    if not hot_loops(plain.body) or not _gains(plain, reuse := Reuse(plain)):
        return None
    is_cpu = target is Target.SIMD
    values = _flags(plain.body, reuse) | (_steps(reuse) if is_cpu else {})
    reuse = Reuse(tile := _specialized(plain, values))
    if block_cost(tile.body, trip_count=1) > _MAX_COST or not reuse.loops:
        return None
    ramped = (load for load in reuse.loads if any(map(is_ramp, load.subscripts)))
    if None in (_dense_axis(load, reuse, any_step=not is_cpu) for load in ramped):
        return None

    totals = max(sum(map(reuse.varies, loop.carried)) for loop in reuse.loops)
    axis, shared = reuse.best_axis()
    is_light = all(block_cost(loop.body) <= _MAX_JAMMED_COST for loop in reuse.loops)
    can_jam = is_light and totals in _POINTS
    if is_cpu:
        gains = totals or reuse.has_masks()
        return _jammed(tile, axis if can_jam else None, totals) if gains else None
    if can_jam and shared >= VECTOR_LOAD:
        fills = ir.Call(FILLS, (_threads(stage, plain) // _POINTS[totals],))
        return _jammed(replace(tile, condition=tile.condition & fills), axis, totals)
    if not reuse.has_masks():
        vectors = {load for load in reuse.loads if reuse.varies(load.var)}
        return (
            tile if vectors and vectors == _packet_loads(tile, reuse).keys() else None
        )
    # With few taps in one row, memory is the limit, and lanes move more at a time.
    has_rows = axis is not None and reuse.has_border(plain.indices[axis])
    if plain.axis is None or not (totals or has_rows):
        return None
    tile = _without_lanes(stage, plain.indices[plain.axis], values)
    if not has_rows:
        assert stage.schedule
        has_many = stage.schedule.inner_length > _FEW_TAPS
        tile = replace(tile, condition=tile.condition & has_many)
    return _jammed(tile, axis if can_jam or not totals else None, totals or 1)


def _without_lanes(stage: ir.Stage, dense: ir.Var, values: _Values) -> ir.Version:
    """A GPU's masks take more instructions than a stencil's arithmetic.

    So a thread has one column. Its neighbours have the next, and their loads coalesce.
    """
    assert stage.schedule
    tile, guide = _specialized(stage.versions[-1], values), stage.schedule.guides[-1]
    is_dense = (
        stride(guide.buffer, guide.axes[dense]) < 2 if dense in guide.axes else ir.FALSE
    )
    condition = tile.condition & is_dense & (ir.product(stage.extents) < 2**31)
    body = tile.body
    if not has_loop(stage):  # Then all the taps are under way at once.
        body = ir.rewrite_each(ir.If, body, guards.dissolve)
    return replace(tile, kind=ir.VersionKind.POINTS, body=body, condition=condition)


def _jammed(tile: ir.Version, axis: int | None, totals: int) -> ir.Version:
    if axis is None:
        return tile
    points = _POINTS[totals]
    remark(f"takes {points} values of {tile.indices[axis].name} at once, in registers")
    condition = tile.condition & (tile.extents[axis] > points // 2)
    return replace(tile, condition=condition, jammed_axis=axis, jammed_points=points)


def _gains(plain: ir.Version, reuse: Reuse) -> bool:
    bounds = [end for r in reuse.flow.ranges.values() for end in (r.start, r.stop)]
    return (
        plain.condition is ir.TRUE
        and plain.kind is not ir.VersionKind.POINTS
        and plain.jammed_axis is None
        and (plain.is_regular or plain.kind is ir.VersionKind.ROWS)
        and not (reuse.flow.is_data(*bounds) or any(map(reuse.varies, bounds)))
        and reuse.is_throughout()
        and not reuse.has_lanes_on_taps()
    )


def _threads(stage: ir.Stage, plain: ir.Version) -> ir.Expr:
    """Roughly, those that a GPU gives a version."""
    assert stage.schedule
    points, length = ir.product(plain.extents), stage.schedule.inner_length
    if plain.kind is ir.VersionKind.ROWS:
        return points * (length // _TERMS_OF_THREAD + 1)
    return points // _LANES_OF_THREAD


def _specialized(plain: ir.Version, values: _Values) -> ir.Version:
    """Leaves little under the masks, and puts the tests that lanes share outside."""
    tests = (v if v.type is DType.bool else ir.equal(v, 1) for v in values)
    tile = replace(plain, condition=ir.every(tests), is_tile=True)
    body = guards.flatten_tests(guards.assume(plain.body, values))
    body = ir.rewrite_each(ir.For, body, lambda loop: [guards.sink_additions(loop)])
    varies = Uniformity(body := eliminate_dead_code(body), ()).varies
    body = guards.split_guards(body, varies)

    whole = ir.Stage(tile.indices, tile.extents, body)
    facts = Facts(SymbolicInts.of(ir.Block.of(whole), frozenset(), wraps=False))
    safe = {
        site.access.var
        for site in (() if can_fail(whole) else sites(whole))
        if isinstance(site.access, ir.Load) and not varies(site.access.var)
        if is_in_range(site.access, facts.given(*filterfalse(varies, site.conditions)))
    }

    def unmask(branch: ir.If) -> list[ir.Statement]:
        is_flat = not any(map(ir.blocks, list(ir.within(branch))[1:]))
        is_mask = is_flat and varies(branch.condition)
        return hoist(branch, lambda each: each.var in safe) if is_mask else [branch]

    return replace(tile, body=ir.rewrite_each(ir.If, body, unmask))


def _flags(body: ir.Block, reuse: Reuse) -> _Values:
    """The host's flags without which there is no work, such as `wants_x`."""
    tests = (branch.condition for branch in ir.find(ir.If, *reuse.loops))
    return {
        flag: ir.TRUE
        for flag in dict.fromkeys(tests)
        if isinstance(flag, ir.Var) and reuse.flow.is_host(flag)
        if not hot_loops(guards.assume(body, {flag: ir.FALSE}))
    }


def _steps(reuse: Reuse) -> _Values:
    """The host's integers that must be 1 for lanes to be neighbours: `stride`."""
    ramps = (at for load in reuse.loads for at in load.subscripts if is_ramp(at))
    steps = (ir.operands(ramp)[1] for ramp in ramps)
    return {s: ir.ONE for s in steps if isinstance(s, ir.Var) and reuse.flow.is_host(s)}


def _dense_axis(
    access: ir.Access, reuse: Reuse, *, any_step: bool = False
) -> int | None:
    """The axis along which its lanes are neighbours, if that is often the dense one."""
    rank = len(access.subscripts)
    match [(axis, at) for axis, at in enumerate(access.subscripts) if reuse.varies(at)]:
        case [(axis, ir.Call(builtin, (_, step)))] if builtin is RAMP:
            is_channel = axis == _CHANNEL_AXIS and rank >= _IMAGE_RANK
            is_dense = axis == rank - 1 or is_channel
            return axis if is_dense and (any_step or ir.is_number(step, 1)) else None
    return None


def jam_tiles(stage: ir.Stage, target: Target) -> list[ir.Statement]:
    """Once they are predicated, so that the copies share their masks."""
    carrying = (loop for loop in ir.find(ir.For, stage) if loop.carried)
    only_adds = all(set(loop.combine) == {builtins.ADD} for loop in carrying)

    def finish(tile: ir.Version) -> ir.Version:
        find = _unit_accesses if target is Target.SIMD else _packet_loads
        body = _with_unit_strides(tile.body, find(tile, Reuse(tile)))
        host = list(tile.prologue.statements)
        if (axis := tile.jammed_axis) is not None:
            index, count = tile.indices[axis], tile.jammed_points
            stop = ir.Var(f"{index.name}_count", index.type)
            host.append(ir.Let(stop, ir.cast(tile.extents[axis], index.type)))
            whole = ir.Range(index, ir.constant(0, index.type), stop)
            body = unroll_and_jam(body, whole, count, repeats_last=True)
        body = _speculating(body, has_lanes=bool(tile.vectors)) if only_adds else body
        vectors = frozenset(Uniformity(body, ()).variables)
        return replace(tile, prologue=ir.Block.of(*host), body=body, vectors=vectors)

    versions = tuple(finish(v) if v.is_tile else v for v in stage.versions)
    return [replace(stage, versions=versions)]


def _unit_accesses(tile: ir.Version, reuse: Reuse) -> dict[ir.Access, int]:
    """For a CPU: the operands' loads, and the accesses to results laid out alike."""
    every = ((s, _dense_axis(s, reuse)) for s in accesses(*tile.body.statements))
    axes = {each: axis for each, axis in every if axis is not None}
    is_last = {each: axis == len(each.subscripts) - 1 for each, axis in axes.items()}
    has_rows = all(is_last.get(load, True) for load in reuse.loads)
    written = stored_buffers(*tile.body.statements)
    return {
        each: axis
        for each, axis in axes.items()
        if each in reuse.loads or (each.buffer in written and is_last[each] == has_rows)
    }


def _packet_loads(tile: ir.Version, reuse: Reuse) -> dict[ir.Access, int]:
    """For a GPU: those without a mask, whose subscript is the lanes' own axis."""
    own = [s.index for s in ir.find(ir.For, *tile.body.statements) if is_vector_loop(s)]
    return {
        load: axis
        for load in (reuse.loads if tile.kind is ir.VersionKind.AXIS else ())
        if (axis := _dense_axis(load, reuse)) is not None
        if ir.operands(load.subscripts[axis])[0] in own and not reuse.varies(load.where)
    }


def _with_unit_strides(body: ir.Block, axes: Mapping[ir.Access, int]) -> ir.Block:
    def mark(each: ir.Statement) -> list[ir.Statement]:
        if not isinstance(each, ir.Access) or each not in axes:
            return [each]
        subscripts, axis = list(each.subscripts), axes[each]
        subscripts[axis] = ir.Call(UNIT, ir.operands(subscripts[axis])[:1])
        return [replace(each, subscripts=tuple(subscripts))]

    return ir.rewrite(body, mark)


def _speculating(block: ir.Block, *, has_lanes: bool) -> ir.Block:
    """Sums plain products first, and strong ones only if that gives a NaN.

    They differ otherwise in the sign of a zero, which a sum loses.
    """

    def plain(expr: ir.Expr) -> ir.Expr:
        expr = ir.map_operands(expr, plain)
        if isinstance(expr, ir.Call) and expr.builtin is STRONG_MULTIPLY:
            return replace(expr, builtin=builtins.MULTIPLY)
        return expr

    def change(each: ir.Statement) -> list[ir.Statement]:
        whole = ir.Block.of(each, yields=ir.defined(each))
        every = ir.subexpressions(*ir.all_expressions(whole))
        called = {expr.builtin for expr in every if isinstance(expr, ir.Call)}
        is_sum = isinstance(each, ir.For) and each.carried and not stores(each)
        # The threads of a team must meet the same number of times.
        if not (
            is_sum and STRONG_MULTIPLY in called and called.isdisjoint(ACROSS.values())
        ):
            return [ir.map_blocks(each, partial(_speculating, has_lanes=has_lanes))]
        tried = clone(ir.map_expressions(whole, plain))
        floats = (total for total in tried.yields if total.type.is_float)
        has_nan = ir.disjunction(ir.call(builtins.IS_NAN, total) for total in floats)
        kept = ir.Block((), tried.yields)
        has_nan = ir.Call(ANY, (has_nan,)) if has_lanes else has_nan
        again = ir.If(has_nan, clone(whole), kept, ir.defined(each))
        return [*tried.statements, again]

    statements = (new for each in block.statements for new in change(each))
    return ir.Block.of(*statements, yields=block.yields)
