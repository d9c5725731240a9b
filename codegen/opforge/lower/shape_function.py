"""The shape function: checks and declarations, on sizes that may be symbolic."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from opforge import ir
from opforge.analysis.uniformity import Uniformity
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.intrinsics import CONCRETE, UNLESS_SYMBOLIC
from opforge.ir.trip_counts import TRIP_COUNT
from opforge.lower import bounds, dynamic_shapes
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import without
from opforge.spec.dtypes import DType

_ON_SIZES = (
    *(builtins.ADD, builtins.SUBTRACT, builtins.MULTIPLY, builtins.NEGATE),
    *(builtins.FLOOR_DIVIDE, builtins.MODULO, builtins.MIN, builtins.MAX),
    *(builtins.EQUAL, builtins.NOT_EQUAL, builtins.LESS, builtins.LESS_EQUAL),
    *(builtins.GREATER, builtins.GREATER_EQUAL, TRIP_COUNT, UNLESS_SYMBOLIC),
)
_ON_TRUTHS = (builtins.AND, builtins.OR, builtins.INVERT, UNLESS_SYMBOLIC)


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
    def kept(statement: ir.Statement) -> list[ir.Statement]:
        is_scratch = isinstance(statement, ir.Declare) and statement.buffer.slot < 0
        return [] if is_scratch else [statement]

    body = ir.rewrite(ir.Block(without(host.statements, ir.Stage)), kept)
    body = eliminate_dead_code(
        bounds.insert_bounds_checks(dynamic_shapes.drop_fetches(body), sizes)
    )
    return ir.rewrite(ir.map_expressions(body, _expr), _statement)


def _concrete(expr: ir.Expr) -> ir.Expr:
    return ir.Call(CONCRETE, (expr,))


def _expr(expr: ir.Expr) -> ir.Expr:
    expr = ir.map_operands(expr, _expr)
    match expr:
        case ir.Call(builtins.SHIFT_RIGHT, (a, ir.Const(int(bits), DType.i64))) if (
            0 <= bits < 63
        ):
            return ir.Call(
                builtins.FLOOR_DIVIDE, (a, build.constant(1 << bits, DType.i64))
            )
        case ir.Call(
            builtins.AND, (a, ir.Const(int(low), DType.i64))
        ) if 0 < low < 2**62 and not low & (low + 1):
            return ir.Call(builtins.MODULO, (a, build.constant(low + 1, DType.i64)))
        case ir.Call(builtin, (a, *_)) if builtin in {
            DType.i64: _ON_SIZES,
            DType.bool: _ON_TRUTHS,
        }.get(a.type, ()):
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
            return [
                replace(statement, places=tuple(at and _concrete(at) for at in places))
            ]
    return [statement]
