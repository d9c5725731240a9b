"""Compiled sums, subscripts, powers and ranges agree with Python's integers."""

import math

import pytest
import torch

from support.projects import load_library
from support.range_cases import SHORT_RANGES, wrapped


@pytest.fixture(scope="module")
def integers():
    return load_library("integers")


def test_sums_and_products_of_bytes_are_i64(integers, device):
    x = torch.randint(200, 256, (70, 300), dtype=torch.uint8, device=device)
    x[0] = 255
    for each in (x, x.T.contiguous().T):
        summed, looped, product = integers.totals(each)
        assert summed[0] == 76500
        assert torch.equal(summed, x.sum(1)) and torch.equal(looped, x.sum(1))
        assert torch.equal(product, x[:, :5].prod(1))


def take(integers, device, length, ids, dtype, scale):
    flat = torch.full((1,), 7, dtype=torch.uint8, device=device).expand(length)
    ids = torch.tensor(ids, dtype=dtype, device=device)
    results = integers.take_scaled(flat, ids, scale)
    integers.synchronize()
    return [result.tolist() for result in results]


def test_a_subscript_from_an_i32_does_not_wrap(integers, device):
    ids = [0] * 40 + [1024]
    assert take(integers, device, 2**32 + 1, ids, torch.int32, 3) == [[7] * 41] * 2
    with pytest.raises(Exception, match="index 4294967296 is out of range"):
        take(integers, device, 2**32, ids, torch.int32, 3)


@pytest.mark.parametrize(("bad", "scale"), [(2**42, 0), (4, 2**62), (2, -(2**63))])
def test_a_subscript_that_overflows_i64_is_an_error(integers, device, bad, scale):
    with pytest.raises(Exception, match="a subscript of flat overflows i64"):
        take(integers, device, 2**30, [0] * 40 + [bad], torch.int64, scale)


def test_the_host_refuses_an_argument_that_would_overflow(integers, device):
    x = torch.arange(9, device=device)
    step = 2**61 - 1
    assert integers.every(x, step).tolist() == [i * step % 9 for i in range(5)]
    with pytest.raises(Exception, match="a subscript of x overflows i64"):
        integers.every(x, step + 1)


def test_that_check_leaves_a_size_symbolic(integers):
    class Model(torch.nn.Module):
        def forward(self, x):
            return integers.every(x, 3)

    shapes = [[torch.export.Dim.DYNAMIC]]
    program = torch.export.export(Model(), (torch.arange(9),), dynamic_shapes=shapes)
    assert program.module()(torch.arange(14)).tolist() == [0, 3, 6, 9, 12, 1, 4]


@pytest.mark.parametrize("bits", [3, 0, -3, 70, -70, 200])
def test_a_power_of_integers_that_meets_a_float(integers, device, bits):
    x = torch.ones(40, device=device, requires_grad=True)
    expected = torch.full_like(x, 2.0**-bits)
    y = integers.quantum(x, bits)
    assert torch.equal(y, expected)
    for create_graph in (True, False):
        [found] = torch.autograd.grad(y, x, x, True, create_graph)
        assert torch.equal(found, expected)


def test_a_negative_exponent_is_no_integer(integers, device):
    x = torch.tensor([5], device=device)
    assert integers.quantum(x, -3).item() == 40
    with pytest.raises(Exception, match="the exponent is negative"):
        integers.quantum(x, 3)


def test_a_kernel_of_f64_tensors_computes_in_f64(integers, device):
    x = torch.ones(3, dtype=torch.float64, device=device)
    assert integers.normalised(x).tolist() == [1 / math.sqrt(3)] * 3


def test_ranges_whose_bounds_are_data(integers, device):
    bounds = torch.tensor(SHORT_RANGES, device=device)
    counts = [len(range(*each)) for each in SHORT_RANGES]
    totals = [wrapped(sum(range(*each))) for each in SHORT_RANGES]
    found = integers.walk(*bounds.unbind(1))
    assert [each.tolist() for each in found] == [counts, totals, counts]
    for rows in (bounds, bounds.T.contiguous().T):
        assert [each.tolist() for each in integers.walk_rows(rows)] == [counts, totals]


def test_ranges_whose_bounds_are_arguments_and_their_gradients(integers, device):
    x = torch.full((20,), 2.0, dtype=torch.float64, device=device, requires_grad=True)
    for bounds in SHORT_RANGES:
        y, count = integers.walk_powers(x, *bounds), len(range(*bounds))
        [gradient] = torch.autograd.grad(y.sum(), x)
        assert y.tolist() == [2**count + 2 * count] * 20, bounds
        assert gradient.tolist() == [count * 2 ** (count - 1) + count] * 20, bounds
