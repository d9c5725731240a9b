"""Runs division and maths calls lane by lane on a GPU, to lower register pressure.

A division or a maths function has branches, across which nvcc moves nothing. So if each
step ran for all lanes in turn, every lane's values would be live at once, and spill.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import replace
from itertools import groupby

from opforge import ir
from opforge.ir.intrinsics import COLLAPSES, RAMP
from opforge.ir.philox import PHILOX

# The cost of the cheapest function that has a branch.
_SLOW = 8


def serialize_lanes(version: ir.Version) -> ir.Version:
    """Loads may move up, so that all of them are under way before the slow part."""
    uses = Counter(ir.variables(*ir.all_expressions(version.body)))

    def visit(block: ir.Block) -> ir.Block:
        statements: list[ir.Statement] = []
        runs = groupby(block.statements, lambda s: type(s) in (ir.Let, ir.Load))
        for is_run, group in runs:
            if is_run:
                statements += serialize(list(group))
            else:
                statements += (
                    s if type(s) is ir.Relay else ir.map_blocks(s, visit) for s in group
                )
        return ir.Block(tuple(statements), block.yields)

    def serialize(run: list[ir.Statement]) -> Iterator[ir.Statement]:
        late = _last_lets(version.vectors, run)
        values = [let.value for let in late]
        costs = (call.builtin.cost for call in _calls(*values) if call.type.is_float)
        if len(late) < 2 or max(costs, default=0) < _SLOW:
            yield from run
            return
        inside = Counter(ir.variables(*values))
        results = (let.var for let in late if uses[let.var] > inside[let.var])
        yield from (statement for statement in run if statement not in late)
        yield ir.ForEachLane(ir.Block(late), tuple(results))

    return replace(version, body=visit(version.body))


def _last_lets(vectors: Set[ir.Var], run: list[ir.Statement]) -> tuple[ir.Let, ...]:
    """Those that work lane by lane, and that nothing else in a run waits for."""
    found: list[ir.Let] = []
    awaited: set[ir.Var] = set()
    for each in reversed(run):
        if type(each) is ir.Let and each.var not in awaited and _by_lane(each, vectors):
            found.append(each)
        else:
            awaited.update(ir.variables(*ir.expressions(each)))
    return tuple(reversed(found))


def _by_lane(let: ir.Let, vectors: Set[ir.Var]) -> bool:
    called = {call.builtin for call in _calls(let.value)}
    return let.var in vectors and called.isdisjoint({RAMP, PHILOX, *COLLAPSES})


def _calls(*values: ir.Expr) -> Iterator[ir.Call]:
    return (each for each in ir.subexpressions(*values) if isinstance(each, ir.Call))
