"""For each op of the library `shaped`: how to make arguments, and what it should give.

The oracles are plain torch, and get every float as float64.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
U8, I32, I64 = torch.uint8, torch.int32, torch.int64

TOLERANCES = {BF16: 2**-7, F32: 5e-5, F64: 1e-12}


def eighths(*shape):
    """Values that every float holds, and whose sums are exact in any order."""
    return torch.randint(-32, 33, shape) / 8


def noise(*shape):
    return torch.randn(shape, dtype=F64)


def indices(bound, *shape):
    return torch.randint(max(bound, 1), shape)


def offsets(length, count):
    return indices(length + 1, count + 1).sort().values


def softmax_backward(upstream, y, dim):
    return y * (upstream - (upstream * y).sum(dim, keepdim=True))


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    mean = x.mean(-1, keepdim=True)
    rstd = ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    y = (x - mean) * rstd * (1 if weight is None else weight)
    return y + (0 if bias is None else bias), mean.squeeze(-1), rstd.squeeze(-1)


def decay(x, rate):
    y = x.clone()
    for t in range(1, x.shape[-1]):
        y[..., t] += rate * y[..., t - 1]
    return y


def drift(x):
    y = x.clone()
    for t in range(1, len(x)):
        y[t] += y[t - 1].flip(0) / 2
    return y


def collatz(x, limit):
    n, steps = x.long(), torch.zeros_like(x)
    for _ in range(limit):
        steps = steps + (n != 1)
        n = torch.where(n == 1, 1, torch.where(n % 2 == 0, n // 2, 3 * n + 1))
    return steps


def silu_and_mul(x):
    half = x.shape[-1] // 2
    return torch.nn.functional.silu(x[..., :half]) * x[..., half:]


def rotate(x, positions, table):
    half = table.shape[1] // 2
    rows = table[positions].unsqueeze(-2)
    c, s = rows[..., :half], rows[..., half:]
    u, v = x[..., :half], x[..., half : 2 * half]
    return torch.cat([u * c - v * s, v * c + u * s, x[..., 2 * half :]], -1)


def causal_conv(x, weight):
    width, length = weight.shape[1], x.shape[2]
    padded = pad(x, (width - 1, 0))
    return sum(weight[:, k, None] * padded[..., k : k + length] for k in range(width))


def reflect_pad(x, width):
    before, after = x[..., 1 : width + 1], x.flip(-1)[..., 1 : width + 1]
    return torch.cat([before.flip(-1), x, after], -1)


def sum_into(x, destinations, length):
    return x.new_zeros(*x.shape[:-1], length).index_add(-1, destinations, x)


def reflect_pad_backward(upstream, length, width):
    return sum_into(upstream, reflect_pad(torch.arange(length), width), length)


def segments(x, offsets, mode="mean"):
    y = x.new_full((len(offsets) - 1, x.shape[1]), 0 if mode == "mean" else -1)
    for s in range(len(y)):
        rows = x[offsets[s] : offsets[s + 1]]
        if len(rows):
            y[s] = rows.mean(0) if mode == "mean" else rows.amax(0)
    return y


def add_to_odd(x, source, alpha=1):
    return x + alpha * torch.stack([0 * source, source], -1).flatten(-2)


def unit_row_sum(x):
    rows = x / (1 + x.square().sum(-1, keepdim=True)).sqrt()
    return rows.unsqueeze(0).flatten(0, -2).sum(0)


def overlap_add(x, stride):
    frames, width = x.shape[-2:]
    places = stride * torch.arange(frames)[:, None] + torch.arange(width)
    return sum_into(x.flatten(-2), places.flatten(), frames * stride + width)


def spread(x):
    return 1 + pad(x, (0, 2)) - 2 * pad(x, (1, 1)) + 3 * pad(x.relu(), (2, 0))


def peaks(x):
    rows, columns = x.shape
    diagonals = torch.arange(rows)[:, None] + torch.arange(columns)
    lowest = x.new_full([rows + columns], math.inf)
    return (
        pad(x, (0, 0, 0, 1), value=-math.inf).amax(0),
        lowest.scatter_reduce(0, diagonals.flatten(), x.flatten(), "amin"),
    )


ORACLES = {
    "softmax": lambda x, dim=-1: x.softmax(dim),
    "_softmax_backward": softmax_backward,
    "extremes": lambda x, dim: (x.amin(dim), x.amax(dim)),
    "product": lambda x, dim, keepdim=False: x.prod(dim, keepdim),
    "layer_norm": layer_norm,
    "total": torch.sum,
    "matmul": torch.matmul,
    "center": lambda x: x - x.mean(),
    "square_steps": lambda x: x.square().roll(-1, -1) - x.square(),
    "running_sum": torch.cumsum,
    "decay": decay,
    "drift": drift,
    "collatz": collatz,
    "silu_and_mul": silu_and_mul,
    "rotate": rotate,
    "reverse": lambda x, dim: x.flip(dim),
    "transpose": lambda x: x.mT.contiguous(),
    "causal_conv": causal_conv,
    "reflect_pad": reflect_pad,
    "take": torch.index_select,
    "pick": torch.gather,
    "segments": segments,
    "add_to_odd": add_to_odd,
    "margins": lambda x: (x.sum(1), x.sum(0), x.sum()),
    "unit_row_sum": unit_row_sum,
    "convolve": lambda x, taps: overlap_add(x[..., None] * taps, 1)[..., :-1],
    "overlap_add": overlap_add,
    "spread": spread,
    "wrap": lambda x, period: sum_into(x, torch.arange(x.shape[-1]) % period, period),
    "_reflect_pad_backward": reflect_pad_backward,
    "peaks": peaks,
}

# These round on the way. On `eighths`, the others round at most once, at the end.
INEXACT = {
    *("softmax", "layer_norm", "center", "decay", "drift"),
    *("silu_and_mul", "segments", "unit_row_sum"),
}


def make_pick(x, shape, dim):
    smaller = [max(size - 1, min(size, 1)) for size in shape]
    smaller[dim] = 2 * shape[dim]
    return x(*shape), dim, indices(shape[dim], *smaller)


# The ops with a `dim`, and their arguments for a maker of tensors, a shape and the dim.
ALONG = {
    "softmax": lambda x, shape, dim: (x(*shape), dim),
    "_softmax_backward": lambda x, shape, dim: (x(*shape), x(*shape), dim),
    "extremes": lambda x, shape, dim: (x(*shape), dim),
    # Odd factors, so that a product that wraps does not become zero.
    "product": lambda x, shape, dim: (x(*shape) | 1, dim),
    "running_sum": lambda x, shape, dim: (x(*shape), dim),
    "reverse": lambda x, shape, dim: (x(*shape), dim),
    "take": lambda x, shape, dim: (x(*shape), dim, indices(shape[dim], 2 * shape[dim])),
    "pick": make_pick,
}


@dataclass(frozen=True)
class Case:
    """`make` takes a maker of tensors and three sizes, the second being the length."""

    op: str
    dtype: torch.dtype
    make: Callable
    note: str = ""

    def __str__(self):
        return f"{self.op} {str(self.dtype).removeprefix('torch.')} {self.note}".strip()

    def maker(self, draw=eighths):
        if self.dtype.is_floating_point:
            return lambda *shape: draw(*shape).to(self.dtype)
        return lambda *shape: torch.randint(-99, 100, shape).to(self.dtype)

    def arguments(self, device, sizes=(3, 9, 5), draw=eighths):
        made = self.make(self.maker(draw), *sizes)
        return on_tensors(lambda tensor: tensor.to(device), made)


def along(op, dtype):
    return Case(op, dtype, lambda x, a, n, z: ALONG[op](x, (a, 2, n, z), 2))


def rows(*rest):
    return lambda x, a, n, z: (x(a, z, n), *rest)


def matrix(x, a, n, z):
    return (x(a * z, n),)


def make_rotate(x, a, n, z):
    return x(a, z, 2, 2 * n + 1), indices(5, a, z), x(5, 2 * n)


def make_conv(width, weight_dtype):
    return lambda x, a, n, z: (x(a, z, n), x(z, width).to(weight_dtype))


def make_segments(mode):
    return lambda x, a, n, z: (x(n, z), offsets(n, a), mode)


CASES = [
    along("softmax", F32),
    along("softmax", F64),
    along("_softmax_backward", F64),
    along("extremes", F32),
    along("product", I64),
    Case("product", I64, lambda x, a, n, z: (x(a, n, z) | 1, -2, True), "keepdim"),
    Case("layer_norm", F32, rows()),
    Case("layer_norm", F32, lambda x, a, n, z: (x(a, z, n), x(n)), "weight"),
    Case("layer_norm", F32, lambda x, a, n, z: (x(a, z, n), None, x(n)), "bias"),
    Case("layer_norm", F32, lambda x, a, n, z: (x(a, z, n), x(n), x(n), 0.5), "both"),
    Case("total", F32, rows()),
    Case("total", BF16, rows()),
    Case("matmul", F64, lambda x, a, n, z: (x(a, n), x(n, z))),
    Case("center", F64, matrix),
    Case("square_steps", F32, rows()),
    along("running_sum", F64),
    Case("decay", F32, rows(0.75)),
    Case("drift", F32, lambda x, a, n, z: (x(a, n * z),)),
    Case("collatz", I32, lambda x, a, n, z: (x(a, z, n).abs() + 1, 20)),
    Case("silu_and_mul", F32, lambda x, a, n, z: (x(a, z, 2 * n),)),
    Case("silu_and_mul", BF16, lambda x, a, n, z: (x(a, z, 2 * n),)),
    Case("rotate", F32, make_rotate),
    along("reverse", F32),
    along("reverse", U8),
    Case("transpose", F32, rows()),
    Case("causal_conv", F32, make_conv(4, F32), "static width"),
    Case("causal_conv", F32, make_conv(5, F32), "any width"),
    Case("causal_conv", BF16, make_conv(4, BF16), "static width"),
    Case("causal_conv", BF16, make_conv(2, F32), "float32 weight"),
    Case("reflect_pad", F64, lambda x, a, n, z: (x(a, z, n), n // 2)),
    along("take", F32),
    Case("take", F32, lambda x, a, n, z: (x(a, z, n), 2, indices(n, n).int()), "int32"),
    along("pick", F32),
    Case("segments", F32, make_segments("mean"), "mean"),
    Case("segments", F32, make_segments("max"), "max"),
    Case("add_to_odd", F32, lambda x, a, n, z: (x(a, z, 2 * n), x(a, z, n))),
    Case("margins", F32, matrix),
    Case("margins", BF16, matrix),
    Case("unit_row_sum", F32, rows()),
    Case("convolve", F32, lambda x, a, n, z: (x(a, 2, n), x(z + 1))),
    *(
        Case("overlap_add", F32, rows(stride), f"stride {stride}")
        for stride in (0, 2, 11)
    ),
    Case("spread", F32, rows()),
    Case("wrap", I32, rows(5)),
    Case("wrap", BF16, rows(17)),
    Case(
        "_reflect_pad_backward", F64, lambda x, a, n, z: (x(a, z, 3 * n - 2), n, n - 1)
    ),
    Case("peaks", F32, matrix),
]

# One case for each op, for tests that are slow or do not depend on the dtype.
CASE_OF = {case.op: case for case in reversed(CASES)}


def cases_of(*ops):
    return [case for case in CASES if case.op in ops]


def on_tensors(function, values):
    return tuple(function(v) if torch.is_tensor(v) else v for v in values)


def as_tuple(results):
    return (results,) if torch.is_tensor(results) else tuple(results)


def oracle(op, *arguments, **keywords):
    """The op's results, on the CPU and before they are rounded."""

    def widen(tensor):
        return tensor.to("cpu", F64 if tensor.is_floating_point() else tensor.dtype)

    return as_tuple(ORACLES[op](*on_tensors(widen, arguments), **keywords))


def assert_matches(op, results, expected, like, context=""):
    """Results have the dtype and device of `like`, and the oracle's values."""
    tolerance = TOLERANCES[like.dtype] if op in INEXACT else 0
    for result, exact in zip(as_tuple(results), expected, strict=True):
        assert result.device == like.device
        scale = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(
            result.cpu(),
            exact.to(like.dtype),
            rtol=tolerance,
            atol=min(tolerance, TOLERANCES[F32]) * scale,
            equal_nan=True,
            msg=lambda details: f"{op} {context}: {details}",
        )


def assert_right(library, op, *arguments, **keywords):
    expected = oracle(op, *arguments, **keywords)
    results = getattr(library, op)(*arguments, **keywords)
    context = on_tensors(lambda t: f"{list(t.shape)} by {list(t.stride())}", arguments)
    assert_matches(op, results, expected, arguments[0], context)
