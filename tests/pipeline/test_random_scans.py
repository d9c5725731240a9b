"""Random searches, scans and lists give what Python does, and have its derivatives."""

import os
import random

import pytest

from support.as_python import as_python
from support.gradients import assert_differentiates, derived_ops
from support.kernels import FAILED
from support.scan_kernels import arguments_from, compare_with_python, op_of, random_body

COUNT = int(os.environ.get("OPFORGE_TEST_KERNELS", "24"))


def test_random_kernels_give_what_python_does(tmp_path):
    bodies = map(random_body, range(COUNT))
    computed = [compare_with_python(tmp_path, body, calls=4) for body in bodies]
    assert sum(computed) >= 3 * COUNT


@pytest.mark.parametrize("seed", range(COUNT // 3))
def test_a_random_kernel_has_the_derivatives_of_its_values(tmp_path, seed):
    body, draw = random_body(seed), random.Random(seed)
    calls = (arguments_from(draw, lambda: draw.uniform(-1, 1), [4]) for _ in range(20))
    arguments = next(call for call in calls if as_python(body, call) != FAILED)
    assert_differentiates(derived_ops(tmp_path, op_of(body)), arguments, draw)
