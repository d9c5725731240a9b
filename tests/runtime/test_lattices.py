"""Compiled local arrays and dynamic programs agree with plain torch."""

import subprocess
import sys

import pytest
import torch

from support import array_cases, lattice_cases
from support.projects import BUILT, load_library


@pytest.fixture(scope="module")
def lattices():
    return load_library("lattices")


def assert_agrees(op, oracle, device, *arguments):
    def outcome(function, device, dtype):
        given = [
            a.to(device, dtype if a.is_floating_point() else None) for a in arguments
        ]
        inputs = [a.requires_grad_() for a in given if a.is_floating_point()]
        result = function(*given)
        seed = torch.arange(result.numel()).cos().view(result.shape).to(result)
        found = result, *torch.autograd.grad(result, inputs, seed)
        return [each.detach().cpu().double() for each in found]

    expected = outcome(oracle, "cpu", torch.float64)
    actual = outcome(op, device, torch.float32)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("k", [1, 4, 7])
def test_top_k(lattices, device, k):
    x = torch.randn(37, 19)
    assert torch.equal(lattices.top(x.to(device), k)[1].cpu(), x.topk(k).indices)
    assert_agrees(lambda x: lattices.top(x, k)[0], lambda x: x.topk(k)[0], device, x)


def test_attention(lattices, device):
    q, (k, v) = torch.randn(37, 5), torch.randn(2, 37, 9, 5)
    lengths = torch.randint(1, 10, [37])
    assert_agrees(lattices.attend, array_cases.attention, device, q, k, v, lengths)


def test_selective_scan(lattices, device):
    given = torch.rand(9, 37), -torch.rand(37, 3), *torch.randn(2, 9, 3)
    assert_agrees(lattices.selective_scan, array_cases.selective_scan, device, *given)


def test_transducer(lattices, device):
    scores = torch.randn(2, 19, 4, 3)
    lengths = torch.randint(2, 5, [19]), torch.randint(3, [19])
    assert_agrees(
        lattices.transducer, lattice_cases.transducer, device, *scores, *lengths
    )


def test_warping(lattices, device):
    assert_agrees(
        lattices.warping, lattice_cases.warping, device, torch.rand(3, 21, 18)
    )


@pytest.mark.parametrize("size", [3, 5])
def test_subscripts_from_data(lattices, device, size):
    bins = torch.randint(size, [37, 11])
    expected = torch.nn.functional.one_hot(bins).sum(1).amax(1)
    assert torch.equal(lattices.counts(bins.to(device), size).cpu(), expected)


@pytest.mark.parametrize("size", [3, 5])
def test_a_subscript_out_of_range_is_an_error(lattices, size):
    with pytest.raises(Exception, match="index 5 is out of range for seen"):
        lattices.counts(torch.tensor([[0, 5]]), size)


def test_the_test_command_interprets_an_array_in_memory(lattices):
    command = [sys.executable, "-m", "opforge", "test", BUILT / "lattices"]
    words = "attend and cpu and values"
    done = subprocess.run([*command, "-k", words], capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout


def test_opcheck(lattices, device):
    x = torch.randn(3, 9, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.lattices.top.default, (x, 5))
