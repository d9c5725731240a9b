"""The ops of examples/real_ops in plain torch, to time and to test them against."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    wide = _wide(x)
    normal = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normal.to(x.dtype) * weight).to(x.dtype)


def silu_and_mul(x: Tensor) -> Tensor:
    gate, value = _wide(x).chunk(2, -1)
    return (F.silu(gate) * value).to(x.dtype)


def rotary(x: Tensor, positions: Tensor, cos_sin: Tensor, neox: bool = True) -> Tensor:
    width = cos_sin.size(1)
    cos, sin = _wide(cos_sin)[positions].unsqueeze(-2).chunk(2, -1)
    head = _wide(x[..., :width])
    u, v = head.chunk(2, -1) if neox else (head[..., 0::2], head[..., 1::2])
    turned = u * cos - v * sin, v * cos + u * sin
    head = torch.cat(turned, -1) if neox else torch.stack(turned, -1).flatten(-2)
    head = head.to(x.dtype)
    return head if width == x.size(-1) else torch.cat([head, x[..., width:]], -1)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    silu: bool = False,
) -> Tensor:
    (channels, width), length = weight.shape, x.size(2)
    if seq_idx is None:
        kernel = weight.unsqueeze(1)
        y = F.conv1d(x, kernel, bias, padding=width - 1, groups=channels)[..., :length]
    else:
        windows = F.pad(x, (width - 1, 0)).unfold(2, width, 1)
        owners = F.pad(seq_idx, (width - 1, 0)).unfold(1, width, 1)
        is_own = (owners == seq_idx.unsqueeze(2)).unsqueeze(1)
        y = (windows * is_own * weight.unsqueeze(1)).sum(3)
        y = y if bias is None else y + bias.unsqueeze(1)
    return F.silu(y) if silu else y


def sigmoid_focal_loss(
    x: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
) -> Tensor:
    is_hit = target.unsqueeze(1) == torch.arange(x.size(1), device=x.device)
    z = torch.where(is_hit, _wide(x), -_wide(x))
    loss = -(torch.sigmoid(-z) ** gamma) * F.logsigmoid(z)
    loss = torch.where(is_hit, alpha * loss, (1 - alpha) * loss)
    if weight is not None:
        loss = loss * F.pad(weight, (0, 1), value=1)[target].unsqueeze(1)
    return loss.to(x.dtype)


def roi_align(
    x: Tensor, rois: Tensor, scale: float, ph: int, pw: int, ratio: int, aligned: bool
) -> Tensor:
    """Bilinear sampling is separable, so a box is two small matrix products."""

    def shares(low: Tensor, high: Tensor, bins: int, size: int) -> Tensor:
        span = (high - low) * scale
        step = (span if aligned else span.clamp(min=1)) / bins
        count = ratio if ratio > 0 else max(math.ceil(step.item()), 0)
        places = (torch.arange(bins * count).to(x) + 0.5) / count
        at = (low * scale - 0.5 * aligned + step * places).view(bins, count, 1)
        distances = (at.clamp(0, size - 1) - torch.arange(size).to(x)).abs()
        hats = (1 - distances).relu() * ((at >= -1) & (at <= size))
        return hats.sum(1) / max(count, 1)

    boxes = [
        shares(top, bottom, ph, x.size(2))
        @ x[int(image.item())]
        @ shares(left, right, pw, x.size(3)).T
        for image, left, top, right, bottom in rois
    ]
    return torch.stack(boxes)


def lif(
    x: Tensor,
    v0: Tensor,
    tau: float = 2.0,
    v_th: float = 1.0,
    v_reset: float | None = 0.0,
    detach_reset: bool = False,
    sharpness: float = 4.0,
) -> tuple[Tensor, Tensor]:
    v, spikes = v0, []
    for current in x:
        h = v + (current - (v - (v_reset or 0))) / tau
        soft = torch.sigmoid(sharpness * (h - v_th))
        spikes.append((h >= v_th) + (soft - soft.detach()))
        g = spikes[-1].detach() if detach_reset else spikes[-1]
        v = h - g * v_th if v_reset is None else h * (1 - g) + v_reset * g
    return torch.stack(spikes), v
