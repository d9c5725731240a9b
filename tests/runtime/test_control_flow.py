"""Masked branches and loops give what sequential Python gives."""

import math

import pytest
import torch

from support.oracle import interpret
from support.programs import COMPILED_PROGRAMS, random_program, run_as_python
from support.projects import assert_identical


def collatz(n):
    for steps in range(61):
        if n == 1:
            return steps
        n = n // 2 if n % 2 == 0 else 3 * n + 1
    return -1


def nested(x, rows):
    total = 0
    for i in (i for i in range(rows) if i != 1):
        for j in range(x, 0, -1):
            if i * j > 12 and j % 2 == 0:
                break
            if i * j > 12 and j == 9:
                return total
            total += x * i + j
    while abs(total // 2) >= 4:
        total //= 2
    return total // 2 + total


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_elements_leave_a_loop_at_different_times(scalar_code, device, dtype):
    x = torch.arange(1, 300, dtype=dtype, device=device)
    assert scalar_code.collatz(x).tolist() == [collatz(n) for n in range(1, 300)]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16], ids=str)
def test_an_unrolled_loop_breaks_continues_and_returns(scalar_code, device, dtype):
    primes = (2, 3, 5, 7, 11)
    expected = [
        next((p for p in primes if p <= n and n % p == 0), 0) + primes[n % 5]
        for n in range(200)
    ]
    x = torch.arange(200, dtype=dtype, device=device)
    assert scalar_code.factor(x).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
def test_a_finished_element_does_not_divide_by_its_zero(scalar_code, device, dtype):
    a, b = torch.randint(-100, 100, (2, 500), dtype=dtype, device=device)
    actual = scalar_code.gcd(a, b).tolist()
    scalar_code.synchronize()
    assert actual == list(map(math.gcd, a.tolist(), b.tolist()))


def test_conditions_short_circuit(scalar_code, device):
    a, b = torch.randint(-9, 10, (2, 900), dtype=torch.int32, device=device)
    actual = scalar_code.guarded(a, b).tolist()
    scalar_code.synchronize()
    assert actual == [
        1 if (y != 0 and x // y > 1) or x == 0 or 100 % x == 0 else x % y if y else -1
        for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]


@pytest.mark.parametrize("rows", [0, 1, 3, 6])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
def test_jumps_leave_nested_loops(scalar_code, device, dtype, rows):
    x = torch.arange(-3, 40).to(device, dtype)
    assert scalar_code.nested(x, rows).tolist() == [
        nested(n, rows) for n in range(-3, 40)
    ]


@pytest.mark.parametrize("seed", COMPILED_PROGRAMS)
@pytest.mark.parametrize("n", [-2, 1, 5])
def test_a_random_program_does_what_python_does(scalar_code, device, seed, n):
    body = random_program(seed)
    pairs = torch.randint(-9, 10, (200, 2))
    expected = [run_as_python(body, x, y, n) for x, y in pairs.tolist()]
    valid = torch.tensor([value is not None for value in expected])
    if valid.any():
        actual = scalar_code.program(seed, *pairs[valid].to(device).t(), n)
        scalar_code.synchronize()
        assert actual.tolist() == [value for value in expected if value is not None]
    if not valid.all():
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            scalar_code.program(seed, *pairs.to(device).t(), n)
            scalar_code.synchronize()


def assert_interpreted(scalar_code, device, op, *arguments):
    moved = [a.to(device) if torch.is_tensor(a) else a for a in arguments]
    expected = interpret("scalar_code", op, *arguments)
    for found, wanted in zip(getattr(scalar_code, op)(*moved), expected, strict=True):
        assert_identical(found.cpu(), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_no_operation_is_fused_or_widened(scalar_code, device, dtype):
    x, y = torch.rand(2, 500, dtype=dtype) * 3 - 2
    assert_interpreted(scalar_code, device, "mandelbrot", x, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_casts_saturate_and_round_to_even(scalar_code, device, dtype):
    edges = [2.0**n + d for n in (0, 7, 8, 11, 15, 31, 63) for d in (-1, -0.5, 0, 1)]
    edges += [0.0, 3e-8, 2**-25, 1e-5, 65519.9, 65520, 3.39e38, 3.4e38, math.inf]
    x = torch.tensor([*edges, *(-e for e in edges), math.nan], dtype=dtype)
    x = torch.cat([x, torch.randn(300, dtype=dtype) * 300])
    assert_interpreted(scalar_code, device, "casts", x)
    bytes_, *_, halves, brains = scalar_code.casts(x.to(device))
    assert_identical(bytes_.cpu(), x.nan_to_num(0).clamp(0, 255).trunc().abs())
    assert_identical(halves.cpu(), x.float().half().to(dtype))
    assert_identical(brains.cpu(), x.float().bfloat16().to(dtype))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.int64], ids=str
)
def test_a_body_mixes_widths(scalar_code, device, dtype):
    x = torch.arange(-128, 256).to(dtype)
    assert_interpreted(scalar_code, device, "widen", x, 1 / 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_round_once_unless_the_body_casts(scalar_code, device, dtype):
    x = torch.randn(500, device=device).to(dtype)
    early, late = scalar_code.early_rounding(x)
    product = x.float() * 1.001
    assert_identical(early, (product.to(dtype).float() - x.float()).to(dtype))
    assert_identical(late, (product - x.float()).to(dtype))
