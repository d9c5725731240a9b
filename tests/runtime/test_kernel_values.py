"""Kernel ops give their oracles' values at any size, in any layout, along any dim."""

import itertools
import math

import pytest
import torch

from support import strided
from support.projects import assert_identical
from support.shaped_cases import (
    ALONG,
    CASE_OF,
    CASES,
    ORACLES,
    assert_right,
    cases_of,
    eighths,
    on_tensors,
)

LENGTHS = [1, 3, 7, 8, 9, 16, 17, 33, 100, 1025]
NEED_A_LENGTH = ("extremes", "reflect_pad", "_reflect_pad_backward")

every_case = pytest.mark.parametrize("case", CASES, ids=str)


def test_every_op_has_a_case(shaped):
    public = {name for name in shaped.__all__ if not name.endswith("_")}
    assert public - set(CASE_OF) == {"DETERMINISM", "synchronize"}
    assert set(CASE_OF) == set(ORACLES)


@every_case
def test_lengths_around_the_vector_widths(shaped, device, case):
    for n in LENGTHS:
        for sizes in ((3, n, 1), (2, n, 3), (n, 3, 2), (2, 3, n)):
            assert_right(shaped, case.op, *case.arguments(device, sizes))


@every_case
def test_several_tiles_on_two_axes(shaped, device, case):
    for sizes in ((2, 67, 131), (2, 128, 64), (2, 2056, 1), (1, 1, 1)):
        assert_right(shaped, case.op, *case.arguments(device, sizes))


@every_case
def test_any_strides(shaped, device, case):
    for sizes in ((3, 19, 5), (4, 32, 16)):
        first, *rest = case.arguments(device, sizes)
        for arrange in strided.LAYOUTS:
            arranged = on_tensors(arrange, rest)
            assert_right(shaped, case.op, arrange(first), *arranged)
            if any(map(torch.is_tensor, rest)):
                assert_right(shaped, case.op, arrange(first), *rest)
                assert_right(shaped, case.op, first, *arranged)


@every_case
def test_empty_axes(shaped, device, case):
    for sizes in ((0, 3, 2), (2, 3, 0), (2, 0, 3), (0, 0, 0)):
        if sizes[1] or case.op not in NEED_A_LENGTH:
            assert_right(shaped, case.op, *case.arguments(device, sizes))


@every_case
def test_inputs_are_left_alone(shaped, device, case):
    arguments = case.arguments(device)
    before = on_tensors(torch.clone, arguments)
    getattr(shaped, case.op)(*arguments)
    for argument, old in zip(arguments, before, strict=True):
        assert not torch.is_tensor(argument) or torch.equal(argument, old)


@pytest.mark.parametrize("op", ALONG)
def test_every_dim_of_every_rank(shaped, device, op):
    for shape in ((19,), (9, 17), (3, 9, 5), (2, 3, 1, 4, 3)):
        for dim in range(-len(shape), len(shape)):
            made = ALONG[op](CASE_OF[op].maker(), shape, dim)
            arguments = on_tensors(lambda tensor: tensor.to(device), made)
            for arrange in (torch.clone, strided.transposed, strided.cropped):
                assert_right(shaped, op, *on_tensors(arrange, arguments))


@pytest.mark.parametrize("op", ["softmax", "extremes", "running_sum", "reverse"])
def test_every_order_of_the_axes_in_memory(shaped, device, op):
    x = CASE_OF[op].maker()(3, 9, 2, 17).to(device)
    for order in itertools.permutations(range(4)):
        for dim in (1, 3):
            assert_right(shaped, op, strided.with_axes_in_order(x, order), dim)


@pytest.mark.parametrize(
    "op",
    ["total", "layer_norm", "square_steps", "silu_and_mul", "unit_row_sum", "spread"],
)
def test_a_group_holds_no_axes_or_many_that_do_not_merge(shaped, device, op):
    for shape in ((10,), (2, 3, 2, 2, 3, 2, 2, 4)):
        x = eighths(*shape).to(device)
        assert_right(shaped, op, strided.cropped(x))
        assert_right(shaped, op, strided.transposed(x))


@pytest.mark.parametrize("dim", [0, -1])
def test_a_0_d_tensor_has_length_one_along_its_dim(shaped, device, dim):
    x = torch.tensor(2.5, device=device)
    for op in ("softmax", "extremes", "reverse"):
        assert_right(shaped, op, x, dim)
    assert_right(shaped, "running_sum", x.double(), dim)
    assert_right(shaped, "product", x.long(), dim)


def test_a_0_d_tensor_is_a_group_of_no_axes(shaped, device):
    assert_right(shaped, "total", torch.tensor(2.5, device=device))
    assert_right(shaped, "collatz", torch.tensor(27, device=device).int(), 200)


def test_a_loop_ends_by_its_condition_or_by_break(shaped, device):
    starts = torch.tensor([1, 2, 6, 27, 97], dtype=torch.int32, device=device)
    assert shaped.collatz(starts, 1000).tolist() == [0, 1, 8, 111, 118]
    assert shaped.collatz(starts, 8).tolist() == [0, 1, 8, 8, 8]
    assert shaped.collatz(starts, 0).tolist() == [0] * 5


def test_a_default_serves_only_an_empty_range(shaped, device):
    x = torch.tensor([[-5.0], [-4.0], [-30.0]], device=device)
    offsets = torch.tensor([0, 2, 2, 3], device=device)
    assert shaped.segments(x, offsets, "max").flatten().tolist() == [-4, -1, -30]
    assert shaped.segments(x, offsets).flatten().tolist() == [-4.5, 0, -30]


def test_the_result_follows_the_layout_that_it_is_told_to(shaped, device):
    x, weight = eighths(3, 8, 20).to(device), eighths(8, 4).to(device)
    for arranged in (x, strided.channels_last(x), strided.transposed(x)):
        assert shaped.causal_conv(arranged, weight).stride() == arranged.stride()
    sparse = strided.channels_last(x)[:, :, ::2]
    assert shaped.causal_conv(sparse, weight).stride() == (80, 1, 8)


def test_a_float32_weight_keeps_its_digits_beside_bfloat16(shaped, device):
    x = torch.ones(1, 1, 2, dtype=torch.bfloat16, device=device)
    weight = torch.tensor([[1 + 2**-12, -1]], device=device)
    assert shaped.causal_conv(x, weight).flatten().tolist() == [-1, 2**-12]


def test_a_scalar_argument_scales_what_is_added(shaped, device):
    arguments = CASE_OF["add_to_odd"].arguments(device)
    for alpha in (-3, 0.25):
        assert_right(shaped, "add_to_odd", *arguments, alpha=alpha)


@pytest.mark.parametrize("length", [1, 9, 33, 1025])
def test_max_and_min_keep_a_nan_from_any_position(shaped, device, length):
    x = eighths(length, length).to(device)
    x.diagonal()[::2] = math.nan
    for dim in (0, 1):
        assert_right(shaped, "extremes", x, dim)
    assert_right(shaped, "peaks", x)
    assert_right(shaped, "segments", x, torch.tensor([0, length], device=device), "max")


@pytest.mark.parametrize("value", [-math.inf, -3.0, 3.0, math.inf])
def test_idle_lanes_do_not_reach_a_max_or_min(shaped, device, value):
    x = torch.full([3, 11], value, device=device)
    for dim in (0, 1):
        assert_right(shaped, "extremes", x, dim)
    assert_right(shaped, "peaks", x)


@pytest.mark.parametrize("case", cases_of("causal_conv", "convolve"), ids=str)
def test_a_nan_reaches_only_the_results_that_read_it(shaped, device, case):
    x, weight = case.arguments(device, (2, 40, 2))
    x[0, 0, -1] = x[1, 0, 20] = math.nan
    assert_right(shaped, case.op, x, weight)


def test_a_term_that_its_condition_drops_is_not_multiplied_by_zero(shaped, device):
    x, weight = torch.ones(1, 1, 20), torch.tensor([[math.inf, 1, 1, 1]])
    result = shaped.causal_conv(x.to(device), weight.to(device))
    assert result.flatten().tolist() == [1, 2, 3] + [math.inf] * 17


def test_a_copy_keeps_signed_zeros_and_nans(shaped, device):
    x = torch.tensor([-0.0, 0.0, math.nan, -math.inf], device=device).repeat(9, 5)
    assert_identical(shaped.transpose(x), x.t())
    assert_identical(shaped.reverse(x, 1), x.flip(1))
