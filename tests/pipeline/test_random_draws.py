"""Random kernels draw the documented numbers, and their derivatives draw them again."""

import os
import random

import pytest

from opforge.ir.kernel_interpreter import Array
from support.draw_kernels import as_language, as_python, random_body
from support.gradients import assert_differentiates, derived_ops, run

COUNT = int(os.environ.get("OPFORGE_TEST_KERNELS", "8"))


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_kernel(tmp_path, seed):
    """With `k` as 3 its loops are unrolled, and those of its derivatives are not."""
    body, draw = random_body(seed), random.Random(seed)
    ops, key = derived_ops(tmp_path, as_language(body)), draw.getrandbits(62)
    rows = [[draw.uniform(-1, 1) for _ in range(4)] for _ in range(2)]
    for k in (2, 3):
        arguments = [Array.of((2, 4), rows[0] + rows[1]), k, Array.of((), [key])]
        [result] = run(ops.primal, arguments, draw)
        assert result.flat() == pytest.approx(as_python(body, rows, k, key), abs=1e-12)
    assert_differentiates(ops, arguments, draw)
