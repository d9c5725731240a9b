"""Plans elementwise code for each back end."""

from __future__ import annotations

import math
from dataclasses import dataclass

from opforge import ir
from opforge.analysis.cost import block_cost
from opforge.analysis.uniformity import Uniformity
from opforge.ir.builtins import Target
from opforge.opt.dce import prune
from opforge.opt.licm import hoist
from opforge.spec.dtypes import DType
from opforge.target.predicate import mask

_SKIP_ABOVE = {
    # Below this cost, a mispredicted test would take longer than the side itself.
    Target.SIMD: 12,
    # Testing a tensor waits for its device, so only a loop does.
    Target.TENSOR: math.inf,
}

# Instructions that make a thread worth waking.
_THREAD_COST = 1 << 17

# A CUDA thread handles several elements. Above this cost, it loops over them.
_HEAVY_COST = 400


@dataclass(frozen=True)
class Plan:
    dtype: DType
    prologue: ir.Block
    """Runs on the host, once."""
    inputs: dict[int, ir.Var]
    """The tensors that are read, by argument position."""
    body: ir.Block
    uniformity: Uniformity
    can_fail: bool
    grain: int
    """The fewest elements that a CPU thread is given."""
    is_heavy: bool


def plan(function: ir.Function, target: Target) -> Plan:
    prologue, body = hoist(function)
    cost = block_cost(body)
    if target in _SKIP_ABOVE:
        uniformity = Uniformity(body, function.inputs.values())
        body = prune(mask(body, uniformity, _SKIP_ABOVE[target]))
    read = set(ir.free_variables(body))
    return Plan(
        function.dtype,
        prologue,
        {position: var for position, var in function.inputs.items() if var in read},
        body,
        Uniformity(body, function.inputs.values()),
        can_fail=any(isinstance(statement, ir.Check) for statement in ir.walk(body)),
        grain=max(256, _THREAD_COST >> max(cost, 4).bit_length() - 1),
        is_heavy=cost > _HEAVY_COST,
    )
