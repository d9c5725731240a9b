"""Rough counts of the instructions and the registers that one element takes."""

from opforge import ir
from opforge.ir import builder as build

_ASSUMED_TRIP_COUNT = 8
_ACCESS_COST = 3


def block_cost(block: ir.Block, trip_count: int = _ASSUMED_TRIP_COUNT) -> int:
    total = build.cost(*block.yields)
    for statement in block.statements:
        if type(statement) is ir.Prefetch:
            continue  # It shares its address with a load, and nothing waits for it.
        inner = sum(block_cost(part, trip_count) for part in ir.blocks(statement))
        times = trip_count if isinstance(statement, ir.Loop | ir.For) else 1
        total += build.cost(*ir.expressions(statement)) + times * inner
        total += _ACCESS_COST * isinstance(statement, ir.Access)
    return total


def has_loop(block: ir.Block) -> bool:
    return any(isinstance(statement, ir.Loop | ir.For) for statement in ir.walk(block))


def held_values(block: ir.Block) -> int:
    """For registers: the loads, but for tables', and a loop's state beyond a total."""
    every = list(ir.walk(block))
    state = max((len(s.carried) for s in every if isinstance(s, ir.For)), default=0)
    loads = sum(isinstance(s, ir.Load) and not s.buffer.limit for s in every)
    return loads + max(state - 1, 0)
