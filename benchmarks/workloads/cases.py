"""The arguments and the targets of each piece of work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    arguments: Callable[[], tuple[Any, ...]]  # On the CPU.
    gpu_target: float | None
    is_formula: bool = False  # Whether the peer may gain from `torch.compile`.
    peak: float | None = None  # The most memory beyond the result, over its size.
    precision: torch.dtype = torch.float32  # The peer's, when the results are compared.


def leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(*shape).to(dtype).requires_grad_()


def image(n: int, c: int, side: int, channels_last: bool = False) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.randn(n, c, side, side).to(memory_format=layout).requires_grad_()


def layer_norm(n: int, d: int, dtype: torch.dtype) -> tuple[Any, ...]:
    return leaf(n, d, dtype=dtype), leaf(d, dtype=dtype), leaf(d, dtype=dtype)


def softmax(n: int, d: int, dtype: torch.dtype) -> tuple[Any, ...]:
    return (leaf(n, d, dtype=dtype),)


def cross_entropy(n: int, classes: int, dtype: torch.dtype) -> tuple[Any, ...]:
    target = torch.randint(classes, (n,))
    target[::7] = -100
    return leaf(n, classes, dtype=dtype), target, -100, 0.1


def topk_softmax(n: int, experts: int) -> tuple[Any, ...]:
    untied = torch.rand(n, experts).argsort(-1) * (6.0 / experts)
    return untied.requires_grad_(), 8


def linear_recurrence(n: int, length: int) -> tuple[Any, ...]:
    return (0.9 + 0.1 * torch.rand(n, length)).requires_grad_(), leaf(n, length)


def cumsum(n: int, length: int) -> tuple[Any, ...]:
    return leaf(n, length), 1


def selective_scan(b: int, d: int, length: int) -> tuple[Any, ...]:
    delta = (0.001 + 0.1 * torch.rand(b, d, length)).requires_grad_()
    rates = (-torch.arange(1.0, 17.0).repeat(d, 1)).requires_grad_()
    mixes = leaf(b, 16, length), leaf(b, 16, length)
    return leaf(b, d, length), delta, rates, *mixes, leaf(d)


def ctc_loss(frames: int, b: int, classes: int, labels: int) -> tuple[Any, ...]:
    return (
        leaf(frames, b, classes),
        torch.randint(1, classes, (b, labels)),
        torch.randint(frames * 3 // 4, frames + 1, (b,)),
        torch.randint(labels // 2, labels + 1, (b,)),
    )


def gemv_int4(n: int, k: int, dtype: torch.dtype) -> tuple[Any, ...]:
    packed = torch.randint(-(2**31), 2**31, (n, k // 8)).int()
    scales = 2.0 ** -torch.randint(6, 10, (n, k // 128))
    return torch.randn(1, k).to(dtype), packed, scales.to(dtype)


def grid_sample(n: int, c: int, side: int) -> tuple[Any, ...]:
    line = torch.linspace(-1, 1, side)
    still = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1)
    flow = still + torch.randn(n, side, side, 2) * (4 / side)
    return image(n, c, side), flow.requires_grad_(), False


def bilinear(n: int, c: int, side: int, channels_last: bool) -> tuple[Any, ...]:
    return image(n, c, side, channels_last), [2 * side] * 2, False


def bicubic(n: int, c: int, side: int) -> tuple[Any, ...]:
    return image(n, c, side), 2 * side, 2 * side


def max_pool(n: int, c: int, side: int) -> tuple[Any, ...]:
    return image(n, c, side), [3, 3], [2, 2], [1, 1]


def nll_loss2d(n: int, c: int, h: int, w: int) -> tuple[Any, ...]:
    target = torch.randint(c, (n, h, w)).masked_fill(torch.rand(n, h, w) < 0.1, 255)
    return torch.randn(n, c, h, w).log_softmax(1).requires_grad_(), target, None, 1, 255


def scatter_softmax(edges: int, nodes: int) -> tuple[Any, ...]:
    return leaf(edges, 8), torch.randint(nodes, (edges,)), nodes


def chamfer(b: int, n: int) -> tuple[Any, ...]:
    return leaf(b, n, 3), leaf(b, n, 3)


def depthwise(
    n: int, c: int, side: int, k: int, channels_last: bool
) -> tuple[Any, ...]:
    return image(n, c, side, channels_last), leaf(c, 1, k, k), leaf(c), 1, k // 2


def attention(b: int, length: int) -> tuple[Any, ...]:
    return leaf(b, 1, length, 16), leaf(b, 1, length, 16), leaf(b, 1, length, 16)


def cases(is_gpu: bool) -> Iterator[Case]:
    def pick(large: _T, small: _T) -> _T:
        return large if is_gpu else small

    half = pick(torch.bfloat16, torch.float32)
    formula = partial(Case, is_formula=True)

    for n, d in pick([(16384, 4096), (65536, 768)], [(2048, 768)]):
        draw = partial(layer_norm, n, d, half)
        yield formula(f"layer_norm {n}x{d}", "layer_norm", draw, 1)
    for n, d in pick([(65536, 2048), (64, 128256)], [(4096, 512)]):
        yield formula(f"softmax {n}x{d}", "softmax", partial(softmax, n, d, half), 1)
    draw = partial(cross_entropy, *pick((4096, 128256), (64, 32000)), half)
    yield formula("cross_entropy", "cross_entropy", draw, 1.3)
    draw = partial(topk_softmax, *pick((16384, 256), (2048, 64)))
    yield Case("topk_softmax", "topk_softmax", draw, 1)

    for n, d in pick([(8, 65536), (12288, 2048)], [(4, 32768)]):
        draw, name = partial(linear_recurrence, n, d), f"linear_recurrence {n}x{d}"
        op = "linear_recurrence" if n > d else "linear_recurrence_scan"
        yield formula(name, op, draw, 3 if n > d else 2)
    for n, d in pick([(262144, 192), (16, 262144)], [(8192, 192), (16, 65536)]):
        draw = partial(cumsum, n, d)
        op = "cumsum" if n > d else "cumsum_scan"
        yield Case(f"cumsum {n}x{d}", op, draw, 3 if n > d else 2)
    draw = partial(selective_scan, *pick((2, 1536, 1024), (1, 96, 128)))
    yield formula("selective_scan", "selective_scan", draw, 3, peak=8)
    draw = partial(ctc_loss, *pick((400, 32, 1024, 80), (150, 8, 64, 30)))
    yield Case("ctc_loss", "ctc_loss", draw, 0.7, precision=torch.float64)
    draw = partial(gemv_int4, *pick((14336, 4096), (1024, 1024)), half)
    yield formula("gemv_int4", "gemv_int4", draw, 1.5)

    peak = pick(None, 1.5)
    draw = partial(grid_sample, *pick((8, 64, 256), (2, 16, 96)))
    yield Case("grid_sample", "grid_sample", draw, 0.7, peak=peak)
    small = pick((8, 128, 128), (2, 32, 64))
    for name, is_last in ("bilinear", False), ("bilinear channels-last", True):
        draw = partial(bilinear, *small, is_last)
        yield Case(name, "upsample_bilinear2d", draw, 1.5, peak=peak)
    draw = partial(max_pool, pick(128, 2), 64, 112)
    yield Case("max_pool", "max_pool2d_with_indices", draw, 1.2)
    draw = partial(nll_loss2d, *pick((8, 19, 512, 1024), (2, 19, 256, 256)))
    yield Case("nll_loss2d", "nll_loss2d_forward", draw, 1)
    draw = partial(scatter_softmax, *pick((8_000_000, 200_000), (100_000, 5_000)))
    yield formula("scatter_softmax", "scatter_softmax", draw, 0.8)
    draw = partial(chamfer, *pick((16, 4096), (2, 512)))
    yield formula("chamfer", "chamfer", draw, 2)
    draw = partial(depthwise, pick(64, 2), 96, 56, 7, False)
    yield Case("depthwise 7x7", "depthwise_conv2d", draw, 1)
    draw = partial(depthwise, pick(64, 2), 96, 56, 3, True)
    yield Case("depthwise 3x3 channels-last", "depthwise_conv2d", draw, 0.7)

    yield Case("bicubic", "bicubic", partial(bicubic, *small), None, peak=peak)
    for length in 256, 1024:
        draw = partial(attention, pick(256, 2), length)
        yield Case(f"attention of {length}", "attention", draw, None, peak=12)
