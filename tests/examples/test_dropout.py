"""examples/dropout agrees with plain torch, given the same mask."""

import math

import pytest
import torch

from support import philox
from support.examples import marks
from support.projects import assert_identical, load_library

pytestmark = marks("dropout")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("p", [0, 0.1, 1])
def test_values_and_gradients(device, dtype, p):
    x, residual, seed = torch.randn(3, 37, 129).to(device, dtype)
    tensors = x.requires_grad_(), residual.requires_grad_()
    kept = (philox.pointwise(philox.next_key(device), 2, x.shape) >= p).to(device)
    found = load_library("dropout").dropout_add(*tensors, p)
    expected = (residual + x.float() * kept / ((1 - p) or 1)).to(dtype)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(y, tensors, seed) for y in (found, expected))
    torch.testing.assert_close(*gradients)
    assert abs(kept.float().mean() - (1 - p)) < 0.02


def test_evaluation_drops_nothing(device):
    x, residual = torch.randn(2, 100, device=device)
    assert_identical(
        load_library("dropout").dropout_add(x, residual, 0.5, False), x + residual
    )


def test_a_probability_is_checked():
    with pytest.raises(RuntimeError, match="p must be between 0 and 1"):
        load_library("dropout").dropout_add(torch.ones(1), torch.ones(1), 1.5)


def test_rounding_is_right_on_average(device):
    x = torch.tensor([1 + 2**-9, -1 - 3 * 2**-9], device=device, requires_grad=True)
    rounded = load_library("dropout").round_to_bf16(x.expand(2**16, 2))
    assert rounded.float().abs().unique().tolist() == [1, 1 + 2**-7]
    torch.testing.assert_close(rounded.float().mean(0), x, rtol=0, atol=2**-13)
    assert torch.autograd.grad(rounded.float().mean(0).sum(), x)[0].tolist() == [1, 1]


def test_what_bf16_holds_stays(device):
    x = torch.tensor([0, -0.0, 1.5, math.inf, -math.inf, math.nan], device=device)
    assert_identical(load_library("dropout").round_to_bf16(x), x.bfloat16())
