"""Lets a GPU take a row's maximum or minimum with one instruction for each term.

`max` gives the first of equals, which takes three. But lanes meet in no fixed order, so
a row's extreme may already be either zero.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.ir import builtins
from opforge.ir.intrinsics import COMBINERS
from opforge.ir.lanes import is_vector_loop
from opforge.spec.dtypes import DType

_UNORDERED = {
    builtins.reduction_step(way, DType.f32): replace(
        way,
        name=f"either_{way.name}",
        spellings=builtins.spelt(f"of::{COMBINERS[way]}()({{0}}, {{1}})"),
    )
    for way in (builtins.MAX, builtins.MIN)
}


def relax_extremes(version: ir.Version) -> ir.Version:
    def step(total: ir.Expr) -> ir.Expr:
        if isinstance(total, ir.Call) and total.builtin in _UNORDERED:
            return replace(total, builtin=_UNORDERED[total.builtin])
        return total

    def change(loop: ir.For) -> list[ir.Statement]:
        body = replace(loop.body, yields=tuple(map(step, loop.body.yields)))
        return [replace(loop, body=body) if is_vector_loop(loop) else loop]

    return replace(version, body=ir.rewrite_each(ir.For, version.body, change))
