"""Nearest upsampling follows its index rule, and its backward is the transpose."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import opforge_ops
from support import strided
from support.projects import assert_identical
from support.upsample_oracle import (
    exact_forward,
    exact_gradient,
    gradient,
    sources,
    upsample,
)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
RESIZES = [
    ([9], [18]),
    ([100], [33]),
    ([1], [1025]),
    ([8, 16], [16, 32]),
    ([7, 17], [14, 34]),
    ([6, 22], [9, 33]),
    ([5, 40], [13, 7]),
    ([4, 9], [4, 9]),
    ([3, 3], [1, 1]),
    ([2, 3, 8], [4, 6, 16]),
    ([3, 5, 7], [7, 2, 19]),
]


def whole_numbers(shape, dtype, device):
    """Every dtype holds them, and float32 sums them exactly."""
    return torch.randint(256, tuple(shape)).to(device, dtype)


def assert_both_ways_right(x, size, scales=(), arrange=torch.clone):
    x = arrange(x)
    assert_identical(upsample(x, size, scales), exact_forward(x, size, scales))
    if x.is_floating_point():
        # Small enough that no sum overflows float16.
        upstream = whole_numbers([*x.shape[:2], *size], x.dtype, x.device) / 16
        upstream = arrange(upstream)
        assert_identical(
            gradient(x, upstream, scales), exact_gradient(x, upstream, scales)
        )


def positions(length, device):
    return torch.arange(length, dtype=torch.float64, device=device).view(1, 1, -1)


def test_position_11_of_22_reads_13_of_26(device):
    assert upsample(positions(26, device), [22])[0, 0, 11].item() == 13


def test_a_length_that_float32_cannot_count_is_kept_unchanged(device):
    length = 2**24 + 8
    x = torch.arange(256, dtype=torch.uint8, device=device).repeat(2**16 + 1)[:length]
    assert torch.equal(upsample(x.view(1, 1, -1), [length]).flatten(), x)


def test_the_gradient_under_a_scale_goes_where_the_forward_read(device):
    x = positions(3, device)
    assert upsample(x, [3], [1.2]).flatten().tolist() == [0, 0, 1]
    assert gradient(x, x + 1, [1.2]).flatten().tolist() == [3, 3, 0]


@pytest.mark.parametrize("length", [100, 101])
def test_position_33_at_a_scale_of_eleven_tenths_reads_30(device, length):
    x, size = positions(length, device), [length * 11 // 10]
    assert upsample(x, size, [1.1])[0, 0, 33].item() == 30


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_scale_factor_under_override_reads_where_torch_does(device, rank):
    """Where torch's float32 product falls short of an integer, ours is exact."""
    agreed = 0
    cases = list(product(range(3, 41, rank), (20, 37, 100) if rank == 1 else (30, 31)))
    for tenths, length in cases:
        lengths, factors = [1] * rank, [1.0] * rank
        lengths[tenths % rank], factors[tenths % rank] = length, tenths / 10
        x = positions(length, device).float().view(1, 1, *lengths).requires_grad_()
        theirs = F.interpolate(x, scale_factor=factors)
        with opforge_ops.override():
            ours = F.interpolate(x, scale_factor=factors)
            [counts] = torch.autograd.grad(ours.sum(), x)
        exact = torch.arange(ours.numel(), device=device) * 10 // tenths
        assert torch.equal(ours.flatten(), exact.float()), (tenths, length)
        assert torch.equal(counts.flatten(), exact.bincount(minlength=length).float())
        agreed += torch.equal(ours, theirs)
    assert agreed >= 0.8 * len(cases)


def test_every_short_length_to_every_other(device):
    upstream = whole_numbers([1, 1, 119], torch.float64, device)
    weights = upstream.flatten().tolist()
    for length in range(1, 60):
        x = positions(length, device).requires_grad_()
        copies = [x.view_as(x) for _ in weights]
        results = [upsample(copy, [n]) for n, copy in enumerate(copies, start=1)]
        upstreams = [upstream[..., : y.shape[2]] for y in results]
        gradients = torch.autograd.grad(results, copies, upstreams)
        read, transposes = [], []
        for n in range(1, 120):
            read += sources(length, n)
            transposes.append([0] * length)
            for source, weight in zip(read[-n:], weights, strict=False):
                transposes[-1][source] += weight
        assert torch.cat(results, 2).flatten().tolist() == read
        assert torch.cat(gradients).squeeze(1).tolist() == transposes


@pytest.mark.parametrize("dtype", [torch.uint8, *FLOATS], ids=str)
@pytest.mark.parametrize("arrange", [torch.clone, strided.channels_last])
def test_every_dtype_in_both_layouts(device, dtype, arrange):
    for sizes, size in RESIZES:
        for channels in (1, 3, 16, 35):
            x = whole_numbers([2, channels, *sizes], dtype, device)
            assert_both_ways_right(x, size, arrange=arrange)


@pytest.mark.parametrize("arrange", strided.LAYOUTS)
def test_any_strides(device, arrange):
    for sizes, size in RESIZES:
        x = whole_numbers([2, 8, *sizes], torch.float32, device)
        assert_both_ways_right(x, size, arrange=arrange)


def test_a_gradient_in_another_layout_than_the_input(device):
    x, upstream = (whole_numbers([2, 8, n, n], torch.float32, device) for n in (5, 10))
    expected = exact_gradient(x, upstream)
    assert_identical(gradient(strided.channels_last(x), upstream), expected)
    assert_identical(gradient(x, strided.channels_last(upstream)), expected)
    upsample(x.requires_grad_(), [10, 15]).sum().backward()
    assert_identical(x.grad, torch.full_like(x, 6))


AXES = st.tuples(
    st.integers(1, 24),
    st.integers(1, 40),
    st.none() | st.floats(0.05, 8) | st.integers(1, 40).map(lambda n: n / 10),
)


def test_any_sizes_and_scales_follow_the_rule(device):
    @settings(max_examples=120, database=None)
    @given(
        st.lists(AXES, min_size=1, max_size=3),
        st.integers(1, 9),
        st.sampled_from([torch.clone, strided.channels_last]),
    )
    def check(axes, channels, arrange):
        sizes, size, scales = zip(*axes, strict=True)
        x = whole_numbers([1, channels, *sizes], torch.float32, device)
        assert_both_ways_right(x, size, scales, arrange)

    check()


def test_long_axes_follow_the_rule(device):
    @settings(max_examples=15, database=None)
    @given(st.integers(1000, 100_000), st.integers(1000, 100_000))
    def check(length, new_length):
        assert_both_ways_right(positions(length, device).float(), [new_length])

    check()


# Multiplying by the reciprocal, or dividing in float32, reads elsewhere for several.
@pytest.mark.parametrize(
    "scale", [0.1, 0.3, 1.1, 1.7, 2.0, 49.0, 1 + 2**-40, 1e-300, 1e300, math.inf]
)
def test_a_scale_divides_in_float64_whatever_the_sizes(device, scale):
    for length, new_length in ((700, 700), (700, 1400), (3000, 250)):
        assert_both_ways_right(positions(length, device).float(), [new_length], [scale])


@pytest.mark.parametrize("scale", [None, 0.0, -0.0, -1.5])
def test_a_scale_that_is_not_positive_is_no_scale(device, scale):
    x = whole_numbers([1, 2, 26, 5], torch.float32, device)
    expected = exact_forward(x, [22, 9], [None, 1.3])
    assert_identical(upsample(x, [22, 9], [scale, 1.3]), expected)
    assert_both_ways_right(x, [22, 9], [scale, scale])


@pytest.mark.parametrize("axis", range(5))
@pytest.mark.parametrize("arrange", [torch.clone, strided.channels_last])
def test_more_than_65535_on_any_axis(device, axis, arrange):
    for rank in range(max(3, axis + 1), 6):
        shape = [1, 2, 1, 1, 1][:rank]
        shape[axis] = 70_000
        size = [length * 3 // 2 + 1 for length in shape[2:]]
        x = whole_numbers(shape, torch.float32, device)
        assert_both_ways_right(x, size, arrange=arrange)


def test_special_values_are_copied_and_reach_only_their_own_gradient(device):
    x = torch.tensor([[[-0.0, math.nan, math.inf, 1, -math.inf]]], device=device)
    assert_identical(upsample(x, [12]), exact_forward(x, [12]))
    upstream = torch.ones(1, 1, 12, device=device)
    upstream[0, 0, 2], upstream[0, 0, 8] = math.nan, math.inf
    assert_identical(gradient(x, upstream), exact_gradient(x, upstream))


@pytest.mark.parametrize("size", [[4096], [64, 64], [16, 16, 16]], ids=str)
@pytest.mark.parametrize("arrange", [torch.clone, strided.channels_last])
def test_a_bfloat16_gradient_is_rounded_once(device, size, arrange):
    x = torch.ones(2, 3, *[1] * len(size), dtype=torch.bfloat16, device=device)
    ones = x.new_ones(2, 3, *size)
    assert gradient(x, arrange(ones)).flatten().tolist() == [4096] * 6
    # Rounding after any one axis would lose the ones beside 4096.
    ones.flatten(2)[..., 0], ones.flatten(2)[..., -1] = 4096, -8192
    assert gradient(x, arrange(ones)).flatten().tolist() == [-2] * 6


def test_the_thread_count_changes_no_bit_of_a_gradient():
    x, upstream = torch.ones(1, 2, 30, 7), torch.randn(1, 2, 700, 500)
    before, gradients = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            gradients.append(gradient(x, upstream))
    finally:
        torch.set_num_threads(before)
    assert_identical(*gradients)
