"""The values of remainder and fmod, against exact arithmetic."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import opforge_ops
from support.remainder_oracle import FLOATS, INTS, assert_exact

INF, NAN = math.inf, math.nan

both_ops = pytest.mark.parametrize("name", ["remainder", "fmod"])
every_int = pytest.mark.parametrize("dtype", INTS, ids=str)
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
every_dtype = pytest.mark.parametrize("dtype", INTS + FLOATS, ids=str)
quick = settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def check(name, a, b, device):
    assert_exact(name, a, b, getattr(opforge_ops, name)(a.to(device), b.to(device)))


def random_bits(dtype, count, generator):
    size = (count * dtype.itemsize,)
    return torch.randint(256, size, dtype=torch.uint8, generator=generator).view(dtype)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize(
    ("a", "b", "dtype", "expected"),
    [
        (6, -3, torch.int32, 0),
        (7, -3, torch.int32, -2),
        (-7, 3, torch.int32, 2),
        (-(2**31), -1, torch.int32, 0),
        (-(2**63), -1, torch.int64, 0),
        (-77, 2**55 + 1, torch.int64, 36028797018963892),
        (7.0, 0.0, torch.float32, NAN),
        (-6.0, 3.0, torch.float32, 0.0),
        (6.0, -3.0, torch.float32, -0.0),
        (2.0**127, 0.375, torch.float32, 0.125),
        (2.0**40, 7.0, torch.float32, 2.0),
        (2.5, INF, torch.float32, 2.5),
    ],
)
def test_known_remainders_in_the_vector_body_and_the_tail(
    a, b, dtype, expected, device
):
    dividend = torch.full((67,), a, dtype=dtype, device=device)
    for divisor in (torch.full_like(dividend, b), b):
        got = opforge_ops.remainder(dividend, divisor)
        assert set(map(repr, got.tolist())) == {repr(expected)}


@both_ops
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
def test_every_pair_of_bytes(name, dtype, device):
    values = torch.arange(256).to(dtype)
    check(name, values[:, None], values[1:], device)


@both_ops
@every_int
def test_extreme_integers(name, dtype, device):
    info = torch.iinfo(dtype)
    # Powers of two where float32 and float64 stop holding every integer, and the ends.
    centres = [0, 2**24, -(2**24), 2**32, 2**53, -(2**53), info.min, info.max]
    near = {centre + step for centre in centres for step in range(-2, 3)}
    a = torch.tensor(sorted(v for v in near if info.min <= v <= info.max), dtype=dtype)
    check(name, a[:, None], a[a != 0], device)


@both_ops
@every_int
def test_random_integers_of_every_size(name, dtype, generator, device):
    def draw():
        shift = torch.randint(8 * dtype.itemsize - 1, (3001,), generator=generator)
        return random_bits(dtype, 3001, generator) >> shift.to(dtype)

    a, b = draw(), draw()
    check(name, a, b.masked_fill(b == 0, 1), device)


@both_ops
@every_float
def test_special_and_extreme_floats(name, dtype, device):
    info = torch.finfo(dtype)
    tiny = info.smallest_normal
    sizes = [0.0, tiny * info.eps, 3 * tiny * info.eps, tiny, 0.1, 1, 1 + info.eps, 3]
    sizes += [1 / info.eps, 2 / info.eps - 1, info.max / 3, info.max, INF, NAN]
    values = torch.tensor(sizes + [-size for size in sizes], dtype=dtype)
    check(name, values[:, None], values, device)


@both_ops
@every_float
def test_random_bit_patterns(name, dtype, generator, device):
    a, b = (random_bits(dtype, 2001, generator) for _ in range(2))
    check(name, a, b, device)


@both_ops
@every_float
def test_dividends_beside_a_multiple_of_the_divisor(name, dtype, generator, device):
    """Here the rounded quotient is an integer that the exact one has not reached."""
    bits = 3 - math.log2(torch.finfo(dtype).eps)
    b = torch.randn(700, dtype=torch.float64, generator=generator).to(dtype)
    size = 2 ** (bits * torch.rand(700, dtype=torch.float64, generator=generator))
    sign = torch.randn(700, generator=generator).sign()
    a = (sign * size.round() * b.double()).to(dtype)
    neighbours = [a.nextafter(torch.full_like(a, end)) for end in (-INF, INF)]
    check(name, torch.stack([a, *neighbours]), b, device)


@both_ops
@quick
@given(a=st.floats(), b=st.floats())
def test_any_doubles(name, a, b, device):
    check(name, *torch.tensor([[a], [b]], dtype=torch.float64), device)


@both_ops
@quick
@given(a=st.integers(-(2**63), 2**63 - 1), b=st.integers(-(2**63), 2**63 - 1))
def test_any_int64(name, a, b, device):
    check(name, torch.tensor([a]), torch.tensor([b or 1]), device)


@both_ops
@every_int
@pytest.mark.parametrize("as_number", [False, True])
def test_integer_zero_divisor_is_an_error(name, dtype, as_number, device):
    op = getattr(opforge_ops, name)
    a = torch.full((67,), 7, dtype=dtype, device=device)
    b = torch.full_like(a, 4)
    b[40] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        op(a, 0 if as_number else b)
        opforge_ops.synchronize()
    assert op(a, 4).tolist() == [3] * 67


@both_ops
def test_failed_in_place_call_changes_nothing_on_the_cpu(name):
    a, b = torch.full((67,), 7), torch.full((67,), 4)
    b[-1] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        getattr(opforge_ops, f"{name}_")(a, b)
    assert a.tolist() == [7] * 67


@both_ops
def test_broadcast_error_names_both_sizes(name, device):
    a, b = torch.ones(2, 3, device=device), torch.ones(3, 2, device=device)
    with pytest.raises(RuntimeError, match=r"\b3\b.*\b2\b|\b2\b.*\b3\b"):
        getattr(opforge_ops, name)(a, b)


@both_ops
@pytest.mark.parametrize(
    ("dtype", "number", "promoted"),
    [
        (torch.float32, 0.1, torch.float32),
        (torch.float32, -3, torch.float32),
        (torch.float64, 0.1, torch.float64),
        (torch.bfloat16, 0.1, torch.bfloat16),
        (torch.float16, 0.1, torch.float16),
        (torch.int32, 2.5, torch.float32),
        (torch.int8, -3, torch.int8),
        (torch.int64, 2**62 + 1, torch.int64),
    ],
    ids=str,
)
def test_number_on_either_side_takes_the_type_that_is_computed_in(
    name, dtype, number, promoted, device
):
    op = getattr(opforge_ops, name)
    x = torch.tensor([-100, -7, 1, 5, 99], dtype=dtype, device=device)
    computed = torch.float32 if promoted.itemsize == 2 else promoted
    given = torch.tensor(number, dtype=computed)
    assert_exact(name, x.to(promoted), given, op(x, number), promoted)
    assert_exact(name, given, x.to(promoted), op(number, x), promoted)


@both_ops
@pytest.mark.parametrize(
    ("dtype", "number"),
    [(torch.uint8, 300), (torch.uint8, -3), (torch.int8, 128), (torch.int32, 2**31)],
    ids=str,
)
def test_number_that_does_not_fit_is_an_error(name, dtype, number, device):
    x = torch.tensor([200], device=device).to(dtype)
    with pytest.raises(RuntimeError, match="does not fit"):
        getattr(opforge_ops, name)(x, number)


@both_ops
@every_dtype
@pytest.mark.parametrize("as_number", [False, True])
def test_in_place_and_out_forms(name, dtype, as_number, device):
    a = torch.arange(-33, 34, device=device).to(dtype)
    b = torch.full_like(a, 7)
    divisor = 7 if as_number else b
    out, updated = torch.empty_like(a), a.clone()
    assert getattr(opforge_ops, name)(a, divisor, out=out) is out
    assert getattr(opforge_ops, f"{name}_")(updated, divisor) is updated
    assert_exact(name, a, b, out)
    assert_exact(name, a, b, updated)
