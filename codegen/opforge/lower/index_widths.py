"""Lets a variant with i32 indices use the program of the one with i64 indices.

That is right when the former only widens what it loads, and then does as the latter
does. It halves the work of planning, and the code that is written.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from opforge import ir
from opforge.ir.programs import ShapedKernel, ShapedVariant
from opforge.ir.structure import structure
from opforge.spec.dtypes import DType


def share_programs(kernel: ShapedKernel) -> ShapedKernel:
    by_case = {(v.choices, *v.types.values()): v for v in kernel.variants}
    only_widens = cache(_only_widens)

    def shared(variant: ShapedVariant) -> ShapedVariant:
        for name in (n for n, dtype in variant.types.items() if dtype is DType.i32):
            types = {**variant.types, name: DType.i64}
            wide = by_case.get((variant.choices, *types.values()))
            if wide and only_widens(variant.program.body, wide.program.body, name):
                return replace(variant, program=wide.program)
        return variant

    return replace(kernel, variants=tuple(map(shared, kernel.variants)))


def _only_widens(narrow: ir.Block, wide: ir.Block, variable: str) -> bool:
    a, b = (structure(_with_wide_loads(body, variable)) for body in (narrow, wide))
    return a.outline == b.outline and all(
        x == y or _is_index_tensor(leaf, variable)
        for leaf, x, y in zip(a.leaves, a.details, b.details, strict=True)
    )


def _is_index_tensor(leaf: object, variable: str) -> bool:
    return (
        isinstance(leaf, ir.Buffer) and leaf.element == variable and leaf.is_read_only
    )


def _with_wide_loads(body: ir.Block, variable: str) -> ir.Block:
    """Loads the indices as i64. Any use that needs them narrow is left undefined."""
    loads = ir.find(ir.Load, *body.statements)
    wide = {s.var: ir.index(s.var.name) for s in loads if s.buffer.element == variable}
    copies: dict[ir.Var, ir.Expr] = {v: wide[v] for v in wide if v.type is DType.i64}

    def expr(value: ir.Expr) -> ir.Expr:
        match value:
            case ir.Cast(ir.Var() as loaded, DType.i64) if loaded in wide:
                return wide[loaded]
            case ir.Var():
                return copies.get(value, value)
        return ir.map_operands(value, expr)

    def change(statement: ir.Statement) -> list[ir.Statement]:
        match statement:
            case ir.Load(var) if var in wide:
                return [replace(statement, var=wide[var])]
            case ir.Let(var, ir.Cast(ir.Var() as loaded, DType.i64)) if loaded in wide:
                copies[var] = wide[loaded]
                return []
            case ir.Check(values=values):  # A message reads the same at either width.
                shown = (wide.get(v, v) if isinstance(v, ir.Var) else v for v in values)
                return [replace(statement, values=tuple(shown))]
        return [statement]

    return ir.map_expressions(ir.rewrite(body, change), expr)
