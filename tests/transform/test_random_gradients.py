"""The derivatives of a random kernel are its finite differences, as planned or not."""

import os
import random

import pytest

from opforge.spec.diagnostics import UserError
from support.float_kernels import random_arguments, random_body, random_kernel
from support.gradients import Kink, assert_differentiates, derived_ops

COUNT = int(os.environ.get("OPFORGE_TEST_GRADIENTS", "20"))
SHORT = [seed for seed in range(3 * COUNT) if len(random_body(seed)) < 620][:COUNT]
# The checks of a sorted sum need a value that its terms do not.
SPILLS_FOR_A_CHECK = 254
FIRST_REFUSED = 304


@pytest.mark.parametrize("seed", sorted({*SHORT, SPILLS_FOR_A_CHECK}))
def test_a_random_kernel_has_the_derivatives_of_its_values(tmp_path, seed):
    try:
        ops, draw = derived_ops(tmp_path, random_kernel(seed)), random.Random(seed)
    except UserError as error:
        if seed < FIRST_REFUSED or "a loop whose length is not known" not in str(error):
            raise
        pytest.skip("the kernel needs a tape of unknown length")
    for _ in range(4):
        try:
            return assert_differentiates(ops, random_arguments(draw), draw)
        except Kink:
            continue
    pytest.fail("no smooth point was found")
