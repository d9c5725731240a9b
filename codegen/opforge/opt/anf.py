"""Converts floats to A-normal form, in which each operation has a variable, and back.

y = exp(a * b)    <->    a_times_b_part = a * b
                         y = exp(a_times_b_part)
"""

from __future__ import annotations

from collections import Counter

from opforge import ir
from opforge.ir.naming import describe
from opforge.opt.cse import number_values

_UNNAMED = "_part"
"""Marks a value that the author gave no name, and any that is named after it."""

_MAX_INLINED = 12


def plain_name(var: ir.Var) -> str:
    return var.name.removesuffix(_UNNAMED)


def bind_unnamed(builder: ir.Builder, value: ir.Expr) -> ir.Expr:
    """A variable that is named after its value, and that may be inlined again."""
    if not ir.operands(value):
        return value
    plain = {var: ir.Var(plain_name(var), var.type) for var in ir.variables(value)}
    return builder.bind(value, describe(ir.with_values(value, plain)) + _UNNAMED)


def flatten(block: ir.Block) -> ir.Block:
    """Binds every float operation to a variable, and numbers the values."""
    builder = ir.Builder()

    def operation(expr: ir.Expr) -> ir.Expr:
        return ir.map_operands(expr, named)

    def named(expr: ir.Expr) -> ir.Expr:
        value = operation(expr)
        return bind_unnamed(builder, value) if value.type.is_float else value

    def steps(inner: ir.Block) -> ir.Block:
        with builder.block() as statements:
            for statement in inner.statements:
                change = operation if isinstance(statement, ir.Let) else named
                builder.emit(ir.map_statement(statement, change, steps))
            yields = tuple(map(named, inner.yields))
        return ir.Block(tuple(statements), yields)

    return number_values(steps(block))


def inline_temporaries(block: ir.Block) -> ir.Block:
    """Substitutes each unnamed value that has one use into it, and names the others."""
    uses = Counter(ir.variables(*ir.all_expressions(block)))
    named: dict[ir.Var, ir.Var] = {}

    def inlined(inner: ir.Block) -> ir.Block:
        waiting: dict[ir.Var, ir.Let] = {}
        moved: set[ir.Statement] = set()

        def expr(value: ir.Expr) -> ir.Expr:
            if isinstance(value, ir.Var) and value in waiting:
                moved.add(waiting[value])
                return waiting[value].value
            if isinstance(value, ir.Var):
                return named.get(value, value)
            return ir.map_operands(value, expr)

        statements = []
        for statement in inner.statements:
            new = ir.map_statement(statement, expr, inlined)
            if isinstance(new, ir.Let) and new.var.name.endswith(_UNNAMED):
                is_short = len(list(ir.subexpressions(new.value))) <= _MAX_INLINED
                old, own = new.var, ir.Var(describe(new.value), new.var.type)
                named[old], new = own, ir.Let(own, new.value)
                if uses[old] == 1 and is_short:
                    waiting[old] = new
            elif isinstance(new, ir.Load) and new.var.name.endswith(_UNNAMED):
                named[new.var] = ir.Var(plain_name(new.var), new.var.type)
                new = ir.map_definitions(new, named.__getitem__)
            statements.append(new)
        yields = tuple(map(expr, inner.yields))
        return ir.Block(tuple(s for s in statements if s not in moved), yields)

    return inlined(block)
