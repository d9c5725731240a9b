"""Scans and sweeps agree with plain torch, and keep their bits in any batch."""

import pytest
import torch

from opforge.testing.checks.repeats import threads
from support import sequence_cases as cases
from support.projects import assert_identical, load_large, ops_of
from support.simulator import load_simulated

OPS = ops_of("sequences")
DIFFERENTIATED = {"recurrence", "oscillator", "state_space"}


@pytest.fixture(scope="module")
def compiled():
    return load_large("sequences")


@pytest.fixture(scope="module")
def simulated():
    return load_simulated("sequences")


def assert_agrees(library, name, given, device="cpu"):
    def outcome(function, device, dtype):
        def moved(x):
            if not torch.is_tensor(x):
                return x
            if x.dtype != torch.float32:
                return x.to(device)
            return x.detach().to(device, dtype).requires_grad_(name in DIFFERENTIATED)

        own = list(map(moved, given))
        result = function(*own)
        found = [result] if torch.is_tensor(result) else list(result)
        if name in DIFFERENTIATED:
            seed = torch.arange(result.numel()).cos().view(result.shape).to(result)
            found += torch.autograd.grad(
                result, list(filter(torch.is_tensor, own)), seed
            )
        return [each.detach().cpu().double() for each in found]

    expected = outcome(getattr(cases, name), "cpu", torch.float64)
    actual = outcome(getattr(library, name), device, torch.float32)
    for own, wanted in zip(actual, expected, strict=True):
        scale = float(wanted.abs().max()) if wanted.numel() else 0
        torch.testing.assert_close(own, wanted, rtol=1e-4, atol=2e-5 * scale)


@pytest.mark.parametrize("length", [2, 16, 37, 64, 300])
@pytest.mark.parametrize("name", OPS)
def test_values_and_gradients(compiled, device, name, length):
    assert_agrees(compiled, name, cases.arguments(name, length), device)


@pytest.mark.parametrize("length", [5, 16, 37, 128, 603])
@pytest.mark.parametrize("name", OPS)
def test_cuda_code(simulated, name, length):
    assert_agrees(simulated, name, cases.arguments(name, length))


@pytest.mark.parametrize("name", ["recurrence", "running", "state_space"])
def test_long_rows_in_chunks(compiled, simulated, device, name):
    assert_agrees(compiled, name, cases.arguments(name, 2**17 + 77, rows=2), device)
    assert_agrees(simulated, name, cases.arguments(name, 8192 + 77, rows=1))


def test_a_scan_along_an_outer_axis(compiled, simulated, device):
    for library, on, length in (compiled, device, 2**17 + 5), (simulated, "cpu", 333):
        a, x, _ = cases.arguments("recurrence", length, rows=5)
        given = a.T.contiguous()[None], x.T.contiguous()[None], 1
        assert_agrees(library, "recurrence", given, on)


def assert_is_batch_invariant(library, length, rows, device="cpu"):
    a, x, dim = cases.arguments("recurrence", length, rows)

    def outcome(a, x):
        a, x = (each.clone().to(device).requires_grad_() for each in (a, x))
        result = library.recurrence(a, x, dim)
        return result, *torch.autograd.grad(result, (a, x), x.detach())

    with threads(1):
        alone = outcome(a[1:2], x[1:2])
    with threads(3):
        for together, own in zip(outcome(a, x), alone, strict=True):
            assert_identical(together[1:2], own)


@pytest.mark.parametrize(("length", "rows"), [(9, 200), (101, 300), (2**17 + 1, 3)])
def test_a_row_has_its_bits_in_any_batch(compiled, device, length, rows):
    assert_is_batch_invariant(compiled, length, rows, device)


@pytest.mark.parametrize(("length", "rows"), [(101, 40), (8193, 2)])
def test_so_it_has_in_cuda_code(simulated, length, rows):
    assert_is_batch_invariant(simulated, length, rows)


def test_a_range_rounds_as_it_does_in_order(compiled, simulated, device):
    x, gain = cases.arguments("oscillator", 75, rows=9)
    expected = cases.oscillator(x, gain)
    assert_identical(compiled.oscillator(x.to(device), gain.to(device)).cpu(), expected)
    assert_identical(simulated.oscillator(x, gain), expected)


@pytest.mark.parametrize("where", ["compiled", "simulated"])
def test_what_is_not_finite_spreads_as_it_does_in_order(request, where):
    library, length = request.getfixturevalue(where), 200
    # The scales overflow while the value is zero, and underflow after a NaN.
    a = torch.tensor([[1e20], [1e-20]]).repeat(1, length)
    a[0, 0], x = 0, torch.zeros(2, length)
    x[1, 3] = torch.nan
    result = library.recurrence(a, x, 1)
    assert not result[0].any()
    assert result[1].isnan().tolist() == [t >= 3 for t in range(length)]

    done = torch.arange(length).expand(2, -1) == 150
    x[1, 180] = torch.nan
    peak = library.running(x, done)[0]
    assert peak[1].isnan().tolist() == [t <= 3 or 150 < t <= 180 for t in range(length)]


@pytest.mark.parametrize("where", ["compiled", "simulated"])
@pytest.mark.parametrize("stop", [101, 2**62])
def test_a_segment_past_the_end_is_bad_data(request, where, stop):
    x, offsets = torch.ones(100).bfloat16(), torch.tensor([0, 40, stop])
    with pytest.raises((IndexError, RuntimeError), match="is out of range for x"):
        request.getfixturevalue(where).segment_sums(x, offsets)
