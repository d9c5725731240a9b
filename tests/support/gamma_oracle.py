"""High-precision values of the gamma functions, and the inputs that sweep them."""

import functools
import math
import random
from collections.abc import Iterable

import torch
from mpmath import mp

PRECISION = 160
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@functools.cache
def cot_derivative(n: int) -> list[int]:
    """The n-th derivative of cot as a polynomial in cot, lowest power first."""
    if n == 0:
        return [0, 1]
    slope = [k * c for k, c in enumerate(cot_derivative(n - 1))][1:]
    return [-a - b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]


@functools.cache
def exact(n: int, x: float) -> tuple[mp.mpf, mp.mpf]:
    """polygamma(n, x), and the magnitude that its error is measured against.

    mpmath's time grows with -x, so negative inputs go through the reflection formula.
    """
    with mp.workprec(PRECISION):
        if x > 0:
            value = mp.psi(n, x)
            return value, abs(value)
        cot = mp.cospi(x) / mp.sinpi(x)
        periodic = mp.pi ** (n + 1) * mp.polyval(cot_derivative(n)[::-1], cot)
        mirrored = (-1) ** n * mp.psi(n, 1 - mp.mpf(x))
        value = mirrored - periodic
        return value, abs(value) if n == 1 else max(abs(mirrored), abs(periodic))


def ulp(magnitude: mp.mpf, dtype: torch.dtype) -> mp.mpf:
    info = torch.finfo(dtype)
    _, exponent = mp.frexp(max(magnitude, info.smallest_normal))
    return mp.ldexp(info.eps, exponent - 1)


def assert_accurate(
    n: int, x: torch.Tensor, got: torch.Tensor, *, ulps: float, relative: float = 0
) -> None:
    """Require each value to be within `ulps`, or within `relative`, of polygamma."""
    assert x.numel() > 0
    assert (got.dtype, got.shape) == (x.dtype, x.shape)
    largest = torch.finfo(x.dtype).max
    for point, result in zip(x.tolist(), got.tolist(), strict=True):
        value, magnitude = exact(n, point)
        allowed = max(ulps * ulp(magnitude, x.dtype), relative * magnitude)
        if math.isinf(result):
            error = largest - (value if result > 0 else -value)
        else:
            error = abs(result - value)
        assert error <= allowed, f"order {n} at {point!r}: {result!r}, not {value}"


def regular_points(values: Iterable[float], dtype: torch.dtype) -> torch.Tensor:
    """`values` rounded to `dtype`, less repeats, infinities and poles."""
    x = torch.tensor(list(values), dtype=torch.float64).to(dtype).double().unique()
    return x[x.isfinite() & ((x > 0) | (x != x.round()))].to(dtype)


def uniform(low: float, high: float, count: int) -> list[float]:
    rng = random.Random(0)
    return [rng.uniform(low, high) for _ in range(count)]


def log_uniform(low: float, high: float, count: int) -> list[float]:
    return [2**e for e in uniform(math.log2(low), math.log2(high), count)]


def whole_range(dtype: torch.dtype, count: int) -> list[float]:
    """Positive values from the smallest subnormal to the largest finite number."""
    info = torch.finfo(dtype)
    smallest = info.smallest_normal * info.eps
    ends = [smallest, info.smallest_normal, info.max]
    return ends + log_uniform(smallest, info.max / 2, count)


def around(centre: float, dtype: torch.dtype, stride: int = 1) -> list[float]:
    """Values that close in on `centre` from both sides, down to its neighbours."""
    bits = round(-math.log2(torch.finfo(dtype).eps))
    offsets = [2.0**-k for k in range(bits + 2, 1, -stride)]
    return [centre] + [centre + sign * h for h in offsets for sign in (-1, 1)]
