"""A rough count of the instructions that one element takes."""

from opforge.lang import builder as build
from opforge.lang import ir

_ASSUMED_PASSES = 8


def block_cost(block: ir.Block) -> int:
    total = build.cost(*block.yields)
    for statement in block.statements:
        inner = sum(map(block_cost, ir.blocks(statement)))
        passes = _ASSUMED_PASSES if isinstance(statement, ir.Loop) else 1
        total += build.cost(*ir.expressions(statement)) + passes * inner
    return total


def has_loop(block: ir.Block) -> bool:
    return any(isinstance(statement, ir.Loop) for statement in ir.walk(block))
