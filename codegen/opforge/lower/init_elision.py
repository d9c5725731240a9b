"""Elides the stage that gives a tensor its starting value, or leaves it to torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import Site, can_fail, entered, loads, sites, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.dependence import never_meet
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir.remarks import remark
from opforge.lower.definite_init import Coverage
from opforge.opt.slicing import clone_stage

_Replacement: TypeAlias = list[ir.Statement] | None


@dataclass(frozen=True)
class Fill:
    """A stage that sets all of a tensor to one number, or to an argument."""

    buffer: ir.Buffer
    value: ir.Expr | ir.Buffer

    @staticmethod
    def of(stage: ir.Statement) -> Fill | None:
        if not isinstance(stage, ir.Stage):
            return None
        match stage.body.statements:
            case [ir.Store(buffer, element, value, None)]:
                is_plain, fill = Dataflow(stage).is_host(value), Fill(buffer, value)
            case [ir.Load(var, source, read), ir.Store(buffer, element, value, None)]:
                is_plain = value is var and read == element and source.is_read_only
                fill = Fill(buffer, source)
            case _:
                return None
        is_whole = (element, stage.extents) == (stage.indices, buffer.shape)
        return fill if is_plain and is_whole and not buffer.base else None


_Elide: TypeAlias = Callable[[ir.Statement, Fill, ir.Stage], _Replacement]


def delegate_fill(stage: ir.Stage) -> list[ir.Statement]:
    """torch fills or copies a whole tensor at full speed, with nothing to compile."""
    fill = Fill.of(stage)
    if not fill or fill.buffer.role is ir.Role.SCRATCH:
        return [stage]
    buffer, value = fill.buffer, fill.value
    if not isinstance(value, ir.Buffer):
        remark(f"fills {buffer.name}")
        return [ir.Routine("fill", (buffer,), (value,))]
    if (value.shape, value.groups) != (buffer.shape, buffer.groups):
        return [stage]
    remark(f"copies {value.name} into {buffer.name}")
    return [ir.Routine("copy", (buffer, value))]


def fuse_fills(
    body: ir.Block, sizes: frozenset[ir.Var], checked: list[ir.Expr]
) -> ir.Block:
    """Folds a fill into the tensor's next stage, if that writes each element once."""
    ints = SymbolicInts.of(body, sizes, wraps=True)

    def absorb(filling: ir.Statement, fill: Fill, user: ir.Stage) -> _Replacement:
        own = _sites(user, fill.buffer)
        writes = stores(*(site.access for site in own))
        # Where a GPU meets bad data, it leaves a zero or the starting value.
        is_zero = isinstance(fill.value, ir.Const) and fill.value.value == 0
        can_mark = is_zero and all(store.is_safe for store in writes)
        coverage = Coverage(ints, checked, fill.buffer, accumulations=True)
        if (
            isinstance(filling, ir.Stage)
            and len(writes) == len(own)
            and (can_mark or not can_fail(user))
            and never_meet(ints, own)
            and coverage.is_full([user])
        ):
            return [_with_stores(user, fill.buffer, partial(_fold_start, fill.value))]
        return None

    def complete(filling: ir.Statement, fill: Fill, user: ir.Stage) -> _Replacement:
        completed = _filling_skipped_rows(user, fill)
        return absorb(filling, fill, completed) if completed else None

    return _elide_fills(_elide_fills(body, absorb), complete)


def _filling_skipped_rows(stage: ir.Stage, fill: Fill) -> ir.Stage | None:
    """A point that skips its row, as for an ignored target, fills it instead."""
    buffer, value = fill.buffer, fill.value
    site, *others = _sites(stage, buffer)
    at, rows = site.access.subscripts, site.ranges[len(stage.indices) :]
    if others or len(rows) != 1 or site.access.buffer is not buffer:
        return None
    axes = {(r.index, r.stop) for r in site.ranges if ir.is_number(r.start, 0)}
    is_whole = axes == set(zip(at, buffer.shape, strict=True)) and len(axes) == len(at)
    if not is_whole or not isinstance(value, ir.Const):
        return None
    [row] = rows

    def complete(block: ir.Block) -> ir.Block:
        if any(_sites(each, buffer) for each in block.statements):
            return ir.Block(tuple(map(in_branch, block.statements)), block.yields)
        own = ir.Range(replace(row.index), ir.ZERO, row.stop)
        element = tuple(own.index if index is row.index else index for index in at)
        filling = ir.nest([own], ir.Store(buffer, element, value, is_safe=True))
        return ir.Block(block.statements + filling, block.yields)

    def in_branch(each: ir.Statement) -> ir.Statement:
        is_around = isinstance(each, ir.If) and each in site.around
        return ir.map_blocks(each, complete) if is_around else each

    return replace(stage, body=complete(stage.body))


def skip_overwritten_fills(body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    """Skips a fill in a call whose sizes make the next stage write every element."""
    ints = SymbolicInts.of(body, sizes, wraps=True)

    def skip(filling: ir.Statement, fill: Fill, user: ir.Stage) -> _Replacement:
        own = _sites(user, fill.buffer)
        # After a fault, a point must have the starting value at hand.
        spare, read = fill.value, {load.buffer for load in loads(user)}
        if not isinstance(spare, ir.Const | ir.Buffer):
            return None
        count = sum(map(_times_run, own), start=ir.ZERO)
        is_plain = all(_is_plain_store(site.access) for site in own)
        is_plain &= isinstance(spare, ir.Const) or spare in read
        if not (is_plain and Dataflow(user).is_host(count) and never_meet(ints, own)):
            return None
        sparing = _with_stores(user, fill.buffer, lambda s: [replace(s, spare=spare)])
        return [*ir.when(count < ir.product(fill.buffer.shape), filling), sparing]

    return _elide_fills(body, skip)


def _elide_fills(body: ir.Block, elide: _Elide) -> ir.Block:
    """`elide` may give what replaces both a fill and the tensor's next stage."""
    statements = list(body.statements)
    for filling in body.statements:
        match filling:
            case ir.If(then=ir.Block([stage])) | stage:
                fill = Fill.of(stage) if filling in statements else None
        if not fill:
            continue
        later = statements[statements.index(filling) + 1 :]
        user = next((s for s in later if _sites(s, fill.buffer)), None)
        new = elide(filling, fill, user) if isinstance(user, ir.Stage) else None
        if isinstance(user, ir.If) and isinstance(fill.value, ir.Const):
            new = _elide_in_branch(filling, user, elide)
        if user and new:
            place = statements.index(user)
            statements[place : place + 1] = new
            statements.remove(filling)
    return ir.Block.of(*statements, yields=body.yields)


def _elide_in_branch(filling: ir.Statement, user: ir.If, elide: _Elide) -> _Replacement:
    """Each side gets a copy of the fill, if one of them can then do without it."""
    if not isinstance(filling, ir.Stage):
        return None
    copies = clone_stage(filling), clone_stage(filling)
    a, b = (
        _elide_fills(replace(side, statements=(copy, *side.statements)), elide)
        for copy, side in zip(copies, ir.blocks(user), strict=True)
    )
    is_elided = (a.statements[0], b.statements[0]) != copies
    return [replace(user, then=a, otherwise=b)] if is_elided else None


def _sites(statement: ir.Statement, root: ir.Buffer) -> list[Site]:
    return [site for site in sites(statement) if site.access.buffer.root is root]


def _is_plain_store(access: ir.Access) -> bool:
    is_safe = isinstance(access, ir.Store) and access.is_safe and not access.combine
    return is_safe and not access.buffer.base


def _times_run(site: Site) -> ir.Expr:
    branches = (step for step in site.path if isinstance(step.statement, ir.If))
    runs = ir.every(c for step in branches for c in entered(step.statement, step.side))
    return ir.select(runs, ir.product(map(ir.trip_count, site.ranges)), ir.ZERO)


def _with_stores(
    stage: ir.Stage, buffer: ir.Buffer, change: Callable[[ir.Store], list[ir.Statement]]
) -> ir.Stage:
    def own(store: ir.Store) -> list[ir.Statement]:
        return change(store) if store.buffer is buffer else [store]

    return replace(stage, body=ir.rewrite_each(ir.Store, stage.body, own))


def _fold_start(start: ir.Expr | ir.Buffer, store: ir.Store) -> list[ir.Statement]:
    if not store.combine:
        return [store]
    read = [ir.Load.of(start, store.subscripts)] if isinstance(start, ir.Buffer) else []
    first = read[0].var if isinstance(start, ir.Buffer) else start
    total = ir.call(store.combine, first, store.value)
    return [*read, replace(store, value=total, combine=None)]
