"""Every built-in's record, on every back end, against its Python reference."""

import itertools
import math

import pytest
import torch

from support.builtin_cases import APPROXIMATE, CANCELLING, FLOAT_CASES, INT_CASES
from support.oracle import interpret
from support.projects import assert_identical

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.0, 3.0, 0.1, 1e-30, 7e5, -3e9]
SPECIAL += [1e-40, 2e38, math.inf, -math.inf, math.nan]
INTS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def float_operands(dtype):
    pairs = torch.tensor(list(itertools.product(SPECIAL, SPECIAL)), dtype=dtype)
    drawn = torch.randn(300, 2, dtype=dtype) * 10 ** torch.randint(-3, 5, (300, 2)).to(
        dtype
    )
    a, b = torch.cat([pairs, drawn]).t()
    return a, b, (-a * b).nan_to_num(1, 2, 3)


def int_operands(dtype, case):
    info = torch.iinfo(dtype)
    edges = [info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 63, 64, info.max]
    edges = [edge for edge in [*edges, -(2**31), 2**31] if info.min <= edge <= info.max]
    drawn = torch.empty(500, 2, dtype=dtype).random_(info.min, None)
    # Whole vectors of small operands, and of small divisors, take quicker ways.
    drawn[:100] >>= info.bits // 2 + 1
    drawn[100:400, 1] >>= torch.randint(info.bits // 4 - 2, info.bits, [300]).to(dtype)
    a, b = torch.cat(
        [torch.tensor(list(itertools.product(edges, edges)), dtype=dtype), drawn]
    ).t()
    valid = b >= 0 if "**" in case else b != 0
    if any(mark in case for mark in ("**", "//", "%", "fmod")):
        a, b = a[valid], b[valid]
    return a, b, a.flip(0)


def assert_accurate(case, actual, expected):
    if case not in APPROXIMATE:
        return assert_identical(actual, expected)
    info = torch.finfo(expected.dtype)
    floor = 8 * info.eps if case in CANCELLING else info.tiny
    torch.testing.assert_close(
        actual, expected, rtol=6 * info.eps, atol=floor, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", FLOAT_CASES)
def test_floats_match_the_reference(scalar_code, device, case, dtype):
    which, operands = FLOAT_CASES.index(case), float_operands(dtype)
    actual = scalar_code.float_builtin(which, *(x.to(device) for x in operands))
    expected = interpret("scalar_code", "float_builtin", which, *operands)
    assert_accurate(case, actual.cpu(), expected)


@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"),
    reason="the baseline calls the C library",
)
@pytest.mark.parametrize("name", ["log1p", "tanh", "erf"])
def test_the_inline_functions_are_accurate_in_every_binade(scalar_code, name):
    bits = torch.arange(-(2**31), 2**31, 2039).int()
    a = torch.cat([bits.view(torch.float32), torch.linspace(-1, 5, 2**21)])
    actual = scalar_code.float_builtin(FLOAT_CASES.index(f"{name}(a)"), a, a, a)
    info, expected = torch.finfo(a.dtype), getattr(a.double(), name)()
    torch.testing.assert_close(
        actual.double(),
        expected,
        rtol=1.5 * info.eps,
        atol=info.tiny * info.eps,
        equal_nan=True,
    )


@pytest.mark.parametrize("dtype", INTS, ids=str)
@pytest.mark.parametrize("case", INT_CASES)
def test_integers_match_the_reference(scalar_code, device, case, dtype):
    which, operands = INT_CASES.index(case), int_operands(dtype, case)
    actual = scalar_code.int_builtin(which, *(x.to(device) for x in operands))
    assert_identical(
        actual.cpu(), interpret("scalar_code", "int_builtin", which, *operands)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", FLOAT_CASES)
def test_the_host_matches_the_reference(scalar_code, device, case, dtype):
    which, operands = FLOAT_CASES.index(case), [x[::7] for x in float_operands(dtype)]
    one = torch.ones(1, dtype=dtype, device=device)
    rows = zip(*(x.tolist() for x in operands), strict=True)
    actual = torch.cat([scalar_code.host_builtin(which, one, *row) for row in rows])
    expected = interpret("scalar_code", "float_builtin", which, *operands)
    assert_accurate(case, actual.cpu(), expected)


@pytest.mark.parametrize("which", range(-len(INT_CASES), len(FLOAT_CASES)))
def test_tensor_ops_match_the_fused_kernel(scalar_code, device, which):
    a, b, c = (torch.randn(3, 200, dtype=torch.float64, device=device) * 4).unbind()
    b = b + b.sign()
    if which < 0 and "**" in INT_CASES[~which]:
        b = b.abs()
    x = torch.zeros_like(a, requires_grad=True)
    a = a + a.sign()

    def gradient(create_graph):
        y = scalar_code.tensor_builtin(which, x, a, b, c)
        return torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0]

    torch.testing.assert_close(
        gradient(True), gradient(False), rtol=1e-12, atol=1e-14, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", FLOAT_CASES)
def test_a_result_does_not_depend_on_its_neighbours(scalar_code, case, dtype):
    which = FLOAT_CASES.index(case)
    scales = torch.tensor([1, 14, 120, 3e4], dtype=dtype).repeat_interleave(20000)
    a = (torch.rand(80000, dtype=dtype) * 2 - 1) * scales
    b = torch.rand_like(a) + 1
    alone = scalar_code.float_builtin(which, a, b, b)
    for neighbour in (20, 200, 1e13, 1e20, math.inf):
        crowded = torch.stack([a, torch.full_like(a, neighbour)], dim=1)
        among = scalar_code.float_builtin(which, crowded, b[:, None], b[:, None])
        assert_identical(among[:, 0], alone)
