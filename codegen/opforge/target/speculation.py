"""Lets a GPU first try the chain rule without its strong zeros.

A strong zero costs two comparisons and a select, which slows a light backward by a
fifth. But it changes only a product that would be NaN, and that NaN would reach a
store. So a point runs with plain arithmetic, and runs again with the guards if it has
stored a NaN. See Note [Strong zeros].
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loads, stores
from opforge.analysis.cost import block_cost
from opforge.ir.intrinsics import SPECULATIVE

# Past this, the guards are too small a share to be worth compiling the body twice.
_MAX_COST = 200


def speculate(version: ir.Version) -> ir.Version:
    if not _can_speculate(version.body):
        return version

    def expr(value: ir.Expr) -> ir.Expr:
        value = ir.map_operands(value, expr)
        if isinstance(value, ir.Call) and value.builtin in SPECULATIVE:
            return replace(value, builtin=SPECULATIVE[value.builtin])
        return value

    def watch(store: ir.Store) -> list[ir.Statement]:
        is_final = store.buffer.space is not ir.MemorySpace.PRIVATE
        return [replace(store, is_watched=is_final and store.value.type.is_float)]

    body = ir.rewrite_each(ir.Store, ir.map_expressions(version.body, expr), watch)
    shared = [s for s in ir.find(ir.Allocate, *body.statements) if s.home]
    work = ir.Speculate(ir.Block.of(*(s for s in body.statements if s not in shared)))
    return replace(version, body=ir.Block.of(*shared, work))


def _can_speculate(body: ir.Block) -> bool:
    """Whether it has strong zeros, and running a point twice is the same as once."""
    every = ir.subexpressions(*ir.all_expressions(body))
    has_guards = any(isinstance(e, ir.Call) and e.builtin in SPECULATIVE for e in every)
    if not has_guards or block_cost(body, trip_count=1) > _MAX_COST:
        return False
    # A point fills its shared memory before it reads it.
    read = {load.buffer for load in loads(*body.statements)}
    reread = {each.root for each in read if each.space is ir.MemorySpace.GLOBAL}
    return not any(
        s.combine or s.buffer.root in reread for s in stores(*body.statements)
    )
