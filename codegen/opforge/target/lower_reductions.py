"""Turns accumulations and reductions into the arithmetic that they stand for.

`t[i] += x` becomes a load, an addition and a store. A vectorized reduction keeps a
total in each lane, and combines the lanes after its loop.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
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
            case ir.For(
                carried=(total,), order=ir.Order.LANES, combine=combine
            ) if combine:
                own = ir.Var(f"{total.name}_lanes", total.type)
                statements.append(
                    _accumulating_loop(replace(statement, carried=(own,)))
                )
                statements.append(ir.Let(total, ir.Call(ACROSS[combine], (own,))))
            case ir.For(combine=combine) if combine:
                statements.append(_accumulating_loop(statement))
            case _:
                statements.append(ir.map_blocks(statement, _lower_reductions))
    return ir.Block(tuple(statements), block.yields)


def _accumulating_loop(loop: ir.For) -> ir.For:
    """Nested reductions share one accumulator, which spares registers."""
    assert loop.combine
    body = loop.body
    match body.statements:
        case [*before, ir.For(combine=loop.combine) as inner] if (
            inner.carried == body.yields and inner.order is not ir.Order.LANES
        ):
            body = replace(
                body, statements=(*before, replace(inner, initial=loop.carried))
            )
        case _:
            total = ir.Call(loop.combine, (*loop.carried, *body.yields))
            body = replace(body, yields=(total,))
    return replace(loop, body=_lower_reductions(body), combine=None)
