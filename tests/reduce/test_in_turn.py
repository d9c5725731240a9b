"""Which scatters a GPU's blocks may apply in order, and that their plans are right."""

import random

import pytest

from opforge.ir import kernel_interpreter
from opforge.ir.builtins import Target
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array
from opforge.properties.batch_invariance import invariant_sizes
from support.gradients import assert_differentiates, derived_ops, random_like
from support.kernels import DECLARATIONS, kernel_op, planned
from support.projects import ops_of

OPS = ops_of("turns")


def ordered(plan):
    """For each such stage, the indices of its rows and those of a row's terms."""
    return [
        (names[:-axes], names[-axes:])
        for stage in plan.launches[Target.CUDA].stages
        if (axes := stage.schedule.ordered_axes)
        for names in ["".join(index.name for index in stage.indices)]
    ]


@pytest.mark.parametrize(
    ("store", "expected"),
    [
        ("result[i, m[i, j]] += y[j]", [("i", "j")]),
        ("result[m[i, j], j] = y[j]", [("j", "i")]),
        ("result[self[i], m[i, j]] += y[j]", [("", "ij")]),
        ("result[i, m[i, j]] *= y[j]", []),
        ("for t in range(n): result[i, m[i, j] + t] += y[j]", []),
    ],
)
def test_a_point_must_have_one_sum_or_store(tmp_path, store, expected):
    body = f"result: f64[N, M] = 0\nfor i, j in grid(N, M):\n  {store}"
    assert ordered(planned(tmp_path, kernel_op(DECLARATIONS + body))[1]) == expected


def test_the_winners_of_windows_are_scattered_alike_in_any_batch(tmp_path):
    ops = derived_ops(tmp_path, OPS["window_peaks"].replace("[bf16, f64]", "f64"))
    [plan] = ops.backward.plans.values()
    assert ordered(plan) == [("b", "i")]
    assert invariant_sizes(ops.primal, [ops.backward], Target.CUDA) == ("B",)
    draw = random.Random(0)
    for size, stride in [(3, 1), (3, 2), (2, 3), (7, 1)] * 2:
        x = random_like(Array.of([2, 7], [0] * 14), draw)
        assert_differentiates(ops, [x, size, stride], draw)


def test_the_last_stores_are_noted_in_32_bits(tmp_path):
    ops = derived_ops(tmp_path, OPS["put_along"].replace("[f16, f64]", "f64"))
    [program] = ops.backward.plans
    assert [b.type.bits for b in program.buffers if "_last_" in b.name] == [32]
    endless, seed = Array((0, 2**32)), Array((0, 1))
    with pytest.raises(CheckFailed, match="a loop of 4294967296 stores"):
        kernel_interpreter.run(program, [endless, endless, 1, seed])
