"""Turns accumulations and reductions into the arithmetic that they stand for.

`t[i] += x` becomes a load, an addition and a store. A vectorized reduction keeps a
total in each lane, and combines the lanes after its loop.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.ir.builtins import Builtin
from opforge.ir.intrinsics import ACROSS
from opforge.opt.dce import eliminate_dead_code


def lower_reductions(version: ir.Version) -> ir.Version:
    return replace(version, body=eliminate_dead_code(_lower_reductions(version.body)))


def _lower_reductions(block: ir.Block) -> ir.Block:
    statements: list[ir.Statement] = []
    for statement in block.statements:
        match statement:
            case ir.Store(buffer, element, value, combine, is_atomic=False) if combine:
                old = ir.Var(f"old_{buffer.name}", buffer.type)
                statements.append(ir.Load(old, buffer, element, statement.where))
                updated = ir.Call(combine, (old, value))
                statements.append(replace(statement, value=updated, combine=None))
            case ir.For(carried=carried) if statement.combine and _has_lanes(statement):
                own = tuple(ir.Var(f"{var.name}_lanes", var.type) for var in carried)
                across = ir.Builder()
                totals = ir.combine_parts(across, statement, [own], _across_lanes)
                statements.append(_accumulating_loop(replace(statement, carried=own)))
                statements += [*across.statements, *map(ir.Let, carried, totals)]
            case ir.For() if statement.combine:
                statements.append(_accumulating_loop(statement))
            case _:
                statements.append(ir.map_blocks(statement, _lower_reductions))
    return ir.Block(tuple(statements), block.yields)


def _across_lanes(way: Builtin, lanes: ir.Expr) -> ir.Expr:
    return ir.Call(ACROSS[way], (lanes,))


def _continuation(loop: ir.For) -> ir.For | None:
    """The inner reduction that gives a loop its terms, if they may share totals."""
    match loop.body.statements:
        case [*_, ir.For(combine=loop.combine, carried=loop.body.yields) as inner]:
            return None if loop.order is ir.Order.SEQUENTIAL else inner
    return None


def _has_lanes(loop: ir.For) -> bool:
    inner = _continuation(loop)
    return loop.order is ir.Order.LANES or bool(inner and _has_lanes(inner))


def _accumulating_loop(loop: ir.For) -> ir.For:
    """Nested reductions share their accumulators, so lanes are combined only once."""
    if not (inner := _continuation(loop)):
        body = _lower_reductions(ir.as_recurrence(loop).body)
    else:
        before = _lower_reductions(ir.Block(loop.body.statements[:-1])).statements
        shared = _accumulating_loop(replace(inner, initial=loop.carried))
        body = ir.Block.of(*before, shared, yields=inner.carried)
    return replace(loop, body=body, combine=())
