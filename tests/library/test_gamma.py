"""The values of digamma, trigamma and polygamma, against mpmath."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mpmath import mp

import opforge_ops
from support.gamma_oracle import (
    FLOATS,
    around,
    assert_accurate,
    exact,
    log_uniform,
    regular_points,
    uniform,
    whole_range,
)

INF, NAN = math.inf, math.nan
ROOT = 1.4616321449683623
BY_ORDER = [opforge_ops.digamma, opforge_ops.trigamma]
ORDERS = [2, 3, 4, 7, 12, 35, 64, 99, 100]

# The half types are computed in float32 and rounded once.
ULPS = {torch.float16: 0.51, torch.bfloat16: 0.51, torch.float32: 8, torch.float64: 8}
RELATIVE = {
    torch.float16: 0,
    torch.bfloat16: 0,
    torch.float32: 2e-5,
    torch.float64: 1e-12,
}

every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
low_orders = pytest.mark.parametrize("n", [0, 1], ids=["digamma", "trigamma"])
quick = settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def check_low_order(n, values, dtype, device):
    x = regular_points(values, dtype).to(device)
    # The sum of two reflection terms may lie a binade above both, and round there.
    ulps = max(ULPS[dtype], 1.01) if n == 0 and x.min() < 0 else ULPS[dtype]
    assert_accurate(n, x, BY_ORDER[n](x), ulps=ulps)


def check_polygamma(n, values, dtype, device):
    x = regular_points(values, dtype).to(device)
    got = opforge_ops.polygamma(n, x)
    assert_accurate(n, x, got, ulps=1.01, relative=RELATIVE[dtype])


def assert_same(got, expected):
    expected = torch.tensor(expected, dtype=got.dtype)
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("n", "x", "dtype", "expected"),
    [
        (0, 1.4616321325302124, torch.float32, -1.2036053e-8),
        (0, -1 + 2**-53, torch.float64, -9.007199254740992e15),
        (1, 1.0, torch.float64, 1.6449340668482264),
        (1, -3969839.75, torch.float32, 19.739209),
    ],
)
def test_inputs_where_torch_loses_accuracy(n, x, dtype, expected, device):
    got = BY_ORDER[n](torch.tensor(x, dtype=dtype, device=device)).item()
    assert math.isclose(got, expected, rel_tol=4 * torch.finfo(dtype).eps)


@every_float
def test_digamma_at_poles_and_infinities(dtype, device):
    points = [0.0, -0.0, -3, -torch.finfo(dtype).max, INF, -INF, NAN]
    got = opforge_ops.digamma(torch.tensor(points, dtype=dtype, device=device))
    assert_same(got, [-INF, INF, NAN, NAN, INF, NAN, NAN])


@every_float
def test_trigamma_at_poles_and_infinities(dtype, device):
    points = [0.0, -0.0, -4, -torch.finfo(dtype).max, INF, -INF, NAN]
    got = opforge_ops.trigamma(torch.tensor(points, dtype=dtype, device=device))
    assert_same(got, [INF, INF, INF, INF, 0, NAN, NAN])


@every_float
@pytest.mark.parametrize("n", [2, 3, 100, 301])
def test_polygamma_at_poles_and_infinities(n, dtype, device):
    points = [0.0, -0.0, -1, -4, -torch.finfo(dtype).max, INF, -INF, NAN]
    got = opforge_ops.polygamma(n, torch.tensor(points, dtype=dtype, device=device))
    right = INF if n % 2 else -INF
    assert_same(got, [right, INF, right, right, right, 0, NAN, NAN])


@every_float
@low_orders
def test_moderate_positive_inputs(n, dtype, device):
    values = uniform(0, 2, 150) + uniform(2, 30, 250) + around(12, dtype, 3)
    check_low_order(n, values, dtype, device)


@every_float
@low_orders
def test_whole_positive_range(n, dtype, device):
    values = whole_range(dtype, 200) + log_uniform(1e-10, 1e10, 150)
    check_low_order(n, values, dtype, device)


@every_float
def test_digamma_near_its_positive_root(dtype, device):
    check_low_order(0, around(ROOT, dtype), dtype, device)


@every_float
@low_orders
def test_negative_inputs(n, dtype, device):
    sizes = uniform(0, 15, 200) + whole_range(dtype, 60) + log_uniform(1, 1e15, 100)
    check_low_order(n, [-size for size in sizes], dtype, device)


@every_float
@low_orders
@pytest.mark.parametrize("centre", [-1, -7, -0.5, -2.5, 1 - ROOT])
def test_near_poles_and_zeros_of_the_reflection_terms(centre, n, dtype, device):
    check_low_order(n, around(centre, dtype, 2), dtype, device)


@every_float
@low_orders
def test_polygamma_of_low_order_is_the_named_function(n, dtype, device):
    x = torch.tensor([*uniform(-20, 20, 100), 0.0, -0.0], dtype=dtype, device=device)
    assert_same(opforge_ops.polygamma(n, x), BY_ORDER[n](x).tolist())


def test_polygamma_is_finite_although_the_factorial_overflows(device):
    got = opforge_ops.polygamma(35, torch.tensor(10.0, device=device))
    assert math.isclose(got.item(), 10682.874, rel_tol=1e-6)


def test_polygamma_far_along_the_negative_axis(device):
    x = torch.tensor(-1e12 - 0.5, dtype=torch.float64, device=device)
    assert math.isclose(opforge_ops.polygamma(2, x).item(), -1e-24, rel_tol=1e-11)


def normal_range(n, dtype):
    """Roughly the positive inputs at which polygamma(n, x) is a normal number."""
    info = torch.finfo(dtype)
    low = (mp.factorial(n) / info.max) ** (1 / (n + 1))
    high = (mp.factorial(n - 1) / info.smallest_normal) ** (1 / n)
    return float(low), float(high)


@every_float
@pytest.mark.parametrize("n", ORDERS)
def test_polygamma_from_overflow_to_underflow(n, dtype, device):
    low, high = normal_range(n, dtype)
    ends = [end * (1 + k / n) for end in (low, high) for k in (-1, 0, 1)]
    values = ends + log_uniform(low, high, 12) + uniform(0, 1.5 * n + 12, 16)
    check_polygamma(n, values + whole_range(dtype, 2), dtype, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_polygamma_of_every_order(dtype, device):
    for n in range(2, 101):
        check_polygamma(n, [0.375 * n, 0.5 * n + 4, 1.25 * n + 10], dtype, device)


@every_float
@pytest.mark.parametrize("n", [2, 3, 6, 11, 24, 100])
def test_polygamma_of_negative_inputs(n, dtype, device):
    values = uniform(-12, 0, 8) + [-x for x in log_uniform(1e-3, 1e14, 6)]
    check_polygamma(n, values + around(-3, dtype, 12), dtype, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("n", [2, 4, 20, 100])
@pytest.mark.parametrize("centre", [-0.5, -1000.5])
def test_polygamma_where_neighbouring_poles_cancel(centre, n, dtype, device):
    offsets = [0.0] + [k / (n + 4) for k in (-0.029, 0.031, 0.1, -1e-3, 1e-6, -1e-11)]
    check_polygamma(n, [centre + h for h in offsets], dtype, device)


@pytest.mark.parametrize("n", [171, 172, 500])
def test_polygamma_beyond_the_largest_factorial(n, device):
    values = [1, n / 4, n / math.e, n / 2, 1.3 * n, 1e6, -0.25, -0.75, -n / 2 - 0.25]
    x = regular_points(values, torch.float64).to(device)
    assert_accurate(n, x, opforge_ops.polygamma(n, x), ulps=1, relative=1e-11)


def test_polygamma_of_a_vast_order_overflows_or_underflows(device):
    x = torch.tensor([1.0, 1e17, 1e19, 1e300], dtype=torch.float64, device=device)
    assert_same(opforge_ops.polygamma(2**62 + 1, x), [INF, INF, 0, 0])


def test_polygamma_refuses_a_negative_order(device):
    with pytest.raises(RuntimeError, match="must not be negative"):
        opforge_ops.polygamma(-1, torch.ones(3, device=device))


@pytest.mark.parametrize("n", [0, 1, 2, 5])
def test_result_does_not_depend_on_the_neighbouring_elements(n, device):
    points = [0.25, -2.5, 1e-30, NAN, 40, -7.3, INF, 3, 0, -1, 1e20, -0.501, 11.9]
    x = torch.tensor(points * 3, device=device)
    alone = [opforge_ops.polygamma(n, element).item() for element in x]
    assert_same(opforge_ops.polygamma(n, x), alone)


@quick
@given(n=st.integers(0, 30), x=st.floats(-50, 50, allow_subnormal=False, width=32))
def test_recurrence_links_each_input_to_the_next(n, x, device):
    x = round(x * 1024) / 1024 + 1 / 2048  # Off the poles, and x + 1 is exact.
    pair = torch.tensor([x, x + 1], dtype=torch.float64, device=device)
    here, after = opforge_ops.polygamma(n, pair).tolist()
    step = (-1) ** n * math.factorial(n) / x ** (n + 1)
    assert abs(after - here - step) <= 1e-12 * max(abs(here), abs(after), abs(step))


@quick
@given(x=st.floats(0, exclude_min=True, allow_infinity=False))
@low_orders
def test_any_positive_double(n, x, device):
    check_low_order(n, [x], torch.float64, device)


@pytest.mark.parametrize("n", [0, 1, 2, 5])
def test_oracle_reflects_as_mpmath_does(n):
    value, _ = exact(n, -2.3)
    assert mp.almosteq(value, mp.psi(n, -2.3), rel_eps=1e-14)
