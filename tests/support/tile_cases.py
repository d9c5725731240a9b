"""The ops of fixtures/tiles in plain torch, and arguments for them."""

import torch
import torch.nn.functional as F


def stencil(x, weight, stride, padding):
    return F.conv2d(x, weight[:, None], None, stride, padding, groups=len(weight))


def laplacian(x):
    taps = x.new_tensor([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
    return F.conv2d(x[None], taps[None, None], padding=1)[0]


def nearest(x):
    distances = (x[:, None] - x).abs().sum(-1)
    return distances.fill_diagonal_(torch.inf).argmin(1)


def products(x, y):
    return x @ y.T


def unpacked_products(x, words, scales, group):
    k = torch.arange(x.size(1), device=x.device)
    levels = ((words[:, k // 8] >> 4 * (k % 8)) & 15) - 8
    return x @ (levels * scales[:, k // group]).T


def image(*shape, channels_last=False):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.randn(shape).contiguous(memory_format=layout)


def packed(rows, columns, length, group):
    words = torch.randint(-(2**31), 2**31, (columns, -(-length // 8))).int()
    scales = torch.randn(columns, -(-length // group))
    return torch.randn(rows, length), words, scales, group
