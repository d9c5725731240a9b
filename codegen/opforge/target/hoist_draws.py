"""Moves the random draws of a pointwise body to its top, and merges equal ones.

A CUDA thread runs the body for several neighbouring elements, of which each four share
a block of Philox. The compiler finds that only if no branch or check comes first.
"""

from __future__ import annotations

from collections.abc import Hashable

from opforge import ir
from opforge.ir.philox import PHILOX
from opforge.ir.remarks import remark


def hoist_draws(body: ir.Block) -> ir.Block | None:
    """A draw in a loop depends on the iteration, and stays."""
    own = ir.definitions(*body.statements)
    hoisted: dict[Hashable, ir.Let] = {}
    merged: dict[ir.Var, ir.Expr] = {}

    def take(let: ir.Let) -> list[ir.Statement]:
        is_draw = isinstance(let.value, ir.Call) and let.value.builtin is PHILOX
        if not is_draw or any(var in own for var in ir.variables(let.value)):
            return [let]
        merged[let.var] = hoisted.setdefault(ir.structural_key(let.value), let).var
        return []

    rest = ir.rewrite_each(ir.Let, body, take)
    if not hoisted:
        return None
    remark(
        "random numbers are drawn first, so that neighbouring elements share the work"
    )
    rest = ir.substitute(rest, merged)
    return ir.Block.of(*hoisted.values(), *rest.statements, yields=rest.yields)
