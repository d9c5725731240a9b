"""A plan gives its program's values, and fails exactly when the program does."""

import random
import re

import pytest

from opforge.spec.diagnostics import UserError
from support.everyday_cases import CALLS
from support.kernels import (
    FAILED,
    as_arrays,
    assert_agrees,
    planned,
    printed,
    random_arguments,
    random_kernel,
)
from support.projects import ops_of

EVERYDAY = ops_of("everyday")
SHORT = [seed for seed in range(70) if len(random_kernel(seed)) < 600]


@pytest.mark.parametrize("seed", SHORT)
def test_a_random_kernel_is_refused_or_keeps_its_meaning(tmp_path, seed):
    try:
        program, plan, op = planned(tmp_path, random_kernel(seed))
    except UserError as error:
        assert re.match(r"ops.yaml:\d+:\d+: error: (points|cannot show)", str(error))
        return
    assert all(isinstance(text, str) for text in printed(plan, op))
    draw = random.Random(seed)
    for _ in range(6):
        assert_agrees(program, plan, random_arguments(draw), draw)


@pytest.mark.parametrize("name", EVERYDAY)
def test_an_everyday_kernel_is_accepted_and_keeps_its_meaning(tmp_path, name):
    draw = random.Random(0)
    calls = [CALLS[name](*sizes) for sizes in ((2, 2, 3), (2, 0, 1), (0, 3, 0))]
    program, plan, op = planned(tmp_path, EVERYDAY[name], calls[0])
    assert all(printed(plan, op))
    outcomes = [assert_agrees(program, plan, as_arrays(c), draw) for c in calls]
    assert outcomes[0] not in (None, FAILED)
