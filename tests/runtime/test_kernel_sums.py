"""Long reductions and accumulations are right, round once and are reproducible."""

import math

import pytest
import torch

from support import strided
from support.projects import assert_identical
from support.shaped_cases import CASES, as_tuple, assert_right, eighths, noise

LONG = 2**20 + 3
SUMS = [
    case
    for case in CASES
    if case.dtype.is_floating_point
    and case.op
    in (
        *("softmax", "layer_norm", "total", "matmul", "center", "running_sum"),
        *("segments", "margins", "unit_row_sum", "convolve", "overlap_add"),
        *("spread", "wrap", "_reflect_pad_backward"),
    )
]
# Many short rows, a few long ones, and long ones across the layout.
SHAPES_OF_WORK = [(3001, 17, 2), (1, 70_001, 1), (2, 4099, 13)]


def assert_all_identical(results, expected):
    for result, first in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert_identical(result, first)


@pytest.mark.parametrize("shape", [(1, LONG), (3, LONG), (LONG, 3)], ids=str)
def test_a_few_very_long_rows_or_columns(shaped, device, shape):
    x, dim = eighths(*shape).to(device), shape.index(LONG)
    x.select(dim, LONG - 1).fill_(9)
    x.select(dim, LONG // 2).fill_(-9)
    assert_right(shaped, "total", x)
    assert_right(shaped, "margins", x)
    assert_right(shaped, "extremes", x, dim)
    assert_right(shaped, "softmax", x.double(), dim)
    assert_right(shaped, "product", (8 * x).long() | 1, dim)


def test_a_long_row_feeds_the_loop_after_it(shaped, device):
    x = eighths(2, LONG).to(device)
    assert_right(shaped, "layer_norm", x, x[0], x[1])
    assert_right(shaped, "unit_row_sum", x)
    assert_right(shaped, "center", x.double())


def test_long_sums_into_a_few_cells(shaped, device):
    x = eighths(LONG, 3).to(device)
    assert_right(shaped, "unit_row_sum", x.abs())
    assert_right(shaped, "wrap", (8 * x).int().flatten(), 7)
    assert_right(shaped, "matmul", x.double().t(), x.double())
    assert_right(shaped, "segments", x, torch.tensor([1, LONG], device=device))


def test_a_long_scan(shaped, device):
    assert_right(shaped, "running_sum", eighths(2, 70_001).double().to(device), 1)


def test_a_nan_survives_the_split_of_a_long_row(shaped, device):
    x = eighths(4, LONG).to(device)
    x[0, 0] = x[1, LONG // 2] = x[2, -1] = math.nan
    assert_right(shaped, "extremes", x, 1)


def test_4096_bfloat16_ones_sum_to_4096(shaped, device):
    ones = torch.ones(4096, 3, dtype=torch.bfloat16, device=device)
    assert shaped.total(ones[:, 0]).item() == 4096
    assert shaped.margins(ones)[1].tolist() == [4096] * 3
    assert shaped.margins(ones.t())[0].tolist() == [4096] * 3
    assert shaped.margins(ones)[2].item() == 3 * 4096
    assert shaped.wrap(ones.flatten(), 3).tolist() == [4096] * 3


def test_partial_sums_are_not_rounded_to_bfloat16(shaped, device):
    half = eighths(2**16, 2).abs()
    x = torch.cat([half, -half[torch.randperm(len(half))], torch.ones(1, 2)])
    x = x.to(device, torch.bfloat16)
    assert shaped.total(x).item() == 2
    assert shaped.margins(x)[1].tolist() == [1, 1]
    assert shaped.wrap(x.flatten(), 2).tolist() == [1, 1]


def test_integer_sums_wrap(shaped, device):
    x = torch.full([3], 2**31 - 1, dtype=torch.int32, device=device)
    assert shaped.wrap(x, 2).tolist() == [-2, 2**31 - 1]


@pytest.mark.parametrize("case", SUMS, ids=str)
def test_the_thread_count_changes_no_bit(shaped, set_threads, case):
    op = getattr(shaped, case.op)
    for sizes in SHAPES_OF_WORK:
        first, *rest = case.arguments("cpu", sizes, noise)
        for x in (first, strided.transposed(first)):
            set_threads(1)
            expected = op(x, *rest)
            for count in (2, 3):
                set_threads(count)
                assert_all_identical(op(x, *rest), expected)


@pytest.mark.parametrize("case", SUMS, ids=str)
def test_repeating_a_call_on_cuda_changes_no_bit(shaped, cuda, case):
    op = getattr(shaped, case.op)
    for sizes in SHAPES_OF_WORK:
        arguments = case.arguments(cuda, sizes, noise)
        expected = op(*arguments)
        for _ in range(3):
            assert_all_identical(op(*arguments), expected)
