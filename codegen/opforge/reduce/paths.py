"""The path from a stage to a store, as a flat list that a pass can edit and rebuild.

for e in grid(E):                   Range(e, 0, E)
    key = index[e]                  Load(key, index, e)
    if key >= 0:                    Guard(key >= 0)
        result[key] += 1
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opforge import ir
from opforge.analysis.accesses import Step, entered
from opforge.ir.builtins import Builtin


@dataclass(frozen=True, eq=False)
class Guard:
    condition: ir.Expr


Layer = ir.Statement | Guard | ir.Range
"""A statement to run, a test to pass, or a loop to enter."""


def flatten(steps: Sequence[Step]) -> list[Layer]:
    """The first step is into the stage. The stores on the way are left out."""
    path: list[Layer] = [*ir.ranges(steps[0].statement)]
    for step in steps[1:]:
        path += ir.without(ir.Store, *step.before)
        path += ir.ranges(step.statement)
        if isinstance(step.statement, ir.If):
            path += map(Guard, entered(step.statement, step.side))
    return path


def condition(layer: Layer) -> ir.Expr:
    """What must hold to get past it."""
    if isinstance(layer, ir.Range):
        return layer.start < layer.stop
    return layer.condition if isinstance(layer, Guard | ir.Check) else ir.TRUE


def follow(path: Sequence[Layer], *body: ir.Statement) -> list[ir.Statement]:
    """Runs `body` once at the end of a path. A loop need only have an iteration."""
    statements = list(body)
    for layer in reversed(path):
        if isinstance(layer, Guard | ir.Range):
            statements = ir.when(condition(layer), *statements)
        else:
            statements.insert(0, layer)
    return statements


def reduce_over(path: Sequence[Layer], value: ir.Expr, combine: Builtin) -> ir.Block:
    """The code that yields the total of a value, over the loops of a path."""
    code = ir.Block.of(yields=[value])
    nothing = ir.Block.of(yields=[ir.identity(combine, value.type)])
    for layer in reversed(path):
        total = (ir.Var("total", value.type),)
        if isinstance(layer, Guard):
            code = ir.Block((ir.If(layer.condition, code, nothing, total),), total)
        elif isinstance(layer, ir.Range):
            code = ir.Block((ir.reduction(layer, code, total, combine),), total)
        else:
            code = ir.Block((layer, *code.statements), code.yields)
    return code
