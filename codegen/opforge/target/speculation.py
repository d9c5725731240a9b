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

    def watch(s: ir.Statement) -> list[ir.Statement]:
        if isinstance(s, ir.Store) and s.value.type.is_float:
            return [replace(s, is_watched=True)]
        return [s]

    changed = ir.rewrite(ir.map_expressions(version.body, expr), watch).statements
    allocations = (s for s in changed if isinstance(s, ir.Allocate))
    work = ir.Block(tuple(s for s in changed if not isinstance(s, ir.Allocate)))
    return replace(version, body=ir.Block((*allocations, ir.Speculate(work))))


def _can_speculate(body: ir.Block) -> bool:
    """Whether it has strong zeros, and running a point twice is the same as once."""
    every = ir.subexpressions(*ir.all_expressions(body))
    has_guards = any(isinstance(e, ir.Call) and e.builtin in SPECULATIVE for e in every)
    if not has_guards or block_cost(body, trip_count=1) > _MAX_COST:
        return False
    # A point fills its shared memory before it reads it.
    read = {
        load.buffer.root
        for load in loads(*body.statements)
        if load.buffer.space is ir.MemorySpace.GLOBAL
    }
    return not any(
        store.combine or store.buffer.root in read for store in stores(*body.statements)
    )
