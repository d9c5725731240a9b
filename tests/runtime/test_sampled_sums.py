"""Compiled sums through sampled positions and indices, on each of their paths."""

import pytest
import torch

from support.projects import assert_identical, load_large
from support.simulator import load_simulated


@pytest.fixture
def ops():
    return load_large("resampling")


def whole(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape).float()


def splat_by_torch(x, at, height, width):
    def tents(positions, size):
        return (1 - (positions[..., None] - torch.arange(size)).abs()).clamp(min=0)

    weights = tents(at[..., 0], height), tents(at[..., 1], width)
    return torch.einsum("ncij,nijy,nijx->ncyx", x.float(), *weights).to(x.dtype)


def check_splat(ops, device, dtype):
    for channels, layout in (3, torch.contiguous_format), (20, torch.channels_last):
        x = whole(2, channels, 5, 45).to(dtype, memory_format=layout)
        at = torch.randint(-6, 32, (2, 5, 45, 2)) / 4
        at[1] = at[1].clamp(2, 3)
        actual = ops.splat(x.to(device), at.to(device), 6, 7)
        assert torch.equal(actual.cpu(), splat_by_torch(x, at, 6, 7))


def check_row_sums(ops, device):
    # On CUDA: one copy, one a row with 1, 4 and 2 squads, fixed point, a sort, turns.
    for rows, count, bins in [
        *[(3, 200, 5), (160, 200, 20), (3, 9000, 1100), (2, 5000, 6000)],
        *[(2, 33000, 7000), (3, 5000, 30000), (40, 70, 90), (0, 5, 5), (2, 0, 5)],
    ]:
        x, index = whole(count, rows).T, torch.randint(bins, (rows, count))
        expected = torch.zeros(rows, bins).scatter_add(1, index, x)
        for given in x, x.contiguous():
            actual = ops.row_sums(given.to(device), index.to(device), bins)
            assert torch.equal(actual.cpu(), expected)


def check_spread(ops, device):
    for count, width, bins in (700, 5, 9), (5000, 8, 900), (3, 40, 4000):
        x, index = whole(count, width), torch.randint(bins, (count,))
        total = torch.zeros(bins, width).index_add(0, index, x)
        squares = torch.zeros(bins, width).index_add(0, index, (x - total[index]) ** 2)
        actual = ops.spread(x.to(device), index.to(device), bins)
        assert all(map(torch.equal, (t.cpu() for t in actual), (total, squares)))


def test_a_splat_of_halves_rounds_once(ops, device):
    check_splat(ops, device, torch.bfloat16)


@pytest.mark.parametrize("check", [check_row_sums, check_spread])
def test_sums_through_an_index_are_torchs(ops, device, check):
    check(ops, device)


def test_so_are_all_those_on_the_simulator():
    ops = load_simulated("resampling")
    check_splat(ops, "cpu", torch.bfloat16)
    check_row_sums(ops, "cpu")
    check_spread(ops, "cpu")
    with pytest.raises(RuntimeError, match="index 90 is out of range"):
        ops.row_sums(whole(40, 70), torch.full((40, 70), 90), 90)


def test_the_thread_count_changes_no_bit(ops, set_threads):
    x, index = torch.randn(300_000), torch.randint(500, (300_000,))
    image, at = torch.randn(1, 5, 90, 300).bfloat16(), torch.rand(1, 90, 300, 2) * 9

    def results(threads):
        set_threads(threads)
        return [
            ops.histogram(x, index, 500),
            ops.histogram(x, index * 200, 100_000),
            ops.row_sums(x[None], index[None], 500),
            *ops.spread(x.view(-1, 20), index[:15_000], 500),
            ops.splat(image, at, 9, 9),
        ]

    expected = results(1)
    totals = torch.zeros(500).double().index_add(0, index, x.double()).float()
    torch.testing.assert_close(expected[0], totals, rtol=0, atol=1e-3)
    for threads in 2, 9:
        for ours, theirs in zip(results(threads), expected, strict=True):
            assert_identical(ours, theirs)
    index[77] = 500
    with pytest.raises(RuntimeError, match="index 500 is out of range"):
        ops.row_sums(x[None], index[None], 500)
