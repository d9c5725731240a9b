"""Elides the stage that gives a tensor its starting value, or leaves it to torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from opforge import ir
from opforge.analysis.accesses import (
    Dependence,
    accesses,
    can_fail,
    entered,
    loads,
    sites,
)
from opforge.analysis.dependence import never_meet
from opforge.analysis.symbolic_int import Algebra
from opforge.ir import builder as build
from opforge.ir import index_math as at
from opforge.ir.remarks import remark
from opforge.lower.definite_init import Coverage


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
            case [ir.Store(buffer, element, value, None)] if Dependence(stage).is_host(
                value
            ):
                fill = Fill(buffer, value)
            case [
                ir.Load(var, source, read),
                ir.Store(buffer, element, value, None),
            ] if (
                value is var and read == element and source.is_read_only
            ):
                fill = Fill(buffer, source)
            case _:
                return None
        is_whole = (element, stage.extents) == (stage.indices, buffer.shape)
        return fill if is_whole and not buffer.base else None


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
    algebra, statements = Algebra.of(body, sizes, wraps=True), list(body.statements)
    for stage in body.statements:
        if stage not in statements or not (fill := Fill.of(stage)):
            continue
        later = statements[statements.index(stage) + 1 :]
        user = next((s for s in later if _uses(s, fill.buffer)), None)
        if isinstance(user, ir.Stage) and _can_absorb(algebra, checked, fill, user):
            inner = ir.rewrite(user.body, partial(_fold_start, fill=fill))
            statements[statements.index(user)] = replace(user, body=inner)
            statements.remove(stage)
    return ir.Block(tuple(statements))


def skip_overwritten_fills(body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    """Skips a fill in a call whose sizes make the next stage write every element."""
    statements = list(body.statements)
    for filling in body.statements:
        match list(ir.within(filling)):
            case [ir.Stage() as stage, *_] | [ir.If(then=ir.Block([stage])), *_]:
                fill = Fill.of(stage)
            case _:
                continue
        if not fill or filling not in statements:
            continue
        later = statements[statements.index(filling) + 1 :]
        user = next((s for s in later if _uses(s, fill.buffer)), None)
        if not isinstance(user, ir.Stage) or not _can_stand_in(fill, user):
            continue
        if count := _elements_stored(Algebra.of(body, sizes, wraps=True), fill, user):
            has_gaps = at.less(count, at.product(fill.buffer.shape))
            inner = ir.rewrite(user.body, partial(_with_spare, fill=fill))
            place = statements.index(user)
            statements[place] = replace(user, body=inner)
            statements[place:place] = at.when(has_gaps, filling)
            statements.remove(filling)
    return ir.Block(tuple(statements))


def _can_stand_in(fill: Fill, stage: ir.Stage) -> bool:
    """Whether a stage only stores, and has the starting value at hand for a fault."""
    own = [a for a in accesses(stage) if a.buffer.root is fill.buffer]
    is_read = any(load.buffer is fill.value for load in loads(stage))
    return (is_read or isinstance(fill.value, ir.Const)) and all(
        isinstance(a, ir.Store) and a.is_safe and not a.combine and not a.buffer.base
        for a in own
    )


def _elements_stored(algebra: Algebra, fill: Fill, stage: ir.Stage) -> ir.Expr | None:
    """How many different ones, if the host can tell."""
    every = sites(ir.Block((stage,)))
    own = [site for site in every if site.access.buffer is fill.buffer]
    is_host = Dependence(stage).is_host
    total: ir.Expr = at.ZERO
    for site in own:
        branches = (step for step in site.path if isinstance(step.statement, ir.If))
        runs = at.every(
            c for step in branches for c in entered(step.statement, step.side)
        )
        count = build.select(
            runs, at.product(r.trip_count for r in site.ranges), at.ZERO
        )
        if not is_host(count):
            return None
        total = at.add(total, count)
    return total if never_meet(algebra, own) else None


def _with_spare(statement: ir.Statement, fill: Fill) -> list[ir.Statement]:
    if isinstance(statement, ir.Store) and statement.buffer is fill.buffer:
        assert isinstance(fill.value, ir.Const | ir.Buffer)
        return [replace(statement, spare=fill.value)]
    return [statement]


def _uses(statement: ir.Statement, buffer: ir.Buffer) -> bool:
    return any(a.buffer.root is buffer for a in accesses(statement))


def _can_absorb(
    algebra: Algebra, checked: list[ir.Expr], fill: Fill, stage: ir.Stage
) -> bool:
    # Where a GPU meets bad data, it leaves a zero or the starting value.
    own = [
        site
        for site in sites(ir.Block((stage,)))
        if site.access.buffer.root is fill.buffer
    ]
    is_zero = isinstance(fill.value, ir.Const) and at.is_number(fill.value, 0)
    return (
        all(
            isinstance(store := site.access, ir.Store)
            and (not can_fail(stage) or (is_zero and store.is_safe))
            for site in own
        )
        and never_meet(algebra, own)
        and Coverage(algebra, checked, fill.buffer, accumulations=True).is_full([stage])
    )


def _fold_start(statement: ir.Statement, fill: Fill) -> list[ir.Statement]:
    match statement:
        case ir.Store(buffer, element, value, combine) if (
            combine and buffer is fill.buffer
        ):
            first, ahead = fill.value, []
            if isinstance(first, ir.Buffer):
                ahead = [
                    ir.Load(ir.Var(f"{first.name}_value", first.type), first, element)
                ]
                first = ahead[0].var
            total = build.call(combine, first, value)
            return [*ahead, replace(statement, value=total, combine=None)]
    return [statement]
