"""Compiled rows agree with plain torch, whether they fit on the chip or take chunks."""

import math

import pytest
import torch

from opforge.testing.checks.repeats import threads
from support import row_cases as cases
from support.projects import assert_identical, load_large, ops_of
from support.simulator import load_simulated

# Around what a team or a stack keeps, with and without a short last vector.
LENGTHS = [5, 8, 264, 1001, 4096, 4104, 8192, 16384, 16385, 70_000]


@pytest.fixture(params=["compiled", "simulated"])
def rows(request, device):
    if request.param == "compiled":
        return load_large("rows")
    if device != "cpu":
        pytest.skip("the simulator takes CPU tensors")
    return load_simulated("rows")


def assert_agrees(rows, name, given, device, **tolerances):
    x, *others = given
    moved = (each.to(device) if torch.is_tensor(each) else each for each in given)
    actual = getattr(rows, name)(*moved).cpu()
    expected = getattr(cases, name)(x.double(), *others).to(x.dtype)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


@pytest.mark.parametrize("name", ops_of("rows"))
def test_values(rows, device, name):
    atol = 1e-30 if name in ("softmax", "tempered") else 1e-5
    for length in LENGTHS:
        given = cases.arguments(name, 3, length)
        assert_agrees(rows, name, given, device, rtol=2e-5, atol=atol)


def test_halves(rows, device):
    for length in LENGTHS:
        x = torch.randn(3, length).bfloat16()
        assert_agrees(rows, "softmax", [x], device, rtol=2**-7, atol=0)


@pytest.mark.parametrize("name", ["softmax", "standardized"])
def test_gradients(rows, device, name):
    for length in 264, 1001, 4096, 70_000:
        x = torch.randn(3, length, dtype=torch.float64, requires_grad=True)
        seed, own = torch.randn(3, length), x.detach().float().to(device)
        result = getattr(rows, name)(own.requires_grad_())
        [actual] = torch.autograd.grad(result, own, seed.to(device))
        [expected] = torch.autograd.grad(getattr(cases, name)(x), x, seed.double())
        atol = 1e-5 * expected.abs().max().item()
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("length", [264, 70_000])
@pytest.mark.parametrize("name", ["softmax", "tempered", "smoothed_loss"])
def test_infinities_and_nans_are_the_bodys_own(rows, device, name, length):
    x, *others = cases.arguments(name, 6, length)
    x[0, : length * 3 // 4] = x[1] = x[2, 9:] = -math.inf
    x[3, -20:], x[4, :20] = math.inf, math.nan
    x[5, : length // 2] -= 500
    assert_agrees(rows, name, [x, *others], device, rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("name", ["softmax", "standardized"])
def test_a_row_has_the_same_bits_wherever_it_starts(rows, device, name):
    """A GPU keeps only a row that is aligned."""
    for length in 264, 4096:
        shifted = torch.randn(length + 1).to(device)[None, 1:]
        op = getattr(rows, name)
        assert_identical(op(shifted), op(shifted.clone()))


def test_masses_meet_in_one_order_whoever_adds_them():
    softmax, x = load_large("rows").softmax, 3 * torch.randn(16, 70_000)
    with threads(3):
        assert_identical(softmax(x[1:2]), softmax(x)[1:2])
