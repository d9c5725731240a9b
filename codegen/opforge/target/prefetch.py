"""Inserts prefetches where the hardware would not fetch early enough by itself."""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import accesses, stores
from opforge.ir.intrinsics import CURSOR, DENSE, KEY, OWNER


def prefetch_indexed_rows(version: ir.Version) -> ir.Version:
    """A CPU cannot guess which row an index tensor picks next.

    In `result[ids[e], d] += x[e, d]`, this reads `ids` some iterations ahead, and
    requests that row of `result` and the row of `x` that will be added to it.
    """
    body, loaded = version.body, _loaded_integers(version.body)
    dense = set(filter(_is_dense, accesses(*body.statements)))
    keys = {s: loaded[s] for access in dense for s in access.subscripts if s in loaded}
    if not keys:
        return version
    threads = {
        keys[call.operands[0]]: call.operands[1]
        for call in ir.subexpressions(*ir.all_expressions(body))
        if isinstance(call, ir.Call) and call.builtin is OWNER
        if call.operands[0] in keys
    }
    look_aheads: dict[ir.Statement, ir.LookAhead] = {
        load: ir.LookAhead(
            ir.index(f"later_{load.buffer.name}"),
            load.buffer,
            load.subscripts,
            (load.var, threads[load]) if load in threads else (),
        )
        for load in keys.values()
    }
    written = (s for store in stores(*body.statements) for s in store.subscripts)
    steps = {step for s in written if s in keys for step in keys[s].subscripts}

    def mark_key(s: ir.Expr) -> ir.Expr:
        return ir.Call(KEY, (s, look_aheads[keys[s]].var)) if s in keys else s

    def change(s: ir.Statement) -> list[ir.Statement]:
        if s in look_aheads:
            return [s, look_aheads[s]]
        if not isinstance(s, ir.Access) or s not in dense:
            return [s]
        subscripts = list(map(mark_key, s.subscripts))
        cursors = [axis for axis, each in enumerate(s.subscripts) if each in steps]
        if cursors and isinstance(s, ir.Load) and keys.keys().isdisjoint(s.subscripts):
            # Of several such axes, the last is taken to step fastest.
            subscripts[cursors[-1]] = ir.Call(CURSOR, (subscripts[cursors[-1]],))
        return [replace(s, subscripts=tuple(subscripts))]

    return replace(version, body=ir.rewrite(body, change))


def _is_dense(access: ir.Access) -> bool:
    return any(isinstance(s, ir.Call) and s.builtin is DENSE for s in access.subscripts)


def _loaded_integers(body: ir.Block) -> dict[ir.Expr, ir.Load]:
    """The values that index tensors give, and their casts, each with its load."""
    found: dict[ir.Expr, ir.Load] = {}
    for loop in ir.find(ir.For, *body.statements):
        match loop.body.statements:
            case [ir.Load(var, buffer, [loop.index]) as load, *_] if buffer.limit:
                # What follows a listed position in memory is another thread's.
                if loop.order is ir.Order.SEQUENTIAL:
                    return {var: load}
    for statement in ir.walk(body):
        match statement:
            case ir.Load(var, buffer, [_, *_], ir.TRUE) if buffer.is_read_only:
                if not var.type.is_float:
                    found[var] = statement
            case ir.Let(var, ir.Cast(operand)) if operand in found:
                found[var] = found[operand]
    return found
