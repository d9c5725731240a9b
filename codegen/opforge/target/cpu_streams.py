"""Finds where the lanes of a CPU form stream through memory.

A vector access must allow for any stride and for a short last pass, which takes more
instructions than light arithmetic does. So a cheap loop is compiled a second time, for
whole vectors of unit stride. And the processor cannot guess which row an index tensor
picks next, so those rows are asked for some passes ahead, as are the rows that will be
added to them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opforge import ir
from opforge.analysis.accesses import accesses, loads, stores
from opforge.analysis.cost import block_cost
from opforge.ir import builtins
from opforge.ir import index_math as at
from opforge.ir.intrinsics import OWNER, TAIL
from opforge.ir.strong_zeros import STRONG
from opforge.target.ramps import is_ramp
from opforge.target.vectorize import Form

# Past this, a second copy would cost more in compiling than it saves in running.
_MAX_COST = 250
_PLAIN = {
    *(builtins.ADD, builtins.SUBTRACT, builtins.MULTIPLY, builtins.DIVIDE),
    *(builtins.NEGATE, builtins.AND, builtins.OR, builtins.INVERT, builtins.EQUAL),
    *(builtins.LESS, builtins.LESS_EQUAL, builtins.GREATER, builtins.GREATER_EQUAL),
    *(builtins.IN_SLOPES[name] for name in ("abs", "fma", "sigmoid", "sigmoid_slope")),
    *(builtins.GRAD_AS, TAIL, *builtins.EXTREMES, *STRONG.values()),
}


@dataclass(frozen=True)
class Streams:
    loops: frozenset[ir.For] = frozenset()
    """The loops that get the second copy."""
    broad: frozenset[ir.For] = frozenset()
    """Those that get a third, several vectors wide, to overlap the passes inside."""
    dense: Mapping[ir.Access, int] = field(default_factory=dict)
    """Their accesses whose lanes are neighbours along one axis, with that axis."""
    keys: Mapping[ir.Expr, ir.Var] = field(default_factory=dict)
    """Subscripts of those that come from an index tensor, with the value loaded."""
    cursors: Mapping[ir.Access, int] = field(default_factory=dict)
    """The dense loads that step along with the keys of a store, with that axis."""
    threads: Mapping[ir.Var, ir.Expr] = field(default_factory=dict)
    """For a value by which threads divide the rows, how many they are."""


def streams(form: Form) -> Streams:
    inner = list(ir.walk(form.body))
    loops = [
        loop
        for loop in inner
        if isinstance(loop, ir.For) and loop.order is ir.Order.LANES
        if block_cost(loop.body, passes=1) <= _MAX_COST
    ]
    dense = {
        access: axis
        for access in accesses(*loops)
        if (axis := _dense_axis(form, access)) is not None
    }
    loaded: dict[ir.Expr, ir.Var] = {
        load.var: load.var
        for load in loads(*form.body.statements)
        if load.buffer.is_read_only and load.subscripts
        if load.where is ir.TRUE and not load.var.type.is_float
    }
    for statement in inner:
        match statement:
            case ir.Let(var, ir.Cast(operand)) if operand in loaded:
                loaded[var] = loaded[operand]
    keys = {s: loaded[s] for access in dense for s in access.subscripts if s in loaded}
    broad = frozenset(loop for loop in loops if _can_be_broad(form, loop, dense))
    threads = {
        keys[call.operands[0]]: call.operands[1]
        for call in ir.subexpressions(*ir.all_expressions(form.body))
        if isinstance(call, ir.Call) and call.builtin is OWNER
        if call.operands[0] in keys
    }
    cursors = _cursors(form, dense, keys)
    return Streams(frozenset(loops), broad, dense, keys, cursors, threads)


def _cursors(
    form: Form, dense: Mapping[ir.Access, int], keys: Mapping[ir.Expr, ir.Var]
) -> dict[ir.Access, int]:
    """Of several such axes, the last is taken to step fastest."""
    body = form.body.statements
    stored = {keys[s] for store in stores(*body) for s in store.subscripts if s in keys}
    steps = {s for load in loads(*body) if load.var in stored for s in load.subscripts}
    return {
        load: axis
        for load in loads(*body)
        if load in dense and keys.keys().isdisjoint(load.subscripts)
        for axis, subscript in enumerate(load.subscripts)
        if subscript in steps
    }


def _can_be_broad(form: Form, loop: ir.For, dense: Mapping[ir.Access, int]) -> bool:
    """Whether its inner loops keep a vector or two of floats, and mask no access."""
    varies = form.uniformity.varies
    inner = list(ir.walk(loop.body))
    kept = [s.carried for s in inner if isinstance(s, ir.For | ir.Loop)]
    if loop.carried or not kept or any(sum(map(varies, each)) > 2 for each in kept):
        return False
    for statement in inner:
        if isinstance(statement, ir.Access) and statement in dense:
            needs_lanes = varies(statement.where) or not statement.buffer.type.is_float
        elif isinstance(statement, ir.Access | ir.Check):
            own = ir.expressions(statement)
            needs_lanes = isinstance(statement, ir.Store) or any(map(varies, own))
        else:
            continue
        if needs_lanes:
            return False
    used = ir.subexpressions(*ir.all_expressions(loop.body))
    return all(is_ramp(expr) or _is_plain(expr) for expr in used if varies(expr))


def _is_plain(expr: ir.Expr) -> bool:
    is_cheap = not isinstance(expr, ir.Call) or expr.builtin in _PLAIN
    return is_cheap and not expr.type.is_int


def _dense_axis(form: Form, access: ir.Access) -> int | None:
    varies = form.uniformity.varies
    match [(n, s) for n, s in enumerate(access.subscripts) if varies(s)]:
        case [(axis, ir.Call(_, (_, step)) as ramp)] if is_ramp(ramp):
            return axis if at.is_number(step, 1) else None
    return None
