"""What a CPU's launcher is told of a point's work, by which it takes threads."""

import pytest

from opforge import ir
from opforge.ir.builtins import Target
from support.kernels import kernel_op, planned

SMOOTHED = """
x: T[B, 20, 30]
result: T[B]
for b in grid(B):
    h = 0.0
    for i in range({rows}):
        for j in range(30):
            h = tanh(h + x[b, i, j])
    result[b] = h
"""


@pytest.mark.parametrize(("rows", "iterations"), [("20", 600), ("b % 20", 30)])
def test_it_counts_each_loop_whose_length_the_host_knows(tmp_path, rows, iterations):
    ops = kernel_op(SMOOTHED.format(rows=rows), "f(Tensor x) -> Tensor", "{T: f32}")
    _, plan, _ = planned(tmp_path, ops)
    stage = plan.launches[Target.SIMD].stages[-1]
    work = stage.schedule.inner_length * stage.schedule.repeats
    assert ir.is_number(work, iterations)
