"""Random kernels of the built-ins that torch has, and of bits, through every pass."""

import random

import pytest

from opforge import project
from opforge.ir.kernel_interpreter import Array
from support.gradients import assert_differentiates, derived_ops, run
from support.number_kernels import bits_kernel, smooth_kernel
from support.passes import verifying
from support.projects import write_project


@pytest.mark.parametrize("seed", range(8))
def test_derivatives_match_finite_differences(tmp_path, seed):
    draw = random.Random(seed)
    x = Array.of([3], [draw.uniform(-2, 2) for _ in range(3)])
    assert_differentiates(derived_ops(tmp_path, smooth_kernel(seed)), [x], draw)


@pytest.mark.parametrize("seed", range(30))
def test_plans_keep_the_bits(tmp_path, seed):
    draw = random.Random(seed)
    with verifying():
        [f] = project.check(write_project(tmp_path, bits_kernel(seed)))[1]
    ids = [draw.getrandbits(32) >> draw.randrange(32) for _ in range(11)]
    [result] = run(f, [Array.of([11], ids)], draw)
    assert None not in result.flat()
