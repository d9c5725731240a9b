"""The order-dependent ops past 2**31 elements.

Every sample of a batch is one of two, so each must give what those give alone.
"""

import pytest
import torch

import opforge_ops as ops
from support.projects import huge, needs_free_memory

pytestmark = huge

# 2**24 elements a sample.
BATCH, SHAPE = 130, (4, 16, 512, 512)


def alternating(pair, count):
    return pair.repeat(count // 2, *[1] * (pair.dim() - 1))


def cycle(x, length, *shape):
    """The same indices for every sample, with repeats."""
    steps = torch.arange(torch.Size(shape).numel(), device=x.device).view(shape)
    return (steps * 7 % length).expand(len(x), *shape)


def points(x, *shape):
    return (cycle(x, 17, *shape) / 8 - 1).to(x.dtype)


def images(x):
    return x.flatten(1, 2)


CALLS = {
    "adaptive_avg_pool": lambda x: ops.adaptive_avg_pool3d(x, [8, 128, 64]),
    "adaptive_max_pool": lambda x: ops.adaptive_max_pool3d(x, [8, 128, 64])[0],
    "avg_pool": lambda x: ops.avg_pool3d(x, 2),
    "max_pool": lambda x: ops.max_pool3d(x, 4),
    "fractional": lambda x: ops.fractional_max_pool3d(
        x, [2] * 3, [4, 99, 99], x.new_full([len(x), 4, 3], 0.25)
    )[0],
    "unpool": lambda x: ops.max_unpool2d(
        images(x)[..., :8], cycle(x, 512**2, 64, 512, 8), [512, 512]
    ),
    "linear": lambda x: ops.upsample_linear1d(x.flatten(1, 3), [256], False),
    "bilinear": lambda x: ops.upsample_bilinear2d(images(x), [256, 1024], False),
    "bicubic": lambda x: ops.upsample_bicubic2d(images(x), [128, 128], False),
    "trilinear": lambda x: ops.upsample_trilinear3d(x, [8, 256, 256], False),
    "antialiased": lambda x: ops.upsample_bilinear2d_aa(images(x), [128, 128], False),
    "sample 2-D": lambda x: ops.grid_sampler_2d(
        images(x), points(x, 9, 9, 2), 0, 0, True
    ),
    "sample 3-D": lambda x: ops.grid_sampler_3d(x, points(x, 3, 9, 9, 3), 0, 1, True),
    "pad": lambda x: ops.reflection_pad3d(x, [1, 2, 3, 0, 0, 1]),
    "loss": lambda x: ops.nll_loss2d(images(x), cycle(x, 64, 512, 512), None, 0),
    "index_reduce": lambda x: ops.index_reduce(
        x[:, :2, :2], 3, cycle(x, 512, 64)[0], x[:, 2:, :2, :64], "amax"
    ),
    "subscript": lambda x: ops.index(x, [None, None, cycle(x, 3, 5)[0] - 2]),
    "cumsum": lambda x: ops.cumsum(x, 4),
    "median": lambda x: ops.median(x, 4)[0],
}


def both_ways(call, x):
    y = call(x.requires_grad_())
    return y.detach(), *torch.autograd.grad(y, x, y.detach())


@pytest.mark.parametrize("name", CALLS)
def test_each_sample_is_as_it_is_alone(cuda, name):
    needs_free_memory(60)
    pair = torch.randint(-4, 5, (2, *SHAPE), device=cuda).bfloat16()
    expected = both_ways(CALLS[name], pair.clone())
    actual = both_ways(CALLS[name], alternating(pair, BATCH))
    for whole, wanted in zip(actual, expected, strict=True):
        for part in whole.split(2):
            torch.testing.assert_close(part, wanted)


def test_a_histogram_counts_them_all(cuda):
    needs_free_memory(12)
    x = torch.ones(2**31 + 2**24, dtype=torch.bfloat16, device=cuda)
    x[-(2**24) :] = 3
    assert ops.histc(x, 2, 0, 4).tolist() == [2**31, 2**24]


def test_a_store_reaches_the_end(cuda):
    needs_free_memory(12)
    x = torch.zeros(3, 2**30, dtype=torch.uint8, device=cuda)
    at = torch.tensor([-1, -1, 2**31], device=cuda)
    ops.put_(x, at, x.new_tensor([1, 2, 4]), True)
    ops.index_put_(x, [at[:1], at[:1] - 1], x.new_tensor([5]))
    assert x[2, [0, -2, -1]].tolist() == [4, 5, 3]
    assert x.count_nonzero() == 3
