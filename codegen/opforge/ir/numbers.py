"""What each dtype's numbers are, and exact arithmetic on them in Python."""

from __future__ import annotations

import math
import struct
from fractions import Fraction
from statistics import NormalDist
from typing import NamedTuple, TypeAlias

from opforge.spec.dtypes import FLOAT8S, DType

Number: TypeAlias = bool | int | float


class Format(NamedTuple):
    digits: int
    """Significant bits."""
    limit: int
    """The exponent of the first power of two that overflows."""
    lowest: int
    """The exponent of the smallest normal number."""


FORMATS = {
    DType.f8e4m3: Format(4, 9, -6),
    DType.f8e5m2: Format(3, 16, -14),
    DType.f16: Format(11, 16, -14),
    DType.bf16: Format(8, 128, -126),
    DType.f32: Format(24, 128, -126),
    DType.f64: Format(53, 1024, -1022),
}
_LARGEST_F8E4M3 = 448.0


def convert(value: Number | Fraction, dtype: DType) -> Number:
    """A cast: floats round to even, integers wrap, and floats to integers saturate."""
    if dtype is DType.bool:
        return value != 0
    if dtype in FLOAT8S:
        single = _round(value, DType.f32)
        if dtype is DType.f8e4m3 and abs(single) > _LARGEST_F8E4M3:  # It has no inf.
            return math.copysign(_LARGEST_F8E4M3, single)
        return _round(single, dtype)
    if dtype.is_float:
        return _round(value, dtype)
    values = dtype.range
    if isinstance(value, float):
        clamped = min(max(value, values.start), values.stop - 1)
        return 0 if math.isnan(value) else int(clamped)
    return (int(value) - values.start) % (1 << dtype.bits) + values.start


def _round(value: Number | Fraction, dtype: DType) -> float:
    if isinstance(value, float) and (
        dtype is DType.f64 or value == 0 or not math.isfinite(value)
    ):
        return value
    digits, limit, lowest = FORMATS[dtype]
    sign = -1.0 if value < 0 else 1.0
    if abs(value) >= 2**limit - 2 ** (limit - digits - 1):
        return sign * math.inf
    unit = max(math.frexp(value)[1], lowest + 1) - digits
    if isinstance(value, float):
        steps = round(math.ldexp(value, -unit))
    else:
        steps = round(Fraction(value) / Fraction(2) ** unit)
    return math.copysign(math.ldexp(steps, unit), sign)


def reinterpret(value: Number, source: DType, to: DType) -> Number:
    """The same bits, between f32 and i32 or between f64 and i64."""
    codes = {DType.f32: "f", DType.i32: "i", DType.f64: "d", DType.i64: "q"}
    packed = struct.pack(codes[source], convert(value, source))
    found: Number = struct.unpack(codes[to], packed)[0]
    return found


def divide(a: float, b: float) -> float:
    if b != 0:
        return a / b
    return a * math.copysign(math.inf, b)


def floor_divide(a: Number, b: Number) -> Number | Fraction:
    if isinstance(a, int):
        return a // b if b else 0
    if b == 0:
        return divide(a, b)
    if a == 0 or not (math.isfinite(a) and math.isfinite(b)):
        return a // b
    return Fraction(Fraction(a) // Fraction(b)) or 0.0


def floor_modulo(a: Number, b: Number) -> Number:
    if b == 0:
        return 0 if isinstance(a, int) else math.nan
    return a % b


def truncated_modulo(a: Number, b: Number) -> Number:
    if isinstance(a, int):
        return floor_modulo(abs(a), abs(b)) * (-1 if a < 0 else 1)
    return math.fmod(a, b)


def fused_multiply_add(a: Number, b: Number, c: Number) -> Number | Fraction:
    if isinstance(a, int) or not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    return Fraction(a) * Fraction(b) + Fraction(c) or a * b + c


def power(a: Number, b: Number) -> Number:
    if isinstance(a, int) and isinstance(b, int):
        return pow(a, max(b, 0), 1 << 64)
    try:
        return math.pow(a, b)
    except (OverflowError, ValueError):
        if a < 0 and b != math.floor(b):
            return math.nan
        return math.copysign(math.inf, a if b % 2 == 1 else 1)


def shift_left(a: int, count: int) -> int:
    return a << count if 0 <= count < 64 else 0


def shift_right(a: int, count: int) -> int:
    return a >> (count if 0 <= count < 64 else 64)


def sinpi(x: float) -> float:
    turn = math.remainder(x, 2)
    folded = math.sin(math.pi * min(abs(turn), 1 - abs(turn)))
    return math.copysign(folded, turn if folded else x)


def erfinv(x: float) -> float:
    """The normal quantile, and Newton's method for the digits that 1 - x loses."""
    size = abs(x)
    y = -NormalDist().inv_cdf((1 - size) / 2) / math.sqrt(2)
    for _ in range(2):
        excess = math.erf(y) - size if size < 0.5 else 1 - size - math.erfc(y)
        y -= excess * math.exp(y * y) * (math.sqrt(math.pi) / 2)
    return math.copysign(y, x)


def cospi(x: float) -> float:
    return math.sin(math.pi * (0.5 - abs(math.remainder(x, 2))))
