"""Loop versioning: compiles a light vector loop again, for whole and dense vectors.

A vector access must allow for any stride and for a short last iteration, and on a GPU
for any alignment. Those tests take more instructions than light arithmetic does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import accesses
from opforge.analysis.cost import block_cost
from opforge.ir import Specialization, builtins
from opforge.ir.intrinsics import DENSE, RAMP, TAIL
from opforge.ir.lanes import Varying, is_ramp, is_vector_loop
from opforge.ir.strong_zeros import STRONG

_Varies: TypeAlias = Callable[[ir.Expr], bool]
_Axes: TypeAlias = Mapping[ir.Access, int]
"""For an access whose lanes are neighbours, the axis along which they are."""

# Past these, a second copy would cost more in compiling than it saves in running.
_MAX_CPU_COST = 250
_MAX_GPU_COST = 100
_PLAIN = {
    *(builtins.ADD, builtins.SUBTRACT, builtins.MULTIPLY, builtins.DIVIDE),
    *(builtins.NEGATE, builtins.AND, builtins.OR, builtins.INVERT, builtins.EQUAL),
    *(builtins.LESS, builtins.LESS_EQUAL, builtins.GREATER, builtins.GREATER_EQUAL),
    *(
        builtins.RULE_FUNCTIONS[name]
        for name in ("abs", "fma", "sigmoid", "sigmoid_slope")
    ),
    *(builtins.GRAD_AS, TAIL, *builtins.EXTREMES, *STRONG.values()),
}


def version_loops_on_cpu(version: ir.Version) -> ir.Version:
    varies = Varying(version.vectors).varies
    loops = _light_loops(version, _MAX_CPU_COST)
    dense = {a: axis for loop in loops for a, axis, _ in _unit_steps(varies, loop)}
    chosen = {
        loop.index: (
            Specialization.BROAD
            if _can_be_broad(varies, loop, dense)
            else Specialization.DENSE
        )
        for loop in loops
    }
    return _specialize(version, chosen, dense)


def version_loops_on_gpu(version: ir.Version) -> ir.Version:
    """Only an access at the loop's own index is aligned wherever its row is."""
    varies = Varying(version.vectors).varies
    chosen, dense = {}, {}
    for loop in _light_loops(version, _MAX_GPU_COST):
        for access, axis, first in _unit_steps(varies, loop):
            if first is loop.index:
                chosen[loop.index], dense[access] = Specialization.DENSE, axis
    return _specialize(version, chosen, dense)


def _light_loops(version: ir.Version, most: int) -> list[ir.For]:
    return [
        loop
        for loop in ir.walk(version.body)
        if isinstance(loop, ir.For) and is_vector_loop(loop)
        if block_cost(loop.body, trip_count=1) <= most
    ]


def _unit_steps(
    varies: _Varies, loop: ir.For
) -> Iterator[tuple[ir.Access, int, ir.Expr]]:
    """Each access whose lanes are neighbours, with that axis and the first's place."""
    for access in accesses(loop):
        match [(axis, s) for axis, s in enumerate(access.subscripts) if varies(s)]:
            case [(axis, ir.Call(builtin, (first, step)))] if builtin is RAMP:
                if ir.is_number(step, 1):
                    yield access, axis, first


def _specialize(
    version: ir.Version, loops: Mapping[ir.Var, Specialization], dense: _Axes
) -> ir.Version:
    def change(s: ir.Statement) -> list[ir.Statement]:
        if isinstance(s, ir.For) and s.index in loops:
            return [replace(s, specialization=loops[s.index])]
        if isinstance(s, ir.Access) and s in dense:
            subscripts = list(s.subscripts)
            first, _ = ir.operands(subscripts[dense[s]])
            subscripts[dense[s]] = ir.Call(DENSE, (first,))
            return [replace(s, subscripts=tuple(subscripts))]
        return [s]

    if not loops:
        return version
    axes = dict.fromkeys((access.buffer, axis) for access, axis in dense.items())
    return replace(version, body=ir.rewrite(version.body, change), dense=tuple(axes))


def _can_be_broad(varies: _Varies, loop: ir.For, dense: _Axes) -> bool:
    """Whether its inner loops keep a vector or two of floats, and mask no access."""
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
