"""Divides a large kernel's variants among files, which then compile side by side."""

from __future__ import annotations

import math
from itertools import accumulate

from opforge import ir
from opforge.ir.builtins import Target
from opforge.ir.plans import ShapedPlan, ShapedPlans
from opforge.ir.programs import ShapedKernel

# Vector accesses, on which compilers spend their time. nvcc takes about half a minute.
_MOST_WORK = 500
_SCALAR_WORK = 0.25


def parts(kernel: ShapedKernel, plans: ShapedPlans) -> list[range]:
    """The numbers of the variants that each file instantiates."""
    each = {program: _work(plan) for program, plan in plans.items()}
    *before, total = accumulate((each[v.program] for v in kernel.variants), initial=0.0)
    count = math.ceil(total / _MOST_WORK)
    files = [int(count * done / (total or 1)) for done in before]
    starts = [files.index(file) for file in dict.fromkeys(files)]
    return list(map(range, starts, [*starts[1:], len(files)]))


def _work(plan: ShapedPlan) -> float:
    return sum(
        sum(isinstance(s, ir.Access) for s in ir.walk(stage.body))
        * (len(schedule.vector_axes) + bool(schedule.row_loops) + _SCALAR_WORK)
        for stage in plan.launches[Target.CUDA].stages
        if (schedule := stage.schedule)
    )
