"""Lists with a stated length, such as `int[2] stride=[]`, by ATen's rules.

Scalar code sees a tuple of that length. One item stands for all of them, and the
runtime has repeated it before a kernel starts. An empty list gets variants of its own,
as None does, in which the tuple is empty.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from opforge.frontend import syntax
from opforge.frontend.values import Numeric, Value
from opforge.spec.declarations import Op
from opforge.spec.schema import Parameter


def may_be_empty(op: Op, parameter: Parameter) -> bool:
    """Whether that is its default, or the body tests for it, as in `if not stride`."""
    if not parameter.length:
        return False
    spellings = {parameter.name, f"len({parameter.name})"}
    return parameter.default == () or any(
        ast.unparse(operand) in spellings
        for statement in syntax.parse(op.body).statements
        for node in ast.walk(statement)
        for operand in _tested(node)
    )


def _tested(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.If(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test):
            yield test
        case ast.BoolOp(_, operands):
            yield from operands[:-1]
        case ast.Compare(left, ops, rights) if type(ops[0]) not in (ast.Is, ast.IsNot):
            yield from (left, *rights)


def repeated(value: Value, length: int) -> Value:
    """What an op that is called from scalar code gets for a number or a lone item."""
    items = (value,) if isinstance(value, Numeric) else value
    return items * length if isinstance(items, tuple) and len(items) == 1 else value
