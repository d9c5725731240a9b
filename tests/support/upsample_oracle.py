"""Nearest upsampling and its transpose, from the index rule in Python's own numbers."""

import math
from fractions import Fraction

import torch

import opforge_ops


def upsample(x, size, scales=(), **keywords):
    """The library's op for as many axes as `size` has."""
    op = getattr(opforge_ops, f"upsample_nearest{len(size)}d")
    return op(x, size, *scales, **keywords)


def gradient(x, upstream, scales=()):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(upsample(x, upstream.shape[2:], scales), x, upstream)[0]


def sources(length, new_length, scale=None):
    """A scale stands for the simple fraction that it was rounded from, if any."""
    if scale is None or not scale > 0:
        return [o * length // new_length for o in range(new_length)]
    simple = Fraction(min(scale, 1e300)).limit_denominator(10**6)
    meant = simple if math.isclose(simple, scale, rel_tol=2**-51) else scale
    return [math.floor(min(o / meant, length - 1)) for o in range(new_length)]


def tables(shape, size, scales):
    axes = zip(shape[2:], size, scales or [None] * len(size), strict=True)
    return enumerate((torch.tensor(sources(*axis)) for axis in axes), start=2)


def exact_forward(x, size, scales=()):
    y = x.detach().cpu()
    for axis, table in tables(x.shape, size, scales):
        y = y.index_select(axis, table)
    return y.to(x.device)


def exact_gradient(x, upstream, scales=()):
    """Summed in float64, and rounded once."""
    total = upstream.to("cpu", torch.float64)
    for axis, table in tables(x.shape, upstream.shape[2:], scales):
        shape = (*total.shape[:axis], x.shape[axis], *total.shape[axis + 1 :])
        total = total.new_zeros(shape).index_add_(axis, table, total)
    return total.to(upstream)
