"""Structural equality of expressions. The nodes themselves compare by identity."""

from __future__ import annotations

from collections.abc import Hashable

from opforge import ir


def structural_key(expr: ir.Expr) -> Hashable:
    """A key that is equal for expressions with the same operators and leaves."""
    match expr:
        case ir.Var():
            return expr
        case ir.Call(builtin, operands):
            return builtin, *map(structural_key, operands)
        case ir.Cast(operand, to):
            return to, structural_key(operand)
        case ir.Select():
            return tuple(map(structural_key, ir.operands(expr)))
    return repr(expr)
