"""How elementwise code is launched, and how far each back end predicates it."""

from __future__ import annotations

import math

from opforge.ir.builtins import Target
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
