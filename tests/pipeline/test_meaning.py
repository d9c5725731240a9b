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


def outcomes_of(folder, seed):
    """What the program and its plans agreed on in some calls. None if it is refused."""
    try:
        program, plan, op = planned(folder, random_kernel(seed))
    except UserError as error:
        assert re.match(r"ops.yaml:\d+:\d+: error: (points|cannot show)", str(error))
        return None
    assert all(isinstance(text, str) for text in printed(plan, op))
    draw = random.Random(seed)
    return [
        assert_agrees(program, plan, random_arguments(draw), draw) for _ in range(6)
    ]


def test_random_kernels_keep_their_meaning(tmp_path):
    accepted = []
    for seed in SHORT:
        try:
            accepted += filter(None, [outcomes_of(tmp_path / str(seed), seed)])
        except Exception as error:
            error.add_note(f"with seed {seed}:\n{random_kernel(seed)}")
            raise
    computed = [o for calls in accepted for o in calls if o not in (None, FAILED)]
    assert len(accepted) >= 20 and len(computed) >= 50


@pytest.mark.parametrize("name", EVERYDAY)
def test_an_everyday_kernel_is_accepted_and_keeps_its_meaning(tmp_path, name):
    draw = random.Random(0)
    calls = [CALLS[name](*sizes) for sizes in ((2, 2, 3), (2, 0, 1), (0, 3, 0))]
    program, plan, op = planned(tmp_path, EVERYDAY[name], calls[0])
    assert all(printed(plan, op))
    outcomes = [assert_agrees(program, plan, as_arrays(c), draw) for c in calls]
    assert outcomes[0] not in (None, FAILED)
