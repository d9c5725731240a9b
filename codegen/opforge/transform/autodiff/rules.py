"""The chain rule for one operation, from the slopes in its built-in's record.

A scalar's derivative is its own transpose, so both modes use these.
See Note [Strong zeros].
"""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence
from functools import cache

from opforge import ir
from opforge.frontend.scalar.expressions import OPERATORS
from opforge.ir import builtins
from opforge.ir.strong_zeros import STRONG
from opforge.opt.anf import plain_name
from opforge.opt.cse import simplify

WITH_SLOPE = builtins.Builtin(
    "along",
    3,
    builtins.Domain.FLOATS,
    lambda value, operand, slope: value,
    {},
    slopes=("d", "d * c", None),
)
"""Equals `value`, with `slope` added to its derivative with respect to `operand`."""

_LONGEST_CHAIN = 32


def zero(like: ir.Expr | ir.Buffer) -> ir.Expr:
    return ir.constant(0, like.type)


def derivative_of(var: ir.Var) -> ir.Var:
    return ir.Var(f"d_{plain_name(var)}", var.type)


def detach(value: ir.Expr) -> ir.Expr:
    return ir.Call(builtins.GRAD_AS, (value, zero(value)))


def or_zeros(condition: ir.Expr, block: ir.Block, name: str) -> ir.Block:
    """Yields what a block does, or zeros without running it."""
    results = tuple(ir.Var(name, value.type) for value in block.yields)
    zeros = ir.Block.of(yields=map(zero, results))
    return ir.Block.of(ir.If(condition, block, zeros, results), yields=results)


def chain(operator: builtins.Builtin, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """A product or a quotient in the chain rule, with strong zeros if it needs them."""
    constants = (each.value for each in (a, b) if isinstance(each, ir.Const))
    is_safe = any(0 < abs(value) < math.inf for value in constants)
    return ir.call(operator if is_safe else STRONG[operator], a, b)


def add_up(terms: Sequence[ir.Expr]) -> ir.Expr:
    """The sum of one term or more. A long one is a tree, so that it nests shallowly."""
    if len(terms) > _LONGEST_CHAIN:
        return add_up(terms[: len(terms) // 2]) + add_up(terms[len(terms) // 2 :])
    total = terms[0]
    for term in terms[1:]:
        match term:
            case ir.Call(builtins.NEGATE, (negated,)):
                total -= negated
            case _:
                total += term
    return total


def strip_annotations(block: ir.Block, *, keeps_proxies: bool = False) -> ir.Block:
    """Removes the operations that only state a derivative, such as `grad_as`."""
    dropped = [WITH_SLOPE] if keeps_proxies else [WITH_SLOPE, builtins.GRAD_AS]

    def plain(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Call) and expr.builtin in dropped:
            return plain(expr.operands[0])
        return ir.map_operands(expr, plain)

    return simplify(ir.map_expressions(block, plain))


def differentiable_operands(value: ir.Expr) -> list[int]:
    """The positions of the operands through which a derivative flows."""
    if not value.type.is_float:
        return []
    match value:
        case ir.Call(builtin):
            return [at for at, slope in enumerate(builtin.slopes) if slope]
        case ir.Cast(operand) if operand.type.is_float:
            return [0]
        case ir.Select():
            return [1, 2]
    return []


def sources(value: ir.Expr) -> list[ir.Var]:
    """The variables through which a derivative flows into a value."""
    if isinstance(value, ir.Var):
        return [value] if value.type.is_float else []
    operands = ir.operands(value)
    return [v for at in differentiable_operands(value) for v in sources(operands[at])]


def apply_slope(
    builder: ir.Builder, let: ir.Let, position: int, seed: ir.Expr
) -> ir.Expr:
    """`seed` times the partial derivative for one operand, in the seed's type."""
    value = let.value
    if isinstance(value, ir.Select):
        sides = (seed, zero(seed)) if position == 1 else (zero(seed), seed)
        return ir.select(value.condition, *sides)
    if not isinstance(value, ir.Call):
        return seed
    names = dict(zip("abc", value.operands, strict=False)) | {"y": let.var, "d": seed}
    slope = value.builtin.slopes[position]
    assert slope
    for statement in _parse_slope(slope):
        match statement:
            case ast.Assign([ast.Name(name)], node):
                names[name] = builder.bind(_build(node, names), name)
            case ast.Expr(node):
                return _build(node, names)
    raise ValueError(f"the slope of {value.builtin} does not end in an expression")


@cache
def _parse_slope(slope: str) -> list[ast.stmt]:
    return ast.parse(slope).body


@cache
def _has_seed(node: ast.expr) -> bool:
    return any(isinstance(n, ast.Name) and n.id == "d" for n in ast.walk(node))


def _build(node: ast.expr, names: dict[str, ir.Expr]) -> ir.Expr:
    def call(builtin: builtins.Builtin, *nodes: ast.expr) -> ir.Expr:
        return ir.call(builtin, *(_build(each, names) for each in nodes))

    match node:
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Name(name):
            return ir.constant(builtins.CONSTANTS[name], names["y"].type)
        case ast.Constant(int(number) | float(number)):
            return ir.constant(number, names["y"].type)
        case ast.UnaryOp(op, operand):
            return call(OPERATORS[type(op)], operand)
        case ast.BinOp(left, ast.Mult() | ast.Div() as op, right) if _has_seed(node):
            factors = _build(left, names), _build(right, names)
            return chain(OPERATORS[type(op)], *factors)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return call(OPERATORS[type(op)], left, right)
        case ast.BoolOp(op, both):
            return call(builtins.AND if isinstance(op, ast.And) else builtins.OR, *both)
        case ast.Call(ast.Name(name), operands):
            return call(builtins.RULE_FUNCTIONS[name], *operands)
        case ast.IfExp(test, then, otherwise):
            return ir.select(*(_build(n, names) for n in (test, then, otherwise)))
    raise ValueError(f"a slope cannot contain {ast.unparse(node)}")
