"""Calls of the built-ins that torch also has, and the numbers to try them on."""

import itertools
import math

import torch
import torch.nn.functional as F

from opforge.frontend.environment import unreserved

RECORDS = [
    *("acos(a)", "asin(a)", "atan(a)", "sinh(a)", "cosh(a)", "asinh(a)", "acosh(a)"),
    *("atanh(a)", "exp2(a)", "log10(a)", "erfinv(a)", "hypot(a, b)", "logaddexp(a, b)"),
]
FORMULAS = [
    *("relu(a)", "leaky_relu(a)", "leaky_relu(a, 0.2)", "silu(a)", "softplus(a)"),
    *("softplus(a, beta=2, threshold=5)", "gelu(a)", "gelu(a, approximate='tanh')"),
    *("clamp(a, -1, 0.5)", "clip(a, max=b)", "clamp_min(a, b)", "clamp_max(a, 1)"),
    *("xlogy(a, b)", "digamma(a)", "polygamma(1, a)", "polygamma(4, a)", "frac(a)"),
    *("sign(a)", "signbit(a)", "nan_to_num(a)", "nan_to_num(a, 1, neginf=-7)"),
    *("lerp(a, b, 0.25)", "lerp(a, b, b)", "round(a, decimals=1)"),
]
EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 0.999, 1.001, 2.5, -2.25, -3.0, -6.5, 21.0]
EDGES += [1e-20, -1e-7, 89.0, -89.0, 711.0, 3e9, -1e30, math.inf, -math.inf, math.nan]

_NAMES = {
    name: getattr(torch, name, None) or getattr(F, name, None) for name in unreserved()
}


def in_torch(case, a, b):
    names = {**_NAMES, "round": torch.round, "a": a, "b": b}
    return eval(case, names).to(a.dtype)


def operands(case, dtype, drawn):
    """Every edge, or every pair of them, and some seeded numbers of all sizes."""
    seconds = EDGES if "b)" in case or " b," in case else [1.0]
    edges = torch.tensor(list(itertools.product(EDGES, seconds)), dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    numbers = torch.rand(drawn, 2, dtype=dtype, generator=generator) * 2 - 1
    scales = 4.0 ** torch.randint(-2, 4, (drawn, 1), generator=generator)
    return torch.cat([edges, numbers * scales]).t()


def to_float8(x, dtype):
    """Older versions of torch give NaN where an f8e4m3 overflows."""
    return (x.clamp(-448, 448) if dtype == torch.float8_e4m3fn else x).to(dtype)


def float8_probes():
    """Every value of both types, every tie between two, and the f32s next to those."""
    codes = torch.arange(256).byte()
    found = [torch.tensor([464, 480, 61440, 65536, 3e38, 1e-40, math.inf])]
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        values = codes.view(dtype).float()
        found += [values, (values[1:] + values[:-1]) / 2]
    x = torch.cat(found)
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2)])
    return torch.cat([x, -x])
