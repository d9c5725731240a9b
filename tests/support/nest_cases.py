"""The ops of the `nests` fixture in plain torch, and random kernels of their kinds."""

import random

import torch
import torch.nn.functional as F

from opforge.ir.kernel_interpreter import Array
from support.kernels import kernel_op


def group_norm(x, groups, gain):
    grouped = x.unflatten(1, (groups, -1))
    power = grouped.square().mean((2, 3, 4), keepdim=True)
    return (grouped * (power + 1).rsqrt()).flatten(1, 2) * gain[:, None, None]


def instance_norm(x, gain):
    return group_norm(x, x.size(1), gain)


def depthwise(x, weight, stride, padding):
    return F.conv2d(x, weight[:, None], None, stride, padding, groups=x.size(1))


def masked_softmax(x, keep):
    return x.softmax(-1) * keep[:, None]


def align(scores, labels, lengths):
    def one(b):
        alpha = scores.new_zeros(labels.size(1))
        for t in range(1, lengths[b]):
            ways = torch.cat([alpha[:1], alpha[1:].logaddexp(alpha[:-1])])
            alpha = ways + scores[t, b, labels[b]]
        return alpha[-1]

    return torch.stack([one(b) for b in range(len(labels))])


def chain(emit, move, lengths):
    def one(b):
        alpha = emit.new_zeros(len(move))
        for t in range(1, lengths[b]):
            alpha = (alpha[:, None] + move).logsumexp(0) + emit[b, t]
        return alpha.sum()

    return torch.stack([one(b) for b in range(len(emit))])


def farthest(points, count):
    last, found = torch.zeros(len(points), dtype=torch.int64), []
    nearest = points.new_full(points.shape[:2], torch.inf)
    for _ in range(count):
        found.append(last)
        chosen = points[torch.arange(len(points)), last]
        nearest = nearest.minimum((points - chosen[:, None]).square().sum(-1))
        last = nearest.argmax(1)
    return torch.stack(found, 1)


def arguments(name, size):
    """A call in which the shared loops have about `size` iterations."""
    lengths = torch.tensor([4, 1, 3])
    return {
        "group_norm": (torch.randn(2, 6, 2, size), 2, torch.randn(6)),
        "instance_norm": (torch.randn(2, 3, 2, size), torch.randn(3)),
        "depthwise": (torch.randn(1, 2, 3, size), torch.randn(2, 3, 3), 2, 1),
        "masked_softmax": (torch.randn(3, size), torch.tensor([True, False, True])),
        "align": (torch.randn(4, 3, 2), torch.randint(2, [3, size]), lengths),
        "chain": (torch.randn(3, 4, size), torch.randn(size, size) / 2, lengths),
        "farthest": (torch.randn(3, size, 2), 3),
    }[name]


_SCHEMA = "f(Tensor x, Tensor lengths, int k) -> Tensor"
_HEAD = """\
x: T[B, H, W]
lengths: T[B]
row: T[B, W] = 1
other: T[B, W] = 2
result: T[B, H, W] = 0
"""


def random_kernel(seed):
    """Half have only nests and branches, and half also hand rows from loop to loop."""
    draw, has_rows = random.Random(seed), seed % 2

    def reduction():
        over = draw.choice(["i, j in grid(H, W)", "j in range(W) for i in range(H)"])
        term = draw.choice(["x[b, i, j]", "x[b, i, j] * a", "x[b, i, j] + j", "i - a"])
        if has_rows and draw.random() < 0.6:
            over, term = "j in range(W)", draw.choice(["row[b, j]", "other[b, j] + a"])
        way = draw.choice(["sum({})", "sum({})", "max(({}), default=k)"])
        return [f"a = ({way.format(f'{term} for {over}')} + a) % 11"]

    def shift():
        target, source = draw.sample(["row", "other"], 2)
        at = draw.choice(["j", "(j + 1) % W", "W - 1 - j", "a % W"])
        return ["for j in grid(W):", f"  {target}[b, j] = {source}[b, {at}] + a + j"]

    def statement(depth):
        kinds = ["reduction"] * 2 + ["if"] * (depth < 2)
        kinds += ["shift", "shift", "element", *["loop"] * (depth < 2)] * has_rows
        match draw.choice(kinds):
            case "reduction":
                return reduction()
            case "shift":
                return shift()
            case "element":
                return [draw.choice(["row[b, 0] = a", "a = other[b, W - 1] % 7"])]
            case "loop":
                count = draw.choice(["2", "lengths[b]"])
                return [f"for _ in range({count}):", *block(depth + 1)]
        test = draw.choice(["a % 2 == 0", "lengths[b] > 1", "k > 0"])
        otherwise = ["else:", *block(depth + 1)] * draw.randint(0, 1)
        return [f"if {test}:", *block(depth + 1), *otherwise]

    def block(depth):
        count = draw.randint(1, 2) + (depth == 0)
        return [f"  {line}" for _ in range(count) for line in statement(depth)]

    last = f"    result[b, i, j] = x[b, i, j] + a{' + row[b, j]' * has_rows}"
    lines = [
        "for b in grid(B):",
        "  a = k",
        *block(0),
        "  for i, j in grid(H, W):",
        last,
    ]
    return kernel_op(_HEAD + "\n".join(lines), _SCHEMA)


def random_arguments(draw):
    shape = draw.choice([1, 2]), draw.choice([0, 1, 2, 3]), draw.choice([1, 4, 5])
    x = Array.of(shape, draw.choices(range(9), k=Array(shape).size))
    lengths = Array.of(shape[:1], draw.choices(range(4), k=shape[0]))
    return [x, lengths, draw.randint(0, 1)]
