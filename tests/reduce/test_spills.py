"""A gather loads what several of its terms share from a table, filled beforehand."""

import random

import pytest
import torch

from opforge.analysis.accesses import stored_buffers
from opforge.ir.builtins import Target
from opforge.ir.printer import to_text
from support.gradients import assert_differentiates, derived_ops
from support.kernels import as_arrays, kernel_op

ALL_PAIRS = """
x: T[N, D]
y: T[M, D]
result: T[N]
for n in grid(N):
    result[n] = sum(
        exp(-sum((x[n, d] - y[m, d]) ** 2 for d in range(D))) for m in range(M)
    )
"""


@pytest.fixture(scope="module")
def all_pairs(tmp_path_factory):
    ops = kernel_op(ALL_PAIRS, "f(Tensor x, Tensor y) -> Tensor", "{T: f64}")
    return derived_ops(tmp_path_factory.mktemp("all_pairs"), ops)


def spills(stage):
    return any(buffer.name.endswith("_spilled") for buffer in stored_buffers(stage))


def backward_stages(ops, target):
    [plan] = ops.backward.plans.values()
    return plan.launches[target].stages


def test_the_derivatives_are_those_of_the_body(all_pairs):
    points = [torch.rand(count, 3).double() for count in (4, 5)]
    assert_differentiates(all_pairs, as_arrays(points), random.Random(0))


@pytest.mark.parametrize("target", [Target.SIMD, Target.CUDA])
def test_a_pair_takes_one_exponential_for_all_coordinates(all_pairs, target):
    def has_exp(stage):
        return "exp(" in to_text(stage.versions[-1].body)

    stages = backward_stages(all_pairs, target)
    assert [*filter(has_exp, stages)] == [*filter(spills, stages)] != []


@pytest.mark.parametrize("target", [Target.SIMD, Target.CUDA])
def test_lanes_fill_the_table_along_its_rows(all_pairs, target):
    filling = filter(spills, backward_stages(all_pairs, target))
    assert {axis.name for s in filling for axis in s.schedule.vector_axes} == {"m"}
