"""The shape function: checks and declarations, on sizes that may be symbolic."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from opforge import ir
from opforge.analysis.uniformity import Uniformity
from opforge.ir import builtins
from opforge.ir.intrinsics import CONCRETE, UNLESS_SYMBOLIC
from opforge.ir.trip_counts import TRIP_COUNT
from opforge.lower import bounds, dynamic_shapes
from opforge.opt.dce import eliminate_dead_code
from opforge.spec.dtypes import DType

_ON_SIZES = (
    *(builtins.ADD, builtins.SUBTRACT, builtins.MULTIPLY, builtins.NEGATE),
    *(builtins.FLOOR_DIVIDE, builtins.MODULO, builtins.MIN, builtins.MAX),
    *(builtins.EQUAL, builtins.NOT_EQUAL, builtins.LESS, builtins.LESS_EQUAL),
    *(builtins.GREATER, builtins.GREATER_EQUAL, TRIP_COUNT, UNLESS_SYMBOLIC),
)
_ON_TRUTHS = (builtins.AND, builtins.OR, builtins.INVERT, UNLESS_SYMBOLIC)
_SYMBOLIC = {DType.i64: _ON_SIZES, DType.bool: _ON_TRUTHS}


class Symbols(Uniformity):
    """What "varies" here is what may be symbolic."""

    def __init__(self, block: ir.Block, arguments: Collection[int]) -> None:
        self._arguments = arguments
        super().__init__(block, ())

    def varies(self, expr: ir.Expr) -> bool:
        if not isinstance(expr, ir.Read):
            return super().varies(expr)
        if expr.field in (ir.Field.VALUE, ir.Field.ITEM):
            return expr.position in self._arguments
        return expr.field in (ir.Field.SIZE, ir.Field.WITHIN, ir.Field.UNKNOWN)


def extract_shape_function(host: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    body = ir.Block(ir.without(ir.Stage, *host.statements))
    body = ir.rewrite_each(
        ir.Declare, body, lambda s: [s] if s.buffer.slot >= 0 else []
    )
    body = bounds.insert_bounds_checks(dynamic_shapes.drop_fetches(body), sizes)
    body = eliminate_dead_code(body)
    return ir.rewrite(ir.map_expressions(body, _expr), _statement)


def _concrete(expr: ir.Expr) -> ir.Expr:
    return expr if isinstance(expr, ir.Const) else ir.Call(CONCRETE, (expr,))


def _expr(expr: ir.Expr) -> ir.Expr:
    expr = ir.map_operands(expr, _expr)
    match expr:
        case ir.Call(builtin, (a, ir.Const(int(n), DType.i64))) if (
            builtin is builtins.SHIFT_RIGHT and 0 <= n < 63
        ):
            return ir.Call(builtins.FLOOR_DIVIDE, (a, ir.integer(1 << n)))
        case ir.Call(
            builtins.AND, (a, ir.Const(int(n), DType.i64))
        ) if 0 < n < 2**62 and not n & (n + 1):
            return ir.Call(builtins.MODULO, (a, ir.integer(n + 1)))
        case ir.Call(builtin, (a, *_)) if builtin in _SYMBOLIC.get(a.type, ()):
            return expr
        case ir.Select(condition):
            return replace(expr, condition=_concrete(condition))
    return ir.map_operands(expr, _concrete)


def _statement(statement: ir.Statement) -> list[ir.Statement]:
    def settled(block: ir.Block) -> ir.Block:
        return replace(block, yields=tuple(map(_concrete, block.yields)))

    match statement:
        case ir.Loop() | ir.For():
            return [ir.map_statement(statement, _concrete, settled)]
        case ir.If() | ir.Assumption(has_general=False):
            return [replace(statement, condition=_concrete(statement.condition))]
        case ir.Declare(places=places):
            places = tuple(place and _concrete(place) for place in places)
            return [replace(statement, places=places)]
    return [statement]
