"""Where a GPU's block applies a row's terms, it gives the sequential loop's bits."""

import numpy
import pytest
import torch

from support.projects import assert_identical, load_library
from support.scatter_cases import SPREADS, indices
from support.simulator import load_simulated

# Rows, elements and terms: rows that share a block, and blocks of up to 1,024 threads.
SIZES = [(37, 9, 5), (3, 90, 200), (1, 400, 1100)]


@pytest.fixture(
    params=["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def turns(request):
    """The package, and the device of its tensors."""
    if request.param == "simulator":
        return load_simulated("turns"), "cpu"
    return load_library("turns"), request.param


def added_in_order(start, index, source):
    wide = torch.promote_types(start.dtype, torch.float32)
    sums, rows = start.to(wide, copy=True), numpy.arange(len(start))[:, None]
    numpy.add.at(sums.numpy(), (rows, index.numpy()), source.to(wide).numpy())
    return sums.to(start.dtype)


def assert_adds_in_order(turns, *arguments):
    ops, device = turns
    actual = ops.add_along(*(each.to(device) for each in arguments))
    assert_identical(actual.cpu(), added_in_order(*arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "elements", "terms"), SIZES)
def test_a_sum_rounds_as_the_loop_does(turns, dtype, rows, elements, terms):
    start, source = torch.randn(rows, elements), torch.randn(rows, terms)
    for spread in SPREADS:
        index = indices(spread, elements, rows, terms)
        assert_adds_in_order(turns, start.to(dtype), index, source.to(dtype))


@pytest.mark.parametrize("shape", [(70, 9000, 20_000), (3000, 300, 700)])
def test_so_does_one_that_fills_the_device(cuda, shape):
    rows, elements, terms = shape
    start, source = torch.randn(rows, elements), torch.randn(rows, terms)
    for spread in SPREADS:
        index = indices(spread, elements, rows, terms)
        assert_adds_in_order((load_library("turns"), cuda), start, index, source)


def test_subnormal_numbers_are_not_flushed(turns):
    tiny = torch.finfo(torch.float32).tiny
    start = torch.tensor([[0, tiny / 4, tiny / 4, 1.5 * tiny]])
    index = torch.tensor([[0, 0, 1, 2, 3]])
    source = torch.tensor([[tiny / 8, tiny / 8, 0, 2.0**-100, -tiny]])
    assert_adds_in_order(turns, start, index, source)


@pytest.mark.parametrize(("rows", "elements", "terms"), SIZES)
def test_the_last_store_wins_and_alone_has_a_gradient(turns, rows, elements, terms):
    ops, device = turns
    source = torch.randn(rows, terms).half().requires_grad_()
    seed, numbers = torch.randn(rows, elements).half(), torch.arange(1, terms + 1)
    for spread in SPREADS:
        index = indices(spread, elements, rows, terms)
        last = index.new_zeros(rows, elements)
        last.scatter_reduce_(1, index, numbers.expand(rows, terms), "amax")
        expected = torch.nn.functional.pad(source, [1, 0]).gather(1, last)
        actual = ops.put_along(source.to(device), index.to(device), elements).cpu()
        assert_identical(actual, expected)
        gradients = (torch.autograd.grad(y, source, seed) for y in (actual, expected))
        torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(5, 300), (1, 33_000)], ids=["scatter", "gather"])
def test_a_winner_gets_the_gradient_of_its_windows(turns, shape):
    ops, device = turns
    x = torch.randn(shape).bfloat16().requires_grad_()
    peaks = ops.window_peaks(x.to(device), 9, 2).cpu()
    # Their sums are exact in float32, but not in bfloat16.
    seed = torch.randint(-255, 256, peaks.shape).bfloat16()
    winners = x.unfold(1, 9, 2).argmax(2) + 2 * torch.arange(peaks.size(1))
    expected = added_in_order(torch.zeros(x.shape).bfloat16(), winners, seed)
    assert torch.equal(torch.autograd.grad(peaks, x, seed)[0], expected)
