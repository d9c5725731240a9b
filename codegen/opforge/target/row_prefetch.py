"""Keeps memory busy while a point works on a row that it already has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loads
from opforge.ir.builtins import Target
from opforge.ir.lanes import is_ramp, is_vector_loop
from opforge.opt.slicing import clone

# A CPU's cache would lose a longer row again before its turn.
_LONGEST = 1 << 16


def prefetch_next_rows(stage: ir.Stage, target: Target) -> list[ir.Statement]:
    """Requests each argument's next row at one load of the current one.

    A CPU does so at the last, which hits the cache and leaves memory idle. A GPU's team
    is through a row so soon that it asks at the first. The next row is that of a loop
    around the row loops, or on a CPU, also that of the next point.
    """
    schedule = stage.schedule
    assert schedule
    length = schedule.inner_length * (ir.ONE if schedule.private else schedule.repeats)

    def change(version: ir.Version) -> ir.Version:
        if version.kind is not ir.VersionKind.ROWS:
            return version
        statements, host = version.body.statements, ir.Builder()
        loops = (s for s in statements if isinstance(s, ir.For))
        stops = {s.index: s.stop for s in loops if s.order is ir.Order.SEQUENTIAL}
        if target is Target.SIMD:
            if not _rereads(version):
                return version
            stops |= zip(version.indices, version.extents, strict=True)
        candidates = _row_loads(*statements)
        after = _requests(candidates[:: 1 if target is Target.SIMD else -1], stops)
        if after and target is Target.SIMD:
            fits = host.bind(length < _LONGEST, "fits_cache")
            for load, request in after.items():
                stop = ir.select(fits, request.stop, ir.constant(0, request.stop.type))
                after[load] = replace(request, stop=stop)
        body = ir.rewrite(version.body, lambda s: [s, after[s]] if s in after else [s])
        prologue = ir.Block.of(*version.prologue.statements, *host.statements)
        return replace(version, prologue=prologue, body=body)

    return [replace(stage, versions=tuple(map(change, stage.versions)))]


def _rereads(version: ir.Version) -> bool:
    rows = filter(is_vector_loop, ir.find(ir.For, *version.body.statements))
    read = [buffer for loop in rows for buffer in {s.buffer for s in _row_loads(loop)}]
    return len(read) > len(set(read))


def _row_loads(*statements: ir.Statement) -> list[ir.Load]:
    given = (s for s in loads(*statements) if s.buffer.role is ir.Role.ARGUMENT)
    return [load for load in given if any(map(is_ramp, load.subscripts))]


def _requests(
    candidates: list[ir.Load], stops: Mapping[ir.Var, ir.Expr]
) -> dict[ir.Statement, ir.Prefetch]:
    """For the last load of each tensor in the list."""
    last: dict[ir.Buffer, tuple[ir.Statement, ir.Prefetch]] = {}
    for load in candidates:
        for index in (at for at in load.subscripts if isinstance(at, ir.Var)):
            if index in stops:
                request = ir.Prefetch(load.buffer, load.subscripts, index, stops[index])
                last[load.buffer] = load, request
    return dict(last.values())


def prefetch_long_rows(stage: ir.Stage) -> list[ir.Statement]:
    """Where a GPU's team cannot keep its row, it requests all of a chunk at once.

    Otherwise a thread has one load under way in the first loop, and none in the others.
    """
    if not any(version.kept_rows for version in stage.versions):
        return [stage]

    def change(version: ir.Version) -> ir.Version:
        if version.kind is not ir.VersionKind.ROWS or version.kept_rows:
            return version
        first = next(filter(is_vector_loop, ir.find(ir.For, *version.body.statements)))
        inner = ir.definitions(*first.body.statements).keys()
        requests = [
            ir.Prefetch(load.buffer, load.subscripts)
            for load in _row_loads(first)
            if load in first.body.statements and load.where is ir.TRUE
            if len(load.subscripts) > 1 and inner.isdisjoint(ir.free_variables(load))
        ]
        ahead = replace(first, body=ir.Block.of(*requests), carried=(), initial=())
        added = clone(ir.Block.of(ahead)).statements if requests else ()
        body = ir.rewrite_each(
            ir.For,
            version.body,
            lambda s: [*added, s] if s.index is first.index else [s],
        )
        return replace(version, body=body)

    return [replace(stage, versions=tuple(map(change, stage.versions)))]
