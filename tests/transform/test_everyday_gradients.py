"""Kernels that were written with no thought of gradients have them all the same."""

import random
import re

import pytest
import torch

from support.everyday_cases import CALLS
from support.gradients import assert_differentiates, derived_ops
from support.kernels import as_arrays
from support.projects import ops_of

EVERYDAY = {
    name: re.sub(r"\b(b?f16|f32)\b", "f64", ops)
    for name, ops in ops_of("everyday").items()
    if re.search(r"types: .*f(16|32|64)", ops)
}
# The first has a `while`, and the others return no floats.
for name in ("sort_rows", "argmax", "search", "histogram", "any_all"):
    del EVERYDAY[name]


def without_ties(argument):
    if not isinstance(argument, torch.Tensor) or not argument.is_floating_point():
        return argument
    return argument.double() + torch.rand(argument.shape, dtype=torch.float64) / 32


@pytest.mark.parametrize("name", EVERYDAY)
def test_an_everyday_kernel_is_differentiated(tmp_path, name):
    ops, draw = derived_ops(tmp_path, EVERYDAY[name]), random.Random(0)
    arguments = as_arrays(map(without_ties, CALLS[name](2, 2, 3)))
    assert_differentiates(ops, arguments, draw)
