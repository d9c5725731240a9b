"""The element types, their names, and how they promote."""

from __future__ import annotations

from enum import Enum
from functools import cache


class DType(Enum):
    """A dtype: torch's name for it, and its width. Members go by their YAML names."""

    bool = ("bool", 8)
    u8 = ("uint8", 8)
    i8 = ("int8", 8)
    i16 = ("int16", 16)
    i32 = ("int32", 32)
    u32 = ("uint32", 32)
    i64 = ("int64", 64)
    f8e4m3 = ("float8_e4m3fn", 8)
    f8e5m2 = ("float8_e5m2", 8)
    f16 = ("float16", 16)
    bf16 = ("bfloat16", 16)
    f32 = ("float32", 32)
    f64 = ("float64", 64)

    def __init__(self, torch_name: str, bits: int) -> None:
        self.torch_name = torch_name
        self.bits = bits
        self.is_float = "float" in torch_name
        self.is_int = "int" in torch_name
        self.is_unsigned = "uint" in torch_name

    def __str__(self) -> str:
        return self.name

    @property
    def compute(self) -> DType:
        """The type that values of this dtype have once loaded."""
        return DType.f32 if self.is_float and self.bits < 32 else self

    @property
    def range(self) -> range:
        """The values of a type that is not a float."""
        if self is DType.bool:
            return range(2)
        half = 1 << (self.bits - 1)
        return range(2 * half) if self.is_unsigned else range(-half, half)


FLOAT8S = (DType.f8e4m3, DType.f8e5m2)
# torch has few ops for these, so they are in no group.
UNGROUPED = (DType.u32, *FLOAT8S)
FLOATS = tuple(dtype for dtype in DType if dtype.is_float and dtype not in UNGROUPED)
INTS = tuple(dtype for dtype in DType if dtype.is_int and dtype not in UNGROUPED)

BY_NAME = {name: dtype for dtype in DType for name in (dtype.name, dtype.torch_name)}
_TORCH_ALIASES = {
    "half": DType.f16,
    "float": DType.f32,
    "double": DType.f64,
    "short": DType.i16,
    "int": DType.i32,
    "long": DType.i64,
}
GROUPS: dict[str, tuple[DType, ...]] = {
    "floats": FLOATS,
    "ints": INTS,
    **{name: (dtype,) for name, dtype in (BY_NAME | _TORCH_ALIASES).items()},
}


@cache
def promote(a: DType, b: DType) -> DType:
    """The type in which two compute types meet."""
    narrow, wide = sorted((a, b), key=list(DType).index)
    if (narrow, wide) == (DType.u8, DType.i8):
        return DType.i16
    is_signed = narrow.is_int and not narrow.is_unsigned
    return DType.i64 if wide is DType.u32 and is_signed else wide
