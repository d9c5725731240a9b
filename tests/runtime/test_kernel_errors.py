"""Arguments that do not fit a kernel's declarations, and data that fails its checks."""

import math
import re

import pytest
import torch

from support.projects import assert_identical
from support.shaped_cases import BF16, F64, I32, I64, assert_right, eighths, on_tensors

ERRORS = (RuntimeError, IndexError)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def assert_says(caught, *patterns):
    """Each pattern is there as a whole word or number."""
    message = str(caught.value).split("\nException raised from")[0]
    for pattern in patterns:
        assert re.search(rf"(?<![\w-])({pattern})(?!\w)", message, re.I), message


SELF = "self|input"
FLOAT32, FLOAT64 = "float32|f32|float", "float64|f64|double"

# What is wrong: the op, its arguments, and what the message must hold.
MISFITS = {
    "a size": ("layer_norm", (ones(2, 13), ones(17)), ["weight", 13, 17]),
    "an optional's size": ("layer_norm", (ones(2, 13), None, ones(1)), ["bias", 13, 1]),
    "an inner size": (
        "matmul",
        (ones(2, 13, dtype=F64), ones(17, 2, dtype=F64)),
        ["other", 13, 17],
    ),
    "a multiple": ("add_to_odd", (ones(26), ones(17)), ["source", "13|26", 17]),
    "an odd size": ("silu_and_mul", (ones(4, 13),), ["x", 2, 13]),
    "a size less than its offset": (
        "segments",
        (ones(3, 2), ones(0, dtype=I64)),
        ["offsets", 0],
    ),
    "a group's size": ("add_to_odd", (ones(13, 4), ones(17, 2)), ["source", 13, 17]),
    "a group that would broadcast": (
        "add_to_odd",
        (ones(13, 4), ones(1, 2)),
        ["source", 13, 1],
    ),
    "a group's rank": ("add_to_odd", (ones(5, 5, 4), ones(5, 2)), ["source"]),
    "too many axes": ("margins", (ones(5, 6, 7),), [SELF, 2, "3|5, 6, 7"]),
    "too few axes": ("transpose", (ones(5),), [SELF, 2, "1|5"]),
    "no axes": ("square_steps", (ones(),), [SELF]),
    "a dim too high": ("softmax", (ones(5, 6, 7), 3), ["dim|dimension", 3]),
    "a dim too low": ("softmax", (ones(5, 6, 7), -4), ["dim|dimension", -4]),
    "a dim of a 0-d tensor": ("softmax", (ones(), 1), ["dim|dimension", 1]),
    "a dtype": ("transpose", (ones(2, 2, dtype=F64),), [SELF, FLOAT32, FLOAT64]),
    "two dtypes for one variable": (
        "_softmax_backward",
        (ones(2), ones(2, dtype=F64), 0),
        ["y", FLOAT32, FLOAT64],
    ),
    "a second variable": (
        "causal_conv",
        (ones(1, 2, 3), ones(2, 4, dtype=BF16)),
        ["weight", FLOAT32, "bfloat16|bf16"],
    ),
    "a fixed dtype": (
        "pick",
        (ones(3), 0, ones(3, dtype=I32)),
        ["index", "int64|i64|long", "int32|i32|int"],
    ),
    "a float index": ("take", (ones(3), 0, ones(3)), ["index", FLOAT32]),
    "a static value": (
        "segments",
        (ones(3, 2), ones(2, dtype=I64), "median"),
        ["mode", "mean", "max", "median"],
    ),
    "a check on sizes": (
        "rotate",
        (ones(1, 4), ones(dtype=I64), ones(3, 6)),
        ["the table is wider than a head"],
    ),
    "a check on a scalar": ("wrap", (ones(3, dtype=I32), 0), ["must be positive"]),
    "a check before a negative size": (
        "wrap",
        (ones(3, dtype=I32), -2),
        ["must be positive"],
    ),
    "a check with no work to do": (
        "reflect_pad",
        (ones(0, 3, dtype=F64), 3),
        ["the padding must be shorter than the row"],
    ),
    "a check on the leading group": (
        "pick",
        (ones(2, 3, 5, 2), 2, ones(1, 4, 5, 2, dtype=I64)),
        ["the index is larger than the input"],
    ),
    "a check on the trailing group": (
        "pick",
        (ones(2, 5, 3, 2), 1, ones(2, 5, 2, 3, dtype=I64)),
        ["the index is larger than the input"],
    ),
    "groups of different ranks": (
        "pick",
        (ones(2, 3), 0, ones(2, dtype=I64)),
        ["index"],
    ),
}


def assert_misfit_is_refused(shaped, device, misfit):
    op, arguments, patterns = MISFITS[misfit]
    with pytest.raises(ERRORS) as caught:
        getattr(shaped, op)(*on_tensors(lambda tensor: tensor.to(device), arguments))
    assert_says(caught, op, *patterns)


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_misfit_is_refused_in_the_call(shaped, device, misfit):
    assert_misfit_is_refused(shaped, device, misfit)


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_misfit_is_refused_on_meta_tensors(shaped, misfit):
    assert_misfit_is_refused(shaped, "meta", misfit)


def test_tensors_on_two_devices_are_refused(shaped, cuda):
    with pytest.raises(RuntimeError) as caught:
        shaped.take(ones(3).to(cuda), 0, ones(2, dtype=I64))
    assert_says(caught, "cpu", "cuda")


def fault(shaped, op, *arguments, **keywords):
    """The error of a call with bad data, which on CUDA comes when it is collected."""
    with pytest.raises(ERRORS) as caught:
        getattr(shaped, op)(*arguments, **keywords)
        shaped.synchronize()
    return caught


def test_a_max_of_nothing_is_an_error_without_a_default(shaped, device):
    assert_says(fault(shaped, "extremes", ones(3, 0).to(device), 1), "extremes")


# 2**32 + 1 and its negative would be in range if they were cut to 32 bits.
@pytest.mark.parametrize(
    "bad", [13, 4711, -1, 2**32 + 1, 1 - 2**32, 2**63 - 1, -(2**63)]
)
def test_a_bad_index_is_named_and_later_calls_work(shaped, device, bad):
    x = eighths(13, 13).to(device)
    for position in (0, 20, 36):
        index = torch.arange(37, device=device) % 13
        good = index.clone()
        index[position] = bad
        for dim in (0, 1):
            assert_says(fault(shaped, "take", x, dim, index), "take", bad)
        assert_says(fault(shaped, "pick", x, 1, index.expand(5, 37)), "pick", bad)
        assert_right(shaped, "take", x, 0, good)
    shaped.synchronize()


def test_a_negative_int32_index_is_named(shaped, device):
    index = torch.tensor([0, -7], dtype=I32, device=device)
    assert_says(fault(shaped, "take", ones(9).to(device), 0, index), -7)


def test_no_index_fits_an_empty_axis(shaped, device):
    index = torch.zeros(1, dtype=I64, device=device)
    assert_says(fault(shaped, "take", ones(0, 4).to(device), 0, index), "take", 0)


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_loop_bounds_from_data_cannot_leave_the_tensor(shaped, device, mode):
    x = ones(13, 5).to(device)
    for offsets, says in (
        ([0, 4, 20], "1[3-9]|20"),
        ([-3, 4], "-[1-3]"),
        ([0, 2, 1], "the offsets must not decrease"),
    ):
        offsets = torch.tensor(offsets, device=device)
        assert_says(fault(shaped, "segments", x, offsets, mode), "segments", says)


def test_a_range_that_is_empty_reads_nothing(shaped, device):
    x = torch.full([3, 5], math.nan, device=device)
    result = shaped.segments(x, torch.tensor([99, 99], device=device))
    shaped.synchronize()
    assert_identical(result, x.new_zeros(1, 5))


def test_a_failed_check_on_data_gives_its_message(shaped, device):
    starts = torch.tensor([5] * 40 + [-3], dtype=I32, device=device)
    caught = fault(shaped, "collatz", starts, 100)
    assert_says(caught, "collatz", "the start must be positive")


def test_a_call_that_fails_on_the_cpu_leaves_its_target_alone(shaped):
    x, positions = eighths(20_000, 2, 6), torch.zeros(20_000, dtype=I64)
    starts = torch.full([20_000], 6, dtype=I32)
    positions[-1], starts[-1] = 4711, 0
    before, version, counts = x.clone(), x._version, torch.full_like(starts, -1)
    assert_says(fault(shaped, "rotate_", x, positions, ones(3, 4)), 4711)
    assert_says(fault(shaped, "take", ones(3, 2, 6), 0, positions, out=x), 4711)
    assert_says(fault(shaped, "collatz", starts, 9, out=counts), "positive")
    assert_identical(x, before)
    assert x._version == version
    assert counts.eq(-1).all()


@pytest.mark.parametrize("dim", [0, 1])
def test_on_cuda_a_fresh_result_has_nan_at_the_faults(shaped, cuda, dim):
    x = torch.rand(40, 40, device=cuda) + 1
    index = torch.arange(-5, 45, device=cuda)
    margins = (5, 5, 0, 0) if dim else (0, 0, 5, 5)
    expected = torch.nn.functional.pad(x, margins, value=math.nan)
    # The allocator hands this block out again, so the NaNs are not there by luck.
    torch.zeros_like(expected)
    result = shaped.take(x, dim, index)
    with pytest.raises(ERRORS, match="take"):
        shaped.synchronize()
    shaped.synchronize()
    assert_identical(result, expected)


def test_on_cuda_a_target_keeps_its_values_at_the_faults(shaped, cuda):
    x, table = eighths(3, 2, 6).to(cuda), eighths(4, 4).to(cuda)
    positions = torch.tensor([1, 4711, 2], device=cuda)
    expected = shaped.rotate(x, positions % 4, table)
    expected[1] = x[1]
    shaped.rotate_(x, positions, table)
    torch.cuda.synchronize()
    with pytest.raises(ERRORS, match="4711"):
        shaped.total(x)
    assert_identical(x, expected)


def test_none_for_a_tensor_is_refused_by_name(shaped):
    with pytest.raises(RuntimeError, match="other"):
        shaped.matmul(torch.ones(2, 2, dtype=torch.float64), None)
