"""The ops of ops.yaml in stock torch, under the same names."""

import torch
import torch.nn.functional as F
from torch import Tensor

cumsum = cumsum_scan = torch.cumsum
max_pool2d_with_indices = torch.ops.aten.max_pool2d_with_indices
nll_loss2d_forward = torch.ops.aten.nll_loss2d_forward


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def cross_entropy(x: Tensor, target: Tensor, ignored: int, smoothing: float) -> Tensor:
    return F.cross_entropy(x, target, ignore_index=ignored, label_smoothing=smoothing)


def topk_softmax(x: Tensor, k: int) -> tuple[Tensor, ...]:
    return tuple(x.softmax(-1).topk(k, -1))


def linear_recurrence(a: Tensor, x: Tensor) -> Tensor:
    """h[t] = a[t] * h[t - 1] + x[t] along the last axis, in log2(L) steps."""
    step = 1
    while step < x.size(-1):
        x = x + a * F.pad(x[..., :-step], (step, 0))
        a = a * F.pad(a[..., :-step], (step, 0), value=1.0)
        step *= 2
    return x


linear_recurrence_scan = linear_recurrence


def selective_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor
) -> Tensor:
    decay = torch.exp(delta[:, :, None] * A[None, :, :, None])
    h = linear_recurrence(decay, (delta * u)[:, :, None] * B[:, None])
    return (h * C[:, None]).sum(2) + D[:, None] * u


def ctc_loss(x: Tensor, targets: Tensor, frames: Tensor, labels: Tensor) -> Tensor:
    return F.ctc_loss(x.log_softmax(-1), targets, frames, labels, reduction="none")


def gemv_int4(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)
    levels = (((packed[:, :, None] >> shifts) & 15) - 8).reshape(len(packed), -1, 128)
    weight = (levels.float() * scales.float()[:, :, None]).flatten(1)
    return (x.float()[:, None, :] * weight).sum(-1).to(x.dtype)


def grid_sample(x: Tensor, coords: Tensor, corners: bool) -> Tensor:
    return F.grid_sample(x, coords, align_corners=corners)


def upsample_bilinear2d(x: Tensor, size: list[int], corners: bool) -> Tensor:
    return F.interpolate(x, size, mode="bilinear", align_corners=corners)


def scatter_softmax(src: Tensor, index: Tensor, count: int) -> Tensor:
    empty, spread = src.new_zeros(count, src.size(1)), index[:, None].expand_as(src)
    peak = empty.scatter_reduce(0, spread, src.detach(), "amax", include_self=False)
    shares = (src - peak.index_select(0, index)).exp()
    return shares / empty.index_add(0, index, shares).index_select(0, index)


def chamfer(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    distances = (x[:, :, None] - y[:, None]).square().sum(-1)
    return distances.min(2).values, distances.min(1).values


def depthwise_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: int
) -> Tensor:
    return F.conv2d(x, weight, bias, stride, padding, groups=x.size(1))


def bicubic(x: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(x, (height, width), mode="bicubic")


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v)
