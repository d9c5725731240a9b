"""Searches, scans, lists and arguments with built-ins' names, against plain torch."""

import math

import pytest
import torch

from support.projects import assert_identical, load_library


@pytest.fixture(scope="module")
def scans():
    return load_library("scans")


def with_ties(*shape):
    return torch.randint(-9, 9, shape).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(70, 37), (3, 70001), (70001, 3), (1, 1)])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_peak_and_its_first_place(scans, device, dtype, shape, dim):
    x = with_ties(*shape).to(dtype)
    x[0], x[-1, -2:] = -math.inf, math.nan
    given = x.to(device, copy=True).requires_grad_()
    value, index = scans.peak(given, dim)
    expected = x.max(dim)
    assert_identical(value.detach().cpu(), expected.values)
    assert_identical(index.cpu(), expected.indices)
    seed = torch.rand_like(expected.values)
    value.backward(seed.to(device))
    winners = expected.indices.unsqueeze(dim)
    gradient = torch.zeros_like(x).scatter(dim, winners, seed.unsqueeze(dim))
    assert torch.equal(given.grad.cpu(), gradient)


def test_a_search_of_nothing_is_an_error(scans, device):
    with pytest.raises(RuntimeError, match="of an empty sequence"):
        scans.peak(torch.ones(2, 0, device=device), 1)
        scans.synchronize()


@pytest.mark.parametrize("length", [5, 300])
def test_a_filtered_search_that_runs_backward(scans, device, length):
    x, allowed = with_ties(40, length), torch.rand(length) < 0.5
    x[::3] = math.inf
    lengths = torch.randint(length + 1, (40,))
    found = scans.last_lowest(x.to(device), allowed.to(device), lengths.to(device))
    for row, stop, at in zip(x, lengths, found.tolist(), strict=True):
        places = allowed[:stop].nonzero().flatten().flip(0)
        assert at == (places[row[places].argmin()] if len(places) else -1)


@pytest.mark.parametrize("shape", [(33, 5, 7), (2, 300, 131)])
def test_a_search_over_two_axes(scans, device, shape):
    x = torch.randint(200, shape, dtype=torch.uint8)
    x[0] = 0
    flat = x.flatten(1).argmax(1)
    expected = torch.stack([flat // shape[2], flat % shape[2]], 1)
    assert_identical(scans.brightest(x.to(device)).cpu(), expected)


def test_a_scan_over_a_list(scans, device):
    def plain(x, decay, cap):
        h, steps = x.new_zeros(len(x), 3), []
        for column in x.clamp(max=cap).T.flip(0):
            h = decay * h + column[:, None]
            steps.append(h.max(1).values + h[:, 1] + 2 * h[:, 2])
        return torch.stack(steps[::-1], 1)

    inputs = [
        t.to(device).requires_grad_() for t in (torch.randn(19, 23), torch.rand(3))
    ]
    seed = torch.randn(19, 23, device=device)
    results = [f(*inputs, 0.5) for f in (scans.state_space, plain)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(y, inputs, seed) for y in results]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_arguments_with_the_names_of_built_ins(scans, device):
    x, low = torch.randn(50, device=device).requires_grad_(), -torch.rand(50).to(device)
    expected = torch.maximum(x, low).clamp(max=0.5) + 6 + (low > x)
    actual = scans.clip(x, min=low, max=0.5, len=3, type=1)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(y.sum(), x) for y in (actual, expected)]
    torch.testing.assert_close(*gradients)
    shifted = scans.shifted(low, range=[1, 2], sum=4, max=8, check=True)
    torch.testing.assert_close(shifted, low + 11)


def test_a_search_passes_opcheck(scans, device):
    x = torch.randn(4, 5, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.scans.peak.default, (x, 1))
