"""`bitcast(x, dtype)`.

Only f32 and f64 have an instruction for it. A narrower float is held as an f32, so its
bits are worked out from that one's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from opforge import ir
from opforge.frontend.scalar.arithmetic import Arithmetic, integers
from opforge.frontend.scalar.expressions import Context
from opforge.frontend.values import LoweringError, Numeric, Value, number
from opforge.ir import builtins, numbers
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType

_SIGNED = {8: DType.i8, 16: DType.i16, 32: DType.i32, 64: DType.i64}


def lower(context: Context, arguments: Sequence[Value]) -> ir.Expr:
    match arguments:
        case [given, DType() as to]:
            arithmetic, value = context.arithmetic, number(given)
        case _:
            raise LoweringError("expected bitcast(number, dtype)")
    source = _source(context, value, to)
    if DType.bool in (source, to):
        raise LoweringError("a bool has no bits to cast; write u8(x) or x != 0")
    if source.bits != to.bits:
        peers = " or ".join(f"{d}(x)" for d in _of_width(to.bits, source.is_float))
        raise LoweringError(
            f"{source} has {source.bits} bits, but {to} has {to.bits}; "
            f"cast the number first, with {peers}"
        )
    bits = arithmetic.builder.bind(arithmetic.coerce(value, source), "number")
    if source.is_float:
        bits = _encoded(arithmetic, bits, source)
    return _decoded(arithmetic, bits, to) if to.is_float else ir.cast(bits, to)


def _of_width(bits: int, is_float: bool) -> list[DType]:
    kind = (d for d in DType if d.is_float == is_float and d is not DType.bool)
    return [dtype for dtype in kind if dtype.bits == bits]


def _source(context: Context, value: Numeric, to: DType) -> DType:
    """An f32 stands for the narrow float it was cast to, or the body's only one."""
    arithmetic, rounded = context.arithmetic, context.arithmetic.builder.rounded
    if literals := integers(value):
        if not all(-(1 << to.bits - 1) <= n < 1 << to.bits for n in literals):
            raise LoweringError(f"{max(literals, key=abs)} has more bits than {to}")
        return _SIGNED[to.bits]
    own = arithmetic.default(value)
    if own.is_float and not isinstance(value, ir.Expr):
        own = DType.f64 if to.bits == 64 else DType.f32
    if own is not DType.f32 or to.bits >= 32:
        return own
    arithmetic.builder.depends_on_half = True
    if isinstance(value, ir.Expr) and value in rounded:
        return rounded[value]
    used: set[DType | str] = {*context.types.values(), *rounded.values()}
    used.update(b.element for b in (context.tensors.buffers if context.tensors else ()))
    # A formula has no op on its stack, so any op's declaration counts.
    running = [each for each in context.stack if isinstance(each, Op)]
    for op in running or context.environment.library.ops:
        used.update(op.declared.values())
    found = [dtype for dtype in _of_width(to.bits, is_float=True) if dtype in used]
    return found[0] if len(found) == 1 else own


def _encoded(arithmetic: Arithmetic, value: ir.Expr, dtype: DType) -> ir.Expr:
    """An integer whose lowest bits are those of the float."""
    bind = arithmetic.builder.bind
    bits = bind(ir.call(builtins.TO_BITS[dtype.compute], value), "bits")
    if dtype is dtype.compute or dtype is DType.bf16:
        return bits >> 16 if dtype is DType.bf16 else bits
    fraction, bias, infinity, nan = _format(dtype)
    size = bind(ir.call(builtins.ABS, value), "size")
    normal = ((bits & 0x7FFFFFFF) >> (23 - fraction)) - ((127 - bias) << fraction)
    steps = ir.cast(size * 2.0 ** (bias - 1 + fraction), DType.i32)
    code = ir.select(size < 2.0 ** (1 - bias), steps, normal)
    if infinity:
        is_infinite = ir.call(builtins.IS_INF, size)
        code = ir.select(is_infinite, ir.constant(infinity, DType.i32), code)
    code = ir.select(ir.call(builtins.IS_NAN, size), ir.constant(nan, DType.i32), code)
    return code | ((bits >> 31) << (dtype.bits - 1))


def _decoded(arithmetic: Arithmetic, bits: ir.Expr, dtype: DType) -> ir.Expr:
    bind, as_float = arithmetic.builder.bind, builtins.FROM_BITS[dtype.compute]
    bits = bind(ir.cast(bits, _SIGNED[dtype.compute.bits]), "bits")
    if dtype is dtype.compute or dtype is DType.bf16:
        value = ir.call(as_float, bits << 16 if dtype is DType.bf16 else bits)
    else:
        fraction, bias, infinity, nan = _format(dtype)
        sign = 1 << (dtype.bits - 1)
        code = bind(bits & (sign - 1), "code")
        normal = ir.call(as_float, (code << (23 - fraction)) + ((127 - bias) << 23))
        steps = ir.cast(code, DType.f32) * 2.0 ** (1 - bias - fraction)
        size = ir.select(code < 1 << fraction, steps, normal)
        size = ir.select(code >= (infinity or nan), ir.constant(math.nan, dtype), size)
        if infinity:
            size = ir.select(
                ir.equal(code, infinity), ir.constant(math.inf, dtype), size
            )
        size = bind(size, "size")
        value = ir.select(ir.equal(bits & sign, 0), size, -size)
    return arithmetic.builder.note_rounding(value, dtype)


def _format(dtype: DType) -> tuple[int, int, int | None, int]:
    """The bits of the fraction, the exponent's bias, and the codes of inf and NaN."""
    fraction = numbers.FORMATS[dtype].digits - 1
    ones = (1 << (dtype.bits - 1)) - 1
    infinity = None if dtype is DType.f8e4m3 else ones >> fraction << fraction
    return fraction, ones >> (fraction + 1), infinity, ones
