"""Loop versioning: compiles a light vector loop again, for whole and dense vectors.

A vector access must allow for any stride and for a short last iteration, and on a GPU
for any alignment. Those tests take more instructions than light arithmetic does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import accesses
from opforge.analysis.cost import block_cost
from opforge.ir import Specialization, builtins
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import DENSE, RAMP, TAIL
from opforge.ir.lanes import Varying, is_ramp, is_vector_loop
from opforge.ir.strong_zeros import STRONG

_Varies: TypeAlias = Callable[[ir.Expr], bool]

# Past these, a second copy would cost more in compiling than it saves in running.
_MAX_COST = {Target.SIMD: 250, Target.CUDA: 100}
_PLAIN = {
    *(builtins.ADD, builtins.SUBTRACT, builtins.MULTIPLY, builtins.DIVIDE),
    *(builtins.NEGATE, builtins.AND, builtins.OR, builtins.INVERT, builtins.EQUAL),
    *(builtins.LESS, builtins.LESS_EQUAL, builtins.GREATER, builtins.GREATER_EQUAL),
    *map(builtins.RULE_FUNCTIONS.get, ("abs", "fma", "sigmoid", "sigmoid_slope")),
    *(builtins.GRAD_AS, TAIL, *builtins.EXTREMES, *STRONG.values()),
}


def version_loops(version: ir.Version, target: Target) -> ir.Version:
    varies, is_cpu = Varying(version.vectors).varies, target is Target.SIMD
    chosen: dict[ir.Var, Specialization] = {}
    dense: dict[ir.Access, int] = {}
    is_unrolled = bool(version.kept_rows) and not is_cpu
    for loop in filter(is_vector_loop, ir.find(ir.For, *version.body.statements)):
        if block_cost(loop.body, trip_count=1) > _MAX_COST[target] and not is_unrolled:
            continue
        # On a GPU, only an access at the loop's own index is aligned where its row is.
        steps = _unit_steps(varies, loop)
        own = {a: axis for a, axis, first in steps if is_cpu or first is loop.index}
        dense |= own
        if is_unrolled:
            chosen[loop.index] = Specialization.UNROLLED
        elif is_cpu and _can_be_broad(varies, loop, own):
            chosen[loop.index] = Specialization.BROAD
        elif is_cpu or own:
            chosen[loop.index] = Specialization.DENSE

    def change(s: ir.Statement) -> list[ir.Statement]:
        if isinstance(s, ir.For) and s.index in chosen:
            return [replace(s, specialization=chosen[s.index])]
        if isinstance(s, ir.Access) and s in dense:
            subscripts = list(s.subscripts)
            subscripts[dense[s]] = ir.Call(DENSE, ir.operands(subscripts[dense[s]])[:1])
            return [replace(s, subscripts=tuple(subscripts))]
        return [s]

    if not chosen:
        return version
    axes = dict.fromkeys((access.buffer, axis) for access, axis in dense.items())
    return replace(version, body=ir.rewrite(version.body, change), dense=tuple(axes))


def _unit_steps(
    varies: _Varies, loop: ir.For
) -> Iterator[tuple[ir.Access, int, ir.Expr]]:
    """Each access whose lanes are neighbours, with that axis and the first's place."""
    for access in accesses(loop):
        if access.buffer.space is ir.MemorySpace.PRIVATE:
            continue
        match [(axis, s) for axis, s in enumerate(access.subscripts) if varies(s)]:
            case [(axis, ir.Call(builtin, (first, ir.Const(1))))] if builtin is RAMP:
                yield access, axis, first


def _can_be_broad(varies: _Varies, loop: ir.For, dense: Collection[ir.Access]) -> bool:
    """Whether its inner loops keep a vector or two of floats, and mask no access."""
    inner = list(ir.walk(loop.body))
    kept = [s.carried for s in inner if isinstance(s, ir.For | ir.Loop)]
    if loop.carried or not kept or any(sum(map(varies, each)) > 2 for each in kept):
        return False
    for each in (s for s in inner if isinstance(s, ir.Access | ir.Check)):
        if isinstance(each, ir.Access) and each in dense:
            needs_lanes = varies(each.where) or not each.buffer.type.is_float
        else:
            read = ir.expressions(each)
            needs_lanes = isinstance(each, ir.Store) or any(map(varies, read))
        if needs_lanes:
            return False
    used = ir.subexpressions(*ir.all_expressions(loop.body))
    return all(is_ramp(expr) or _is_plain(expr) for expr in used if varies(expr))


def _is_plain(expr: ir.Expr) -> bool:
    is_cheap = not isinstance(expr, ir.Call) or expr.builtin in _PLAIN
    return is_cheap and not expr.type.is_int
