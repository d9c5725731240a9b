"""Runs lanes along a sequential loop that walks the dense axis.

Such a *sweep* takes a vector of consecutive iterations at a time, so it moves whole
lines of memory, and all the work around its recurrences is parallel. Each lane gets the
values with which its iteration starts in one of two ways:

  - A scan combines the lanes' updates in a fixed tree, as a `Prefix`.
  - Any other loop must round as it does in order. On a GPU the lanes take turns at the
    recurrence alone, as a `Relay`. A CPU would gain nothing from that.

Whether a stage sweeps follows from its loops' lengths and strides, and so does the size
of a GPU's team. See Note [The order of a sum].
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import accesses, stores
from opforge.analysis.cost import block_cost, held_values
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.loop_nests import is_sequential
from opforge.analysis.steps import Steps
from opforge.analysis.vector_axes import stride
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import ACROSS, FIRST_LANE, LAST_LANE
from opforge.ir.remarks import Slowdown, names, remark
from opforge.loops.accumulations import carry_accumulations
from opforge.loops.scans import (
    isolate_scans,
    long_scans,
    map_single_launches,
    split_scan,
)
from opforge.loops.sequence import Anatomy, Cycle, dissect
from opforge.opt.slicing import clone

# A shorter loop would leave most lanes idle.
_SHORT = 16
# The threads that exchange values without shared memory.
_SQUAD = 32
# What a launcher is told of a length that data decides. A guess would follow the batch.
_ASSUMED_LENGTH = 512
# Every thread of a team goes through every turn of a relay. So the team is smaller for
# a costly recurrence, down to the two threads that fill a sector.
_RELAY_TEAMS = {8: 8, 30: 4, 120: 2}
# With more values than this, a vector of each would not fit a thread's registers.
_MANY_VALUES = 16

_IN_ORDER = Slowdown(
    "a scan runs in order, as a range does",
    "keep its state in variables or in an array of static size, and out of subscripts "
    "and inner loops; gather through an index tensor in an earlier grid",
)


def has_recurrences(*code: ir.Statement) -> bool:
    return any(s.carried and is_sequential(s) for s in ir.find(ir.For, *code))


def _is_free(stage: ir.Stage) -> bool:
    """Whether it has a sequential loop, and no strategy has settled how it runs."""
    is_ordered = any(store.collides or store.is_atomic for store in stores(stage))
    return not stage.schedule and not is_ordered and has_recurrences(stage)


def prepare_sequences(host: ir.Block, target: Target) -> ir.Block:
    """Keeps totals in variables, and gives long scans stages of their own."""

    def carry(loop: ir.For) -> list[ir.Statement]:
        if not is_sequential(loop) or not (loop.is_scan or target is Target.CUDA):
            return [loop]
        own, after = carry_accumulations(loop)
        gains = after and (dissect(own) if own.is_scan else _can_sweep(own, target))
        return [own, *after] if gains else [loop]

    def prepare(stage: ir.Stage) -> list[ir.Statement]:
        body = ir.rewrite_each(ir.For, stage.body, carry) if _is_free(stage) else None
        return [replace(stage, body=body) if body else stage]

    host = ir.map_stages(host, prepare)
    return map_single_launches(host, lambda s: isolate_scans(s) if _is_free(s) else [s])


def schedule_sequences(
    host: ir.Block, choose: Callable[[ir.Stage], ir.Schedule], target: Target
) -> ir.Block:
    """`choose` gives the schedule that a stage has without sweeps."""
    scheduled: set[ir.Stage] = set()

    def schedule(stage: ir.Stage) -> list[ir.Statement]:
        if not _is_free(stage):
            return [stage]
        found, splits = _sweeps(stage.body, target), long_scans(stage)
        sweeps = [loop for loop in found if loop.is_scan or not _is_window(stage, loop)]
        scans = (s for s in ir.find(ir.For, stage) if s.is_scan and s.carried)
        if any(not dissect(loop) for loop in scans):
            remark("runs a scan in order", _IN_ORDER if target is Target.CUDA else None)
        if not sweeps and not splits:
            return [stage]
        plain = choose(stage)
        chosen = _with_sweeps(stage, plain, sweeps, target) if sweeps else plain
        scheduled.add(stage := replace(stage, schedule=chosen))
        return [stage]

    host = ir.map_stages(host, schedule)
    return map_single_launches(host, lambda s: split_scan(s) if s in scheduled else [s])


def _sweeps(block: ir.Block, target: Target) -> Iterator[ir.For]:
    for each in block.statements:
        if isinstance(each, ir.For) and not is_sequential(each):
            continue
        if isinstance(each, ir.For) and _can_sweep(each, target):
            yield each
        else:
            yield from (loop for b in ir.blocks(each) for loop in _sweeps(b, target))


def _can_sweep(loop: ir.For, target: Target) -> bool:
    length = ir.trip_count(loop)
    if isinstance(length, ir.Const) and length.value < _SHORT:
        return False
    if not (loop.is_scan or target is Target.CUDA) or not (axes := _dense_axes(loop)):
        return False
    # In `T[L, *N]` the batch comes last, and is hardly ever a single point.
    if not loop.is_scan and all(axis == 0 and b.groups[1:] for b, axis in axes):
        return False
    anatomy = dissect(loop)
    return bool(anatomy and _largest_team(anatomy, target))


def _is_window(stage: ir.Stage, loop: ir.For) -> bool:
    """Whether it walks a few elements near its neighbours', as a pooling does."""
    flow = Dataflow(stage)
    bounds = (flow.definitions[var] for var in flow.sources(loop.start, loop.stop))
    if any(type(s) is ir.Load and s.buffer.role is not ir.Role.SCRATCH for s in bounds):
        return False
    walked = (at for access in accesses(loop) for at in access.subscripts)
    own = (at for at in walked if loop.index in flow.sources(at))
    return not flow.sources(loop.start, *own).isdisjoint(stage.indices)


def _dense_axes(loop: ir.For) -> dict[tuple[ir.Buffer, int], int]:
    """The axes along which it moves most data, with its steps, if all may be dense."""
    steps, flow = Steps(loop), Dataflow(loop)
    found: dict[int, dict[tuple[ir.Buffer, int], int | None]] = {}
    for access in (a for a in accesses(loop) if a.buffer.role is not ir.Role.SCRATCH):
        used = flow.sources(*access.subscripts) & flow.ranges.keys()
        for axis, subscript in enumerate(access.subscripts):
            if loop.index in flow.sources(subscript):
                volume = found.setdefault(len(access.subscripts) + len(used), {})
                volume[access.buffer, axis] = steps.of(subscript)
    most = found[max(found)] if found else {}
    dense = {
        (buffer, axis): step
        for (buffer, axis), step in most.items()
        if step and abs(step) == 1 and all(buffer.groups[axis + 1 :])
    }
    return dense if len(dense) == len(most) else {}


def _relayed(anatomy: Anatomy) -> list[Cycle]:
    return [c for c in anatomy.cycles if not (anatomy.loop.is_scan and c.update)]


def _largest_team(anatomy: Anatomy, target: Target) -> int:
    """Zero if the loop should not sweep."""
    if not (relayed := _relayed(anatomy)):
        return _SQUAD
    cost = max(block_cost(cycle.step) for cycle in relayed)
    teams = (team for limit, team in _RELAY_TEAMS.items() if cost <= limit)
    return next(teams, 0) if target is Target.CUDA else 0


def _with_sweeps(
    stage: ir.Stage, plain: ir.Schedule, sweeps: list[ir.For], target: Target
) -> ir.Schedule:
    flow, inside = Dataflow(stage), ir.definitions(*sweeps)
    anatomies = list(filter(None, map(dissect, sweeps)))
    assumed = ir.integer(_ASSUMED_LENGTH)
    lengths = (ir.trip_count(s) if flow.is_fixed(s.index) else assumed for s in sweeps)
    length = ir.largest(lengths)
    walked = dict.fromkeys(pair for loop in sweeps for pair in _dense_axes(loop))
    takes_rows = ir.every(stride(*pair) < 2 for pair in walked)
    if all(flow.is_fixed(loop.index) for loop in sweeps):
        takes_rows &= length >= _SHORT
    elif not plain.row_loops and not any(loop.is_scan for loop in sweeps):
        # Turns round as the loop does in order, so a guess may decide.
        takes_rows &= plain.inner_length >= _SHORT

    for kind, relays in ("a tree", False), ("turns", True):
        if own := [a.loop.index for a in anatomies if bool(_relayed(a)) == relays]:
            remark(f"lanes along {names(own)}, if dense, hand on values in {kind}")
    team = min(_largest_team(anatomy, target) for anatomy in anatomies)
    is_wide = any(held_values(ir.Block.of(loop)) > _MANY_VALUES for loop in sweeps)
    is_squad = is_wide and team == _SQUAD
    others = plain.row_loops.difference(inside)
    return replace(
        plain,
        row_loops=others | {loop.index for loop in sweeps},
        takes_rows=takes_rows,
        is_shareable=False,
        has_barriers=not plain.is_shareable,
        sweeps=ir.Sweeps(max(team, 8) if is_wide else team, is_wide, is_squad),
        inner_length=length,
        row_stride=ir.ONE,
        repeats=ir.maximum(
            plain.inner_length * plain.repeats // ir.maximum(length, 1), 1
        ),
    )


def lower_sweeps(version: ir.Version) -> ir.Version:
    def change(loop: ir.For) -> list[ir.Statement]:
        if loop.order is not ir.Order.LANES or not loop.carried or loop.combine:
            return [loop]
        in_order = replace(loop, order=ir.Order.SEQUENTIAL)
        anatomy = dissect(in_order)
        assert anatomy
        swept = _sweep(anatomy)
        if not anatomy.ahead and ir.known(anatomy.passes):
            return [*swept.statements, *map(ir.Let, loop.carried, swept.yields)]
        # A loop that will fail runs in order, so that it fails as any other does.
        results = tuple(map(replace, loop.carried))
        failing = clone(ir.Block((in_order,), loop.carried))
        chosen = ir.If(anatomy.passes, swept, failing, results)
        entered = ir.Block((*anatomy.ahead, chosen), results)
        skipped = ir.Block(yields=loop.initial)
        return [ir.If(loop.start < loop.stop, entered, skipped, loop.carried)]

    return replace(version, body=ir.rewrite_each(ir.For, version.body, change))


def _sweep(anatomy: Anatomy) -> ir.Block:
    """The loop, and what it leaves. In its body a carried variable has lanes."""
    loop, body = anatomy.loop, ir.Builder()
    handed = {var: replace(var) for var in loop.carried}
    totals, relayed = dict[ir.Var, ir.Const](), _relayed(anatomy)
    finals: dict[ir.Var, ir.Expr] = {**handed}
    # Lanes rise with the addresses, so a loop that walks down starts at its last lane.
    descends = Steps(loop).direction() < 0
    index = replace(loop.index) if descends else loop.index
    if descends:
        body.emit(ir.Let(loop.index, loop.start + (loop.stop - 1 - index)))
    for each in anatomy.order:
        if not isinstance(each, Cycle):
            body.emit(each)
            continue
        var, update = each.variables[0], None if each in relayed else each.update
        if not update:
            first = tuple(handed[var] for var in each.variables)
            body.emit(ir.Relay(each.variables, first, clone(each.step)))
        elif update.way in ACROSS and not (
            each.is_read or update.scale or update.resets
        ):
            # Each lane keeps a total of its own, as in a reduction.
            totals[var], total = update.identity, ir.Call(
                ACROSS[update.way], (handed[var],)
            )
            finals[var] = ir.Call(update.way, (ir.incoming(loop, var)[0], total))
            body.emit(ir.Let(var, handed[var]))
        else:
            body.statements += update.term.statements + update.factors
            parts = update.identity, update.term.yields[0], update.scale, update.resets
            body.emit(ir.Prefix(var, handed[var], update.way, *parts))

    last = FIRST_LANE if descends else LAST_LANE
    ends = {var: ir.incoming(loop, var) for var in loop.carried}
    yields = (
        new if v in totals else ir.Call(last, (new,)) for v, (_, new) in ends.items()
    )
    swept = replace(
        loop,
        index=index,
        body=ir.Block.of(*body.statements, yields=yields),
        order=ir.Order.LANES,
        carried=tuple(handed.values()),
        initial=tuple(totals.get(var, first) for var, (first, _) in ends.items()),
        sweep=0 if len(totals) == len(handed) else -1 if descends else 1,
    )
    results = [ir.Let(replace(var), value) for var, value in finals.items()]
    return clone(ir.Block.of(swept, *results, yields=(let.var for let in results)))
