"""Keeps a row on the chip, between the loops of a point that pass over it.

    for n in grid(N) reducing(+, mass):          for n in grid(N) reducing(+, mass):
        yield exp(x[n] - peak)                       kept[n] = exp(x[n] - peak)
                                           ->        yield kept[n]
    for n in grid(N):                            for n in grid(N):
        y[n] = exp(x[n] - peak) / mass               y[n] = kept[n] / mass

Row loops over one range give each thread the same indices, so `kept` is private: a CPU
has it on the stack, and a GPU in registers. A GPU keeps the loads too, and makes them
in a loop of their own, so that all are under way at once.

This is a further version of the stage, for rows that fit and are not cut into chunks.
It deals out the lanes as the version with rows does, and gives the same bits.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import can_fail, loaded_buffers, loads
from opforge.analysis.cost import block_cost
from opforge.analysis.dataflow import Dataflow
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import CAN_KEEP
from opforge.ir.lanes import is_vector_loop
from opforge.ir.remarks import names, remark
from opforge.loops.fuse import has_same_range, masked_range
from opforge.loops.materialize import WORTH_STORING
from opforge.opt.anf import flatten, inline_temporaries
from opforge.opt.licm import hoist_uniform_code
from opforge.opt.reuse import reuse_across_loops
from opforge.opt.slicing import clone

# By `_weight`. On a GPU, each unit takes up to 16 registers of a thread.
_MAX_KEPT = {Target.SIMD: 4, Target.CUDA: 5}
# Past this, a further version would cost more in compiling than it saves in running.
_MAX_COST = 400


def rereads_rows(stage: ir.Stage) -> bool:
    schedule = stage.schedule
    if not schedule or schedule.has_barriers or schedule.private or schedule.sweeps:
        return False
    rows = [s for s in ir.find(ir.For, stage) if s.index in schedule.row_loops]
    read = [root for loop in rows for root in loaded_buffers(loop)]
    return len(read) > len(set(read)) and not can_fail(*rows)


def keep_rows(
    host: ir.Block, unsplit: ir.Block, target: Target, widened: Collection[ir.Buffer]
) -> ir.Block:
    """Gives stages a branch with their `unsplit` body, which becomes the version."""
    values = {let.var: let.value for let in ir.find(ir.Let, *host.statements)}
    wholes = [
        stage
        for stage in filter(rereads_rows, ir.find(ir.Stage, *unsplit.statements))
        if block_cost(stage.body, trip_count=1) <= _MAX_COST
    ]

    def change(stage: ir.Stage) -> list[ir.Statement]:
        found = (whole for whole in wholes if _row_loops(whole) & _row_loops(stage))
        if not (whole := next(found, None)) or not (body := _in_lanes(whole, values)):
            return [stage]
        prologue, body = hoist_uniform_code(body, whole.indices)
        body, kept = _keeping(whole, flatten(body), target, widened)
        if not kept or can_fail(*prologue.statements):
            return [stage]
        listed = names(kept).replace("kept_", "")
        remark(f"keeps {listed} on the chip, for a row that fits", target=target)
        assert stage.schedule
        fits = ir.equal(stage.schedule.chunks, 1) & ir.Call(CAN_KEEP, kept[0].shape)
        rooms = (ir.Allocate(buffer, buffer.shape) for buffer in kept)
        body = ir.Block.of(*rooms, *inline_temporaries(body).statements)
        branch = ir.Block.of(ir.If(fits, body, stage.body, ()))
        return [*prologue.statements, replace(stage, body=branch)]

    return ir.map_stages(host, change)


def version_kept_rows(stage: ir.Stage) -> list[ir.Statement]:
    """Takes that branch out of a stage and of its first versions."""
    match stage.body.statements:
        case [ir.If(fits, ir.Block([ir.Allocate(), *_]) as then, otherwise)]:
            versions = [
                replace(version, body=ir.blocks(version.body.statements[0])[1])
                for version in stage.versions
            ]
            weight = sum(_weight(s.buffer) for s in ir.find(ir.Allocate, stage))
            own = replace(versions[0], body=then, condition=fits, kept_rows=weight)
            return [replace(stage, body=otherwise, versions=(own, *versions))]
    return [stage]


def _row_loops(stage: ir.Stage) -> frozenset[ir.Var]:
    return stage.schedule.row_loops if stage.schedule else frozenset()


def _weight(kept: ir.Buffer) -> int:
    """A tensor's own elements may well be halves."""
    return 1 if isinstance(kept.element, str) or not kept.type.is_float else 2


def _in_lanes(stage: ir.Stage, values: Mapping[ir.Var, ir.Expr]) -> ir.Block | None:
    """A copy of the body with vector loops. None unless all cover one whole axis."""
    rows: list[ir.For] = []

    def change(loop: ir.For) -> list[ir.Statement]:
        if loop.index not in _row_loops(stage):
            return [loop]
        runs, stop = masked_range(loop, values)
        own = tuple(map(replace, loop.carried)) if runs else loop.carried
        rows.append(replace(loop, stop=stop, order=ir.Order.LANES, carried=own))
        if not runs:
            return [rows[-1]]
        sides = ir.Block((rows[-1],), own), ir.Block((), loop.initial)
        return [ir.If(runs, *sides, loop.carried)]

    body, first = ir.rewrite_each(ir.For, stage.body, change), rows[0]
    is_whole = ir.is_number(first.start, 0) and Dataflow(stage).is_host(first.stop)
    is_one_range = all(has_same_range(first, loop) for loop in rows)
    return clone(body) if is_whole and is_one_range else None


def _keeping(
    stage: ir.Stage, body: ir.Block, target: Target, widened: Collection[ir.Buffer]
) -> tuple[ir.Block, list[ir.Buffer]]:
    if target is Target.CUDA:
        body = ir.rewrite_each(ir.For, body, lambda s: [*_fetching(stage, s), s])

    def is_worth_keeping(each: ir.Statement) -> bool:
        if not isinstance(each, ir.Load):
            return block_cost(ir.Block.of(each)) >= WORTH_STORING
        # A CPU finds its loads in the cache.
        return target is Target.CUDA and each.buffer.root not in widened

    def fits(kept: list[ir.Buffer]) -> bool:
        return sum(map(_weight, kept)) <= _MAX_KEPT[target]

    return reuse_across_loops(body, is_worth_keeping, fits)


def _fetching(stage: ir.Stage, loop: ir.For) -> list[ir.Statement]:
    """A loop that only loads the point's own rows. It is dead unless they are kept."""
    inner = ir.definitions(*loop.body.statements).keys()
    own = [
        load
        for load in loads(loop)
        if load in loop.body.statements and inner.isdisjoint(ir.free_variables(load))
        if len(load.subscripts) > 1 or not stage.indices
    ]
    ahead = loop.range.loop(*own, order=loop.order)
    return list(clone(ir.Block.of(ahead)).statements) if is_vector_loop(loop) else []
