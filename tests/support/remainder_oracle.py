"""Both remainders in exact arithmetic."""

import math
from fractions import Fraction

import torch

INTS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ROUNDING = {"remainder": math.floor, "fmod": math.trunc}


def quotient(name: str, a: float, b: float) -> int:
    return ROUNDING[name](Fraction(a) / Fraction(b))


def exact(name: str, a: float, b: float) -> float:
    """The op's value: an int for ints, and otherwise the nearest double."""
    if isinstance(a, int) and isinstance(b, int):
        return a - quotient(name, a, b) * b
    if not math.isfinite(a) or math.isnan(b) or b == 0:
        return math.nan
    if math.isinf(b):
        value = b if name == "remainder" and a * b < 0 else a
    else:
        value = float(Fraction(a) - quotient(name, a, b) * Fraction(b))
    return math.copysign(value, b if name == "remainder" else a)


def assert_exact(
    name: str,
    a: torch.Tensor,
    b: torch.Tensor,
    got: torch.Tensor,
    dtype: torch.dtype | None = None,
) -> None:
    """Require the exact remainders, rounded to the dtype, with the signs of zeros."""
    a, b = torch.broadcast_tensors(a, b)
    dtype = dtype or a.dtype
    assert a.numel() > 0
    assert (got.dtype, got.shape) == (dtype, a.shape)
    pairs = list(zip(a.flatten().tolist(), b.flatten().tolist(), strict=True))
    # A sum of two floats survives rounding first to a format over twice as precise.
    expected = torch.tensor([exact(name, *pair) for pair in pairs], dtype=dtype)
    rows = zip(pairs, got.flatten().tolist(), expected.tolist(), strict=True)
    for pair, result, value in rows:
        assert repr(result) == repr(value), f"{name}{pair}"
