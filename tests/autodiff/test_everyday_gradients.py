"""Kernels that were written with no thought of gradients have them all the same."""

import random
import re

import pytest
import torch

from everyday_cases import CALLS
from gradients import assert_differentiates, derived_ops
from kernels import as_arrays
from support import FIXTURES

HEADER, *OPS = re.split(
    r"(?m)^(?=- func)", (FIXTURES / "everyday/ops.yaml").read_text()
)
EVERYDAY = {
    re.match(r"- func: (\w+)", op)[1]: HEADER + re.sub(r"\b(b?f16|f32)\b", "f64", op)
    for op in OPS
    if re.search(r"types: .*f(16|32|64)", op)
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
