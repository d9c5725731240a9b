"""Unpacks packed operands, such as `(words[k // 8] >> 4 * (k % 8)) & 15`, cheaply.

Neighbouring lanes share a word, or a group's scale, so it is loaded once for them all.
And a field of a few bits needs no 64-bit arithmetic, though its shift is an index.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loads
from opforge.analysis.cost import block_cost
from opforge.analysis.intervals import Interval, Static
from opforge.analysis.substitution import inline_lets
from opforge.ir import builtins
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import BITS_RIGHT, INDICES, LAST_INDEX
from opforge.ir.lanes import is_vector_loop
from opforge.opt.slicing import clone
from opforge.spec.dtypes import DType

# About the lanes of a vector. A quotient that changes sooner is seldom the same in all.
_MIN_RUN = {Target.SIMD: 32, Target.CUDA: 4}
# Past this, a second copy would cost more in compiling than it saves in running.
_MAX_COST = 200

_DIVISIONS = (builtins.FLOOR_DIVIDE, builtins.SHIFT_RIGHT)
# The low bits of the result of one of these follow from those of its operands.
_WRAPPING = {
    *(builtins.ADD, builtins.SUBTRACT, builtins.MULTIPLY, builtins.NEGATE),
    *(builtins.AND, builtins.OR, builtins.XOR, builtins.INVERT),
}


def share_quotients(version: ir.Version, target: Target) -> ir.Version:
    """Gives a vector loop a second body, for where `k // group` is one number."""

    def change(loop: ir.For) -> list[ir.Statement]:
        if not is_vector_loop(loop) or block_cost(loop.body, trip_count=1) > _MAX_COST:
            return [loop]
        if loop.sweep:  # Its lanes hand values on, which they cannot do under a test.
            return [loop]
        inner = ir.definitions(*loop.body.statements)
        places = (inline_lets(at, inner) for s in loads(loop) for at in s.subscripts)
        quotients = {
            ir.structural_key(place): place
            for place in places
            if _run_length(place, inner) >= _MIN_RUN[target]
        }
        if not quotients:
            return [loop]
        ahead, last = ir.Builder(), ir.Call(LAST_INDEX, (loop.index,))
        shared = {
            key: ahead.bind(_at(quotient, loop.index), "group")
            for key, quotient in quotients.items()
        }
        is_shared = ir.every(
            ir.equal(shared[key], _at(quotient, last))
            for key, quotient in quotients.items()
        )

        def share(expr: ir.Expr) -> ir.Expr:
            divides = isinstance(expr, ir.Call) and expr.builtin in _DIVISIONS
            key = divides and ir.structural_key(inline_lets(expr, inner))
            return shared.get(key) or ir.map_operands(expr, share)

        results = tuple(ir.Var(f"next_{var.name}", var.type) for var in loop.carried)
        then = clone(ir.map_expressions(loop.body, share))
        ahead.emit(ir.If(is_shared, then, loop.body, results))
        return [replace(loop, body=ir.Block.of(*ahead.statements, yields=results))]

    return replace(version, body=ir.rewrite_each(ir.For, version.body, change))


def _run_length(expr: ir.Expr, inner: Container[ir.Var]) -> float:
    """For how many lanes a value stays the same, if it never turns back. Else zero."""
    if not isinstance(expr, ir.Call) or expr.type is not DType.i32:
        return 0
    if expr.builtin is INDICES:
        return 1
    if len(expr.operands) != 2:
        return 0
    a, b = expr.operands
    if expr.builtin is builtins.ADD and _run_length(b, inner):
        a, b = b, a
    is_uniform = not any(
        e in inner or getattr(e, "builtin", None) is INDICES
        for e in ir.subexpressions(b)
    )
    if not is_uniform or not (run := _run_length(a, inner)):
        return 0
    match expr.builtin, b:
        case builtins.ADD | builtins.SUBTRACT, _:
            return run
        case builtins.SHIFT_RIGHT, ir.Const(int(bits)) if 0 <= bits < 32:
            return run * (1 << bits)
        case builtins.FLOOR_DIVIDE, _:
            return run * abs(b.value) if isinstance(b, ir.Const) else math.inf
    return 0


def _at(expr: ir.Expr, index: ir.Expr) -> ir.Expr:
    """Its value in the lane that has this index."""
    if isinstance(expr, ir.Call) and expr.builtin is INDICES:
        return index
    return ir.map_operands(expr, lambda operand: _at(operand, index))


def narrow_fields(version: ir.Version) -> ir.Version:
    """Computes in 32 bits what is shifted or masked down to fit them."""
    fields = _Fields(version.body)
    if not any(
        map(fields.is_field, ir.subexpressions(*ir.all_expressions(version.body)))
    ):
        return version
    return replace(version, body=fields.block(version.body))


class _Fields(Static):
    """Sees through `Let`s alone, so it assumes nothing of sizes and counters."""

    def __init__(self, body: ir.Block) -> None:
        self._lets = {let.var: let for let in ir.find(ir.Let, *body.statements)}
        super().__init__(self._lets, {}, ())
        self._lows: dict[ir.Expr, ir.Var] = {}
        self._fields: dict[ir.Expr, bool] = {}

    def exact(self, expr: ir.Expr) -> Interval[int]:
        if isinstance(expr, ir.Cast) and expr.operand.type.is_float:
            return Interval(expr.type.range[0], expr.type.range[-1])
        return super().exact(expr)

    def _fits(self, expr: ir.Expr, values: range = DType.i32.range) -> bool:
        return all(end in values for end in self.of(expr))

    def is_field(self, expr: ir.Expr) -> bool:
        if expr.type is DType.i64 and expr not in self._fields:
            let = self._lets.get(expr) if isinstance(expr, ir.Var) else None
            is_cut = getattr(expr, "builtin", None) in (builtins.AND, _DIVISIONS[1])
            parts = [let.value] if let else ir.operands(expr)
            is_made = is_cut or any(map(self.is_field, parts))
            self._fields[expr] = is_made and self._fits(expr)
        return self._fields.get(expr, False)

    def block(self, block: ir.Block) -> ir.Block:
        """Each i64 variable gets a twin with its low bits. One of the two is dead."""
        done: list[ir.Statement] = []
        for each in block.statements:
            new = ir.map_statement(each, self._expr, self.block)
            if isinstance(each, ir.Access) and isinstance(new, ir.Access):
                new = replace(new, subscripts=tuple(map(self._short, each.subscripts)))
            done.append(new)
            if isinstance(each, ir.Let) and each.var.type is DType.i64:
                self._lows[each.var] = low = ir.Var(each.var.name, DType.i32)
                done.append(ir.Let(low, self._low(each.value)))
        return ir.Block.of(*done, yields=map(self._expr, block.yields))

    def _short(self, expr: ir.Expr) -> ir.Expr:
        return self._low(expr) if self.is_field(expr) else self._expr(expr)

    def _expr(self, expr: ir.Expr) -> ir.Expr:
        operands = ir.operands(expr)
        match expr:
            case _ if self.is_field(expr):
                return ir.cast(self._low(expr), DType.i64)
            case ir.Cast(operand, to):
                return ir.cast(self._short(operand), to)
            case ir.Call(builtin) if builtin.is_predicate:
                if any(map(self.is_field, operands)) and all(map(self._fits, operands)):
                    return ir.map_operands(expr, self._low)
        return ir.map_operands(expr, self._expr)

    def _low(self, expr: ir.Expr) -> ir.Expr:
        """The low 32 bits of an i64."""
        match expr:
            case ir.Var() if expr in self._lows:
                return self._lows[expr]
            case ir.Cast(operand) if operand.type.is_int:
                return ir.cast(self._expr(operand), DType.i32)
            case ir.Select(test, a, b):
                return ir.Select(self._expr(test), self._low(a), self._low(b))
            case ir.Call(builtin) if builtin in _WRAPPING:
                return ir.map_operands(expr, self._low)
            case ir.Call(builtins.SHIFT_RIGHT, (word, by)) if self._fits(by, range(32)):
                for dtype in DType.i32, DType.u32:
                    if self._fits(word, dtype.range):
                        both = (ir.cast(self._low(e), dtype) for e in (word, by))
                        return ir.cast(ir.call(BITS_RIGHT, *both), DType.i32)
        return ir.cast(ir.map_operands(expr, self._expr), DType.i32)
