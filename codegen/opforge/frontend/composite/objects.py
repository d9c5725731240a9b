"""torch's dtypes, layouts and memory formats, as values of tensor-level code."""

from __future__ import annotations

from opforge.frontend.composite import ir, types
from opforge.spec.dtypes import GROUPS, DType

_SCALAR_TYPES = {
    DType.bool: "Bool",
    DType.u8: "Byte",
    DType.i8: "Char",
    DType.i16: "Short",
    DType.i32: "Int",
    DType.u32: "UInt32",
    DType.i64: "Long",
    DType.f8e4m3: "Float8_e4m3fn",
    DType.f8e5m2: "Float8_e5m2",
    DType.f16: "Half",
    DType.bf16: "BFloat16",
    DType.f32: "Float",
    DType.f64: "Double",
}
_OTHERS = {
    "strided": ("at::kStrided", types.Base.LAYOUT),
    "sparse_coo": ("at::kSparse", types.Base.LAYOUT),
    **{
        name: (f"at::MemoryFormat::{native}", types.Base.MEMORY_FORMAT)
        for name, native in (
            ("contiguous_format", "Contiguous"),
            ("preserve_format", "Preserve"),
            ("channels_last", "ChannelsLast"),
            ("channels_last_3d", "ChannelsLast3d"),
        )
    },
}


def dtype(which: DType) -> ir.Expr:
    return ir.call(f"at::k{_SCALAR_TYPES[which]}", types.DTYPE)


def named(name: str) -> ir.Expr | None:
    """`torch.<name>`, if that is one."""
    if len(found := GROUPS.get(name, ())) == 1:
        return dtype(found[0])
    return ir.call(*_OTHERS[name]) if name in _OTHERS else None
