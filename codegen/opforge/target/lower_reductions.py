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
            case ir.For(order=ir.Order.LANES, carried=carried) if statement.combine:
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


def _accumulating_loop(loop: ir.For) -> ir.For:
    """Nested reductions share their accumulators, which spares registers."""
    body = ir.as_recurrence(loop).body
    match loop.body.statements:
        case [*before, ir.For(combine=loop.combine) as inner] if (
            inner.carried == loop.body.yields and inner.order is not ir.Order.LANES
        ):
            shared = replace(inner, initial=loop.carried)
            body = ir.Block.of(*before, shared, yields=inner.carried)
    return replace(loop, body=_lower_reductions(body), combine=())
