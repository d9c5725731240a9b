"""Where the order-dependent ops differ from torch on purpose. The docs list each."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import opforge_ops


@pytest.fixture(autouse=True)
def overridden():
    with opforge_ops.override(strict=True):
        yield


def leaf(device, *values):
    return torch.tensor(values, dtype=torch.float64, device=device).requires_grad_()


def test_only_the_value_that_stays_has_a_gradient(device):
    values, at = leaf(device, 1, 2, 3), torch.tensor([1, 1, 0], device=device)
    for result in (
        values.new_zeros(2).index_put((at,), values),
        values.new_zeros(2).put(at, values),
        F.max_unpool1d(values[None], at[None], 1, output_size=[1, 1, 3])[0, :2],
    ):
        assert result.tolist() == [3, 2]
        assert torch.autograd.grad(result.sum(), values)[0].tolist() == [0, 1, 1]


def test_an_element_that_is_left_out_takes_no_share_of_a_tie(device):
    x, source = leaf(device, 5, 7), leaf(device, 5)
    index = torch.tensor([0], device=device)
    y = x.scatter_reduce(0, index, source, "amax", include_self=False)
    gradients = torch.autograd.grad(y.sum(), [x, source])
    assert [each.tolist() for each in gradients] == [[0, 1], [1]]


def test_a_source_may_be_larger_than_its_index_in_the_backward_too(device):
    x, source = leaf(device, 2), leaf(device, 3, 4)
    y = x.scatter_reduce(0, torch.tensor([0], device=device), source, "prod")
    assert torch.autograd.grad(y, source)[0].tolist() == [2, 0]


def test_the_winner_of_a_window_of_minus_infinity_lies_in_it(device):
    x = torch.full([1, 2, 1, 1, 2], -math.inf, device=device).movedim(-1, 1)
    assert F.max_pool3d(x, 1, return_indices=True)[1][0, 0].flatten().tolist() == [0, 1]


def test_a_window_that_holds_only_padding_has_no_winner(device):
    x = torch.ones(1, 1, 1, 1, device=device, requires_grad=True)
    y, at = F.max_pool3d(x, (1, 1, 2), 1, (0, 0, 1), 2, return_indices=True)
    assert (y.item(), at.item()) == (-math.inf, -1)
    assert torch.autograd.grad(y, x)[0].item() == 0


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_a_coordinate_that_is_not_finite_reads_zero(device, mode):
    grid = torch.tensor([[[[math.nan, 0], [0, math.inf], [-1e30, 0]]]], device=device)
    y = F.grid_sample(grid.new_ones(1, 1, 3, 3), grid, mode, align_corners=False)
    assert y.flatten().tolist() == [0, 0, 0]


def test_the_gradient_of_ctc_is_that_of_its_own_input(device):
    log_probs = leaf(device, [[-1, -2]])
    targets = torch.tensor([[1]], device=device)
    loss = F.ctc_loss(log_probs, targets, [1], [1])
    assert loss.item() == 2
    assert torch.autograd.grad(loss, log_probs)[0].flatten().tolist() == [0, -1]


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_a_target_that_cannot_fit_spoils_no_other_sample(device, zero_infinity):
    logits = torch.randn(2, 2, 3, device=device, requires_grad=True)
    targets = torch.tensor([[1, 1], [1, 2]], device=device)
    losses = F.ctc_loss(
        logits.log_softmax(2), targets, [2, 2], [2, 2], 0, "none", zero_infinity
    )
    [gradient] = torch.autograd.grad(losses.sum(), logits)
    assert losses[0].item() == (0 if zero_infinity else math.inf)
    assert not gradient[:, 0].any() if zero_infinity else gradient[:, 0].isnan().any()
    expected = logits[:, 1].softmax(1) - torch.eye(3, device=device)[1:]
    torch.testing.assert_close(gradient[:, 1], expected)


def test_a_histogram_of_halves_counts_exactly(device):
    x = torch.ones(4096, dtype=torch.bfloat16, device=device)
    assert torch.histc(x, 1, 0, 2).item() == 4096


def test_the_other_results_of_a_bag(device):
    weight = leaf(device, [1], [4], [2])
    indices, offsets = (
        torch.tensor(x, device=device) for x in ([0, 1, 1, 2], [0, 2, 2])
    )
    results = torch.embedding_bag(
        weight, indices, offsets, False, 2, False, None, False, 0
    )
    assert [each.flatten().tolist() for each in results] == [
        [4, 0, 4],
        [0, 0, 2, 2],
        [1, 0, 2],
        [1, 0, 1],
    ]


def test_a_bad_index_stores_nowhere(device):
    x, rows = torch.zeros(2, 3, device=device), torch.tensor([0, 2, 0], device=device)
    # The first position would lie in the tensor, in the next row.
    with pytest.raises(RuntimeError, match="out of bounds"):
        x[rows, torch.tensor([3, 0, -4], device=device)] = x.new_ones(3)
        opforge_ops.synchronize()
    with contextlib.suppress(RuntimeError):  # Each kernel on the way may report one.
        opforge_ops.synchronize()
    assert not x.any()


def test_a_store_does_not_copy_its_target():
    cache, rows = torch.zeros(4, 3, 1000, 8), torch.arange(4)
    with profile(profile_memory=True) as recorded:
        cache[rows, :, rows * 7] = torch.ones(4, 3, 8)
    assert max(event.cpu_memory_usage for event in recorded.events()) < 4000
    assert cache.sum(2).eq(1).all() and cache[2, :, 14].eq(1).all()
