"""Computes what is costly and the same throughout a nest of loops once, ahead of it.

A norm's `rsqrt(var + eps)` often stands in the innermost loop. Expressions are total,
so it can leave the branches around it too, from which a C++ compiler would not take it.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from opforge import ir
from opforge.ir import builtins
from opforge.ir.naming import describe
from opforge.ir.remarks import names, remark


def hoist_from_nests(stage: ir.Stage) -> list[ir.Statement]:
    statements = (new for each in stage.body.statements for new in _hoisted(each))
    return [replace(stage, body=ir.Block.of(*statements))]


def _hoisted(nest: ir.Statement) -> list[ir.Statement]:
    is_parallel = isinstance(nest, ir.For) and nest.order is ir.Order.ANY
    if not is_parallel or len(ir.find(ir.For, nest)) < 2:
        return [nest]
    inner, ahead = ir.definitions(nest).keys(), dict[Hashable, ir.Let]()

    def change(value: ir.Expr) -> ir.Expr:
        cost = value.builtin.cost if isinstance(value, ir.Call) else 0
        is_costly = value.type.is_float and cost >= builtins.DIVIDE.cost
        if not (is_costly and inner.isdisjoint(ir.variables(value))):
            return ir.map_operands(value, change)
        let = ir.Let(ir.Var(describe(value), value.type), value)
        return ahead.setdefault(ir.structural_key(value), let).var

    changed = ir.map_blocks(nest, lambda body: ir.map_expressions(body, change))
    if ahead:
        remark(f"computes {names(let.var for let in ahead.values())} ahead of a nest")
    return [*ahead.values(), changed if ahead else nest]
