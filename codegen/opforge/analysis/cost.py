"""Rough counts of the instructions and the registers that one element takes."""

from opforge import ir

_ASSUMED_TRIP_COUNT = 8
_ACCESS_COST = 3


def block_cost(block: ir.Block, trip_count: int = _ASSUMED_TRIP_COUNT) -> int:
    total = ir.cost(*block.yields)
    for statement in block.statements:
        if type(statement) is ir.Prefetch:
            continue  # It shares its address with a load, and nothing waits for it.
        inner = sum(block_cost(part, trip_count) for part in ir.blocks(statement))
        times = trip_count if isinstance(statement, ir.Loop | ir.For) else 1
        total += ir.cost(*ir.expressions(statement)) + times * inner
        total += _ACCESS_COST * isinstance(statement, ir.Access)
    return total


def held_values(block: ir.Block) -> int:
    """For registers: the loads, but for tables', and a loop's state beyond a total."""
    loops = ir.find(ir.For, *block.statements)
    state = max((len(s.carried) for s in loops if not s.combine), default=0)
    loads = sum(not load.buffer.limit for load in ir.find(ir.Load, *block.statements))
    return loads + max(state - 1, 0)
