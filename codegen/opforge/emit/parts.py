"""Divides a large kernel's variants among files, which then compile side by side."""

from __future__ import annotations

import math

from opforge import ir
from opforge.ir.builtins import Target
from opforge.ir.plans import ShapedPlan, ShapedPlans
from opforge.ir.programs import Program, ShapedKernel

# Vector accesses, on which compilers spend their time. nvcc takes about half a minute.
_MOST_WORK = 500
_SCALAR_WORK = 0.25


def parts(kernel: ShapedKernel, plans: ShapedPlans) -> dict[str, list[Program]]:
    """The programs of each file, by the file's stem."""
    work = dict.fromkeys(plans, 0.0)
    for variant in kernel.variants:
        work[variant.program] += _work(plans[variant.program])
    total = sum(work.values()) or 1
    count, done = math.ceil(total / _MOST_WORK), 0.0
    numbered: dict[int, list[Program]] = {}
    for program, own in work.items():
        numbered.setdefault(int(count * done / total), []).append(program)
        done += own
    return {
        f"{kernel.op.name}-{number}" if number > 1 else kernel.op.name: programs
        for number, programs in enumerate(numbered.values(), start=1)
    }


def _work(plan: ShapedPlan) -> float:
    return sum(
        sum(isinstance(s, ir.Access) for s in ir.walk(stage.body))
        * (len(schedule.vector_axes) + bool(schedule.row_loops) + _SCALAR_WORK)
        for stage in plan.launches[Target.CUDA].stages
        if (schedule := stage.schedule)
    )
