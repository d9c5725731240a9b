"""Shapes, strides, dtypes and devices behave as for torch's own pointwise ops."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opforge_ops
from support.projects import assert_identical

DTYPES = [
    torch.uint8,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
]


def blend(a, b):
    """samples.blend. Small whole numbers make it exact in every dtype."""
    return a * b + b


def small(*shape, dtype=torch.float32, device="cpu"):
    return torch.randint(0, 11, shape, device=device).to(dtype)


@st.composite
def layouts(draw, shape):
    """A function that makes a strided, offset, broadcast view for this shape."""
    shape = [1 if draw(st.integers(0, 4)) == 0 else size for size in shape]
    shape = shape[draw(st.sampled_from([0, 0, 0, 1])) :]
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, 0])) for _ in shape]
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    strides, reach = [0] * len(shape), 1
    for axis in order:
        strides[axis] = reach * steps[axis]
        reach *= max(shape[axis] * steps[axis], 1)
    return lambda **options: small(reach + offset, **options).as_strided(
        shape, strides, offset
    )


@st.composite
def operand_pairs(draw):
    sizes = st.sampled_from([1, 2, 3, 8, 16, 17, 40, 136, 0])
    shape = draw(
        st.lists(sizes, max_size=4).filter(lambda s: torch.Size(s).numel() < 10**5)
    )
    return draw(layouts(shape)), draw(layouts(shape))


def test_any_strides_give_torchs_values_and_layout(samples, device):
    @settings(max_examples=150, database=None)
    @given(operand_pairs(), st.sampled_from(DTYPES))
    def check(makers, dtype):
        a, b = (make(dtype=dtype, device=device) for make in makers)
        result = samples.blend(a, b)
        assert_identical(result, blend(a, b))
        meta = samples.blend(
            *(torch.empty_strided(x.shape, x.stride(), device="meta") for x in (a, b))
        )
        for size, ours, predicted, torchs in zip(
            result.shape, result.stride(), meta.stride(), (a * b).stride(), strict=True
        ):
            assert size == 1 or not result.numel() or ours == predicted == torchs

    check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_length_and_alignment_is_covered(samples, device, dtype):
    a, b = small(2, 9000, dtype=dtype, device=device)
    for length, start in itertools.product(
        [*range(70), 1023, 1024, 1025, 8990], (0, 1)
    ):
        x, y = a[start : start + length], b[:length]
        guard = torch.full_like(a, 77)
        samples.blend(x, y, out=guard[start : start + length])
        assert_identical(guard[start : start + length], blend(x, y))
        assert (guard[:start] == 77).all() and (guard[start + length :] == 77).all()


@pytest.mark.parametrize(
    "shape", [(8, 8), (64, 256), (300, 72), (129, 67), (3, 40, 24)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_a_transposed_operand_is_right(samples, device, dtype, shape):
    a = small(*shape, dtype=dtype, device=device)
    b = small(*shape, dtype=dtype, device=device).mT.contiguous().mT
    assert_identical(samples.blend(a, b), blend(a, b))


def test_many_axes_that_do_not_merge_are_right(samples, device):
    a, b = small(2, *[2] * 12, device=device)
    b = b.permute(*reversed(range(12)))
    assert_identical(samples.blend(a, b), blend(a, b))


@pytest.mark.parametrize(
    "shape", [(2, 3, 4, 5), (2, 3, 1, 1), (2, 1, 4, 5), (1, 3, 4, 5)], ids=str
)
def test_channels_last_is_kept(samples, device, shape):
    x = torch.empty(shape, device=device, memory_format=torch.channels_last).normal_()
    assert samples.square(x).stride() == (x * x).stride()
    assert samples.blend(x, 2).stride() == (x * 2).stride()


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_a_view_gives_the_bits_of_its_copy(device, dtype):
    x = (torch.randn(67, 131, device=device) * 9).to(dtype)
    whole = opforge_ops.digamma(x)
    for view in (
        lambda t: t.t(),
        lambda t: t.flatten()[1:],
        lambda t: t[::2, 3::5],
        lambda t: t[5, 7],
    ):
        assert_identical(opforge_ops.digamma(view(x)), view(whole))


def test_the_thread_count_changes_nothing():
    x, before = torch.randn(300_001) * 9, torch.get_num_threads()
    try:
        results = [
            torch.set_num_threads(n) or opforge_ops.digamma(x) for n in (1, 2, 5)
        ]
    finally:
        torch.set_num_threads(before)
    assert_identical(results[1], results[0])
    assert_identical(results[2], results[0])


def test_dtypes_promote_as_in_torch(samples, device):
    tensors = [
        small(*shape, dtype=d, device=device) for d in DTYPES for shape in ((), (5,))
    ]
    host = [
        torch.tensor(3, dtype=dtype)
        for dtype in (torch.bool, torch.int64, torch.float64)
    ]
    for a, b in itertools.product(tensors, [*tensors, *host, True, 3, 2.5]):
        assert_identical(samples.blend(a, b), blend(a, b))
        assert_identical(samples.blend(b, a), blend(b, a))


def test_integers_become_the_default_float(samples, device):
    x = torch.arange(4, device=device)
    torch.testing.assert_close(samples.grow(x), x.exp())
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(samples.grow(x > 1), (x > 1).exp())
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float32], ids=str
)
def test_a_comparison_returns_bools(samples, device, dtype):
    a, b = (small(2, 1000, device=device) // 4).to(dtype)
    assert_identical(samples.exceeds(a, b), a > b)
    assert_identical(samples.exceeds(a[1::3], 0.5), a[1::3] > 0.5)
    assert_identical(samples.exceeds_(a.clone(), b), a.clone().gt_(b))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.int64], ids=str)
def test_an_unlisted_dtype_is_refused_by_name(samples, device, dtype):
    name = str(dtype).removeprefix("torch.")
    with pytest.raises(
        RuntimeError, match=f"square: not implemented for {name}; it takes int32"
    ):
        samples.square(torch.ones(2, dtype=dtype, device=device))


def test_a_lazily_negated_tensor_is_read_by_its_value(samples, device):
    x = small(9, device=device)
    assert_identical(samples.blend(torch._neg_view(x), x), blend(-x, x))


def test_different_devices_are_both_named(samples, device):
    other = "meta" if device == "cpu" else "cpu"
    with pytest.raises(
        RuntimeError, match=f"self is on {device}.* and other is on {other}"
    ):
        samples.blend(torch.ones(2, device=device), torch.ones(2, device=other))


def test_only_the_result_is_allocated(samples):
    a, b = small(2, 256, 256, dtype=torch.bfloat16)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = samples.blend(a.t(), b[0])
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == result.nbytes
