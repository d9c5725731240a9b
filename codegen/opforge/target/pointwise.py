"""How elementwise code is launched, and how far each back end predicates it."""

from __future__ import annotations

import math

from opforge import ir
from opforge.analysis.accesses import can_fail
from opforge.ir.builtins import Target
from opforge.ir.remarks import remark
from opforge.target import predicate

SKIP_ABOVE = {
    Target.SIMD: predicate.SKIP_ABOVE,
    # Testing a tensor waits for its device, so only a loop does.
    Target.TENSOR: math.inf,
}
"""A CUDA thread has one element at a time, so it keeps its branches."""

# Instructions that make a thread worth waking.
_THREAD_COST = 1 << 17

HEAVY_COST = 400
"""A CUDA thread handles several elements. Above this cost, it loops over them."""


def grain(cost: int) -> int:
    """The fewest elements that a CPU thread is given."""
    return max(256, _THREAD_COST >> max(cost, 4).bit_length() - 1)


def remark_on_launch(prologue: ir.Block, body: ir.Block, target: Target) -> None:
    if target is Target.SIMD:
        remark("one loop over vectors, on torch's threads")
        if ir.contains(ir.Loop, *body.statements):
            remark("a loop runs until every lane of a vector has left it")
    elif target is Target.CUDA:
        remark("one kernel, which strides over the elements")
    values = (let.value for let in ir.find(ir.Let, *prologue.statements))
    if not all(isinstance(value, ir.Read) for value in values):
        remark("what only the scalars decide is computed once, on the host")
    if can_fail(*body.statements):
        remark("it checks each element")
