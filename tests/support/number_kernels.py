"""Random kernels of torch's functions, and of casts between bits and narrow floats."""

import random

from support.kernels import kernel_op

# Each is smooth for any operands, or all but everywhere.
_SMOOTH = [
    *("atan({})", "asinh({})", "silu({})", "gelu({})", "softplus({}, 2)", "relu({})"),
    *("asin(tanh({}) / 2)", "erfinv(sin({}) / 2)", "sinh(cos({}))", "exp2(sin({}))"),
    *(
        "hypot({}, {} + 9)",
        "logaddexp({}, {})",
        "lerp({}, {}, 0.3)",
        "clamp({}, -1, 1)",
    ),
]
_INTEGERS = [
    *("u32({}) * 2654435761", "u32({}) - u32({})", "u32({}) >> 7", "{} + u32({})"),
    *("bitcast(i32({}), u32)", "bitcast(f32({}), i32)", "bitcast(f64({}), i64)"),
    *("bitcast(f8e4m3({}), u8)", "bitcast(f8e5m2({}), i8)", "bitcast(f16({}), i16)"),
    *("i32(bitcast(u8({}), f8e4m3))", "ids[bitcast(f32({}), u32) * 3 % N]"),
]


def _expression(draw, forms, leaves, depth):
    if not depth:
        return draw.choice(leaves)
    form = draw.choice(forms)
    parts = [
        _expression(draw, forms, leaves, depth - 1) for _ in range(form.count("{"))
    ]
    return f"({form.format(*parts)})"


def smooth_kernel(seed):
    draw = random.Random(seed)
    term = _expression(draw, _SMOOTH, ["x[n]", "x[k]", "(x[n] - x[k] / 3)"], 2)
    body = "x: T[N]\nresult: T[N]\nfor n in grid(N):\n"
    body += f"  result[n] = sum({term} for k in range(N))"
    return kernel_op(body, "f(Tensor x) -> Tensor", "{T: f64}")


def bits_kernel(seed):
    draw = random.Random(seed)
    value = _expression(draw, _INTEGERS, ["ids[n]", "n", "(n - N)"], 3)
    body = f"ids: T[N]\nresult: i64[N]\nfor n in grid(N):\n  result[n] = {value}"
    return kernel_op(body, "f(Tensor ids) -> Tensor", "{T: u32}")
