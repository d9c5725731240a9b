"""Dead code elimination: removes what no result, store or check depends on."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress

from opforge import ir
from opforge.ir import builder as build


def eliminate_dead_code(block: ir.Block) -> ir.Block:
    return _propagate_copies(_block(block, [True] * len(block.yields), set()))


def _propagate_copies(block: ir.Block) -> ir.Block:
    """Drops the variables that only rename a value, which would clutter the output."""
    copies: dict[ir.Var, ir.Expr] = {}

    def expr(value: ir.Expr) -> ir.Expr:
        if type(value) is ir.Var:
            return copies.get(value, value)
        return ir.map_operands(value, expr)

    def visit(inner: ir.Block) -> ir.Block:
        statements = []
        for statement in inner.statements:
            may_change = copies or ir.blocks(statement)
            changed = (
                ir.map_statement(statement, expr, visit) if may_change else statement
            )
            if type(changed) is ir.Let and type(changed.value) is ir.Var:
                copies[changed.var] = changed.value
            else:
                statements.append(changed)
        return ir.Block(tuple(statements), tuple(map(expr, inner.yields)))

    return visit(block)


def _block(block: ir.Block, keep: list[bool], live: set[ir.Var]) -> ir.Block:
    """Keeps the flagged yields, and adds to `live` the variables that remain read."""
    yields = tuple(compress(block.yields, keep))
    live.update(ir.variables(*yields))
    kept: list[ir.Statement] = []
    for statement in reversed(block.statements):
        for pruned in _statement(statement, live):
            live.update(ir.variables(*ir.expressions(pruned)))
            kept.append(pruned)
    return ir.Block(tuple(reversed(kept)), yields)


def _statement(statement: ir.Statement, live: set[ir.Var]) -> list[ir.Statement]:
    if type(statement) is ir.Let:
        is_read = statement.var in live
        live.discard(statement.var)
        return [statement] if is_read else []
    if isinstance(statement, ir.If):
        return _if(statement, live)
    if isinstance(statement, ir.Loop):
        return _loop(statement, live)
    if isinstance(statement, ir.For):
        return _for(statement, live)
    if isinstance(statement, ir.Stage):
        body = _block(statement.body, [], live)
        return [replace(statement, body=body)] if body.statements else []
    is_read = not live.isdisjoint(ir.defined(statement))
    live.difference_update(ir.defined(statement))
    return [statement] if is_read or isinstance(statement, ir.Effect) else []


def _if(statement: ir.If, live: set[ir.Var]) -> list[ir.Statement]:
    keep = [result in live for result in statement.results]
    results = tuple(compress(statement.results, keep))
    then, otherwise = (_block(side, keep, live) for side in ir.blocks(statement))
    if (
        then.statements
        or otherwise.statements
        or build.cost(*then.yields, *otherwise.yields)
    ):
        return [ir.If(statement.condition, then, otherwise, results)]
    return [
        ir.Let(result, build.select(statement.condition, a, b))
        for result, a, b in zip(results, then.yields, otherwise.yields, strict=True)
    ]


def _loop(loop: ir.Loop, live: set[ir.Var]) -> list[ir.Statement]:
    if not _matters(loop, live):
        return []
    while True:
        keep = [var in live for var in loop.carried]
        body = _block(loop.body, keep, live)
        test = _block(loop.test, [True], live)
        if keep == [var in live for var in loop.carried]:
            break
    carried, initial = compress(loop.carried, keep), compress(loop.initial, keep)
    return [ir.Loop(tuple(carried), tuple(initial), test, body)]


def _for(loop: ir.For, live: set[ir.Var]) -> list[ir.Statement]:
    if not _matters(loop, live):
        return []
    while True:
        keep = [var in live for var in loop.carried]
        body = _block(loop.body, keep, live)
        if keep == [var in live for var in loop.carried]:
            break
    carried = tuple(compress(loop.carried, keep))
    initial = tuple(compress(loop.initial, keep))
    combine = loop.combine if carried else None
    return [replace(loop, body=body, carried=carried, initial=initial, combine=combine)]


def _matters(loop: ir.Loop | ir.For, live: set[ir.Var]) -> bool:
    return not live.isdisjoint(loop.carried) or any(
        isinstance(inner, ir.Effect) for inner in ir.within(loop)
    )
