"""examples/add_rms_norm agrees with an addition and torch's norm."""

import subprocess
import sys

import pytest
import torch
from torch.nn.functional import rms_norm

from support.examples import marks
from support.projects import BUILT, assert_identical, load_library

pytestmark = marks("add_rms_norm")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(3, 5, 77), (2, 4096), (0, 8)])
def test_both_arguments_are_written(device, dtype, shape):
    x, residual = torch.randn(2, *shape).to(device, dtype)
    weight = torch.randn(shape[-1]).to(device, dtype)
    stream = x + residual
    normed = rms_norm(stream.float(), weight.shape, weight.float(), 1e-5)
    load_library("add_rms_norm").add_rms_norm(x, residual, weight, 1e-5)
    assert_identical(residual, stream)
    torch.testing.assert_close(x, normed.to(dtype))


def test_one_tensor_cannot_be_both(device):
    x = torch.ones(2, 8, device=device)
    with pytest.raises(RuntimeError, match="residual"):
        load_library("add_rms_norm").add_rms_norm(x, x, x[0].clone())
    assert (x == 1).all()


def test_opforge_test_allows_for_a_sum_that_is_read_back_as_a_half():
    load_library("add_rms_norm")
    folder = BUILT / "add_rms_norm"
    command = [sys.executable, "-m", "opforge", "test", folder, "-k", "cpu-values"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout
