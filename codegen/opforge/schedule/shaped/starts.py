"""Spares the pass that gives a tensor its starting value, or leaves it to torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from opforge.lang import builder as build
from opforge.lang import ir
from opforge.schedule.shaped.algebra import Algebra
from opforge.schedule.shaped.coverage import Coverage
from opforge.schedule.shaped.indices import is_number
from opforge.schedule.shaped.overlap import never_meet
from opforge.schedule.shaped.sites import (
    Dependence,
    accesses,
    can_fail,
    sites,
)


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
            case [ir.Store(buffer, cell, value, None)] if Dependence(stage).is_host(
                value
            ):
                fill = Fill(buffer, value)
            case [ir.Load(var, source, read), ir.Store(buffer, cell, value, None)] if (
                value is var and read == cell and source.role is ir.Role.ARGUMENT
            ):
                fill = Fill(buffer, source)
            case _:
                return None
        is_whole = (cell, stage.extents) == (stage.indices, buffer.shape)
        return fill if is_whole and not buffer.base else None


def by_torch(stage: ir.Stage) -> list[ir.Statement]:
    """torch fills or copies a whole tensor at full speed, with nothing to compile."""
    fill = Fill.of(stage)
    if not fill or fill.buffer.role is ir.Role.SCRATCH:
        return [stage]
    buffer, value = fill.buffer, fill.value
    if not isinstance(value, ir.Buffer):
        return [ir.Routine("fill", (buffer,), (value,))]
    is_alike = (value.shape, value.groups) == (buffer.shape, buffer.groups)
    return [ir.Routine("copy", (buffer, value)) if is_alike else stage]


def fused(body: ir.Block, sizes: frozenset[ir.Var], checked: list[ir.Expr]) -> ir.Block:
    """Folds a fill into the tensor's next stage, if that writes each cell once."""
    algebra, statements = Algebra.of(body, sizes, wraps=True), list(body.statements)
    for stage in body.statements:
        if stage not in statements or not (fill := Fill.of(stage)):
            continue
        later = statements[statements.index(stage) + 1 :]
        user = next((s for s in later if _uses(s, fill.buffer)), None)
        if isinstance(user, ir.Stage) and _can_absorb(algebra, checked, fill, user):
            inner = ir.rewrite(user.body, partial(_started, fill=fill))
            statements[statements.index(user)] = replace(user, body=inner)
            statements.remove(stage)
    return ir.Block(tuple(statements))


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
    is_zero = isinstance(fill.value, ir.Const) and is_number(fill.value, 0)
    return (
        all(
            isinstance(store := site.access, ir.Store)
            and (not can_fail(stage) or (is_zero and store.is_safe))
            for site in own
        )
        and never_meet(algebra, own)
        and Coverage(algebra, checked, fill.buffer, accumulations=True).is_full([stage])
    )


def _started(statement: ir.Statement, fill: Fill) -> list[ir.Statement]:
    match statement:
        case ir.Store(buffer, cell, value, combine) if (
            combine and buffer is fill.buffer
        ):
            first, ahead = fill.value, []
            if isinstance(first, ir.Buffer):
                ahead = [
                    ir.Load(ir.Var(f"{first.name}_value", first.type), first, cell)
                ]
                first = ahead[0].var
            total = build.call(combine, first, value)
            return [*ahead, replace(statement, value=total, combine=None)]
    return [statement]
