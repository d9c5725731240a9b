"""The ops of the `rows` fixture in plain torch, and softmaxes in random spellings."""

import math
import random

import torch

from opforge.ir.kernel_interpreter import Array
from support.kernels import kernel_op


def softmax(x):
    rises = (x - x.amax(-1, keepdim=True)).exp()
    return rises / rises.sum(-1, keepdim=True)


def tempered(x, keep, t):
    peak = x.masked_fill(~keep, -math.inf).amax(-1, keepdim=True)
    rises = ((x - peak) / t).exp().where(keep, 0)
    return (rises / rises.sum(-1, keepdim=True)).where(keep, 0)


def smoothed_loss(x, target):
    peak = x.amax(-1)
    lse = peak + (x - peak[:, None]).exp().sum(-1).log()
    return lse - 0.75 * x.gather(1, target[:, None])[:, 0] - 0.25 * x.mean(-1)


def standardized(x):
    return torch.nn.functional.layer_norm(x, x.shape[1:], eps=1)


def arguments(name, rows, length):
    x = 3 * torch.randn(rows, length)
    return {
        "tempered": (x, torch.rand(rows, length) < 0.7, 0.5),
        "smoothed_loss": (x, torch.randint(length, [rows])),
    }.get(name, (x,))


_SCHEMA = "f(Tensor x, Tensor keep, float s) -> (Tensor result, Tensor total)"
_HEAD = """\
x: T[B, N]
keep: bool[B, N]
result: T[B, N]
total: T[B]
for b in grid(B):
"""


def random_kernel(seed):
    draw = random.Random(seed)
    score = draw.choice(
        ["x[b, n]", "x[b, n]", "x[b, n] * s", "(x[b, n] if keep[b, n] else -inf)"]
    )
    mask = draw.choice(["", "", "keep[b, n]", "n != b"])
    over = f"for n in range(N){f' if {mask}' * bool(mask)}"
    guard = draw.choice(
        ["peak", "peak", "0 if peak == -inf else peak", "0 if isinf(peak) else peak"]
    )
    rise = draw.choice(
        [
            *["exp({} - peak)"] * 2,
            "exp(({} - peak) / s)",
            "exp2(1.5 * ({} - peak))",
            "exp({} * s - peak * s)",
        ]
    ).format(score)
    default = draw.choice(["", ", default=-inf", ", default=0"])
    value = draw.choice([f"{rise} / mass"] * 2 + [f"{score} - peak - log(mass)"])
    mass = f"mass = sum({rise} {over})"
    other = f" + sum(exp(({score} - peak) * 0.25) {over})"
    more = draw.choice(["", other, " + sum(x[b, n] for n in range(N))"])
    lines = [
        f"peak = max(({score} {over}){default})",
        f"peak = {guard}",
        *draw.choice([[mass], [mass], ["mass = 1.0", "if b != 1:", f"  {mass}"]]),
        f"total[b] = mass{more}",
        "for n in grid(N):",
        f"  result[b, n] = {value}{f' if {mask} else 0' * bool(mask)}",
    ]
    body = _HEAD + "".join(f"  {line}\n" for line in lines)
    return kernel_op(body, _SCHEMA, "{T: f32}")


def random_arguments(draw):
    """A row of under eight elements may be cut anywhere, and others at every 64th."""
    shape = 2, draw.choice([1, 4, 4, 7, 7, 7, 7, 7, 7, 66])
    x = []
    for _ in range(shape[0]):
        row = [draw.randint(-12, 12) / 4 for _ in range(shape[1])]
        hidden = draw.choice([0, 0, 1, 4, 64])
        row[:hidden] = [-math.inf] * len(row[:hidden])
        if draw.random() < 0.3:
            row[draw.randrange(len(row))] = draw.choice([math.inf, math.nan, 200.0])
        x += row if draw.random() < 0.5 else row[::-1]
    share = draw.choice([0.2, 0.7, 1])
    keep = [draw.random() < share for _ in x]
    scale = draw.choice([0.5, 0.5, 2.0, -1.0, 0.0])
    return [Array.of(shape, x), Array.of(shape, keep), scale]
