"""Draws calls of torch's order-dependent ops, with ties, NaN and invalid arguments.

Each function takes a `Draw`, and gives the name of an ATen op and its arguments.
"""

import random

import torch


class Draw(random.Random):
    def sizes(self, count, low=1, high=6):
        return [self.randint(low, high) for _ in range(count)]

    def flag(self):
        return self.random() < 0.5

    def floats(self, *shape, has_specials=True):
        """Of few values or of many, and in any layout."""
        x = torch.randn(shape, dtype=torch.float64)
        if self.flag():
            x = x.round()
        if has_specials and self.random() < 0.25:
            for special in (torch.nan, torch.inf, -torch.inf):
                x[torch.rand(shape) < 0.1] = special
        order = self.choice(
            [
                [*range(x.dim())],
                [0, *range(2, x.dim()), 1][: x.dim()],
                self.sample(range(x.dim()), x.dim()),
            ]
        )
        return torch.empty_permuted(shape, order, dtype=x.dtype).copy_(x)

    def spatial(self, rank, high=7, **options):
        """With a batch, which may be empty, or with none."""
        lead = self.choice([[0, 2], [1, 1], [2, 3], [2, 19], [3]])
        return self.floats(*lead, *self.sizes(rank, 1, high), **options)


def adaptive(draw):
    rank, name = draw.choice([2, 3]), draw.choice(["_adaptive_avg", "adaptive_max"])
    return f"{name}_pool{rank}d", draw.spatial(rank), draw.sizes(rank, 1, 9)


def sliding(draw):
    x, kernel = draw.spatial(3), draw.sizes(draw.choice([1, 3]), 1, 3)
    stride = draw.choice([[], draw.sizes(1, 1, 3), draw.sizes(3, 1, 3)])
    padding = draw.choice([[0], draw.sizes(3, 0, 1), [k // 2 for k in kernel]])
    if draw.flag():
        divisor = draw.choice([None, None, -3, 2])
        return (
            "avg_pool3d",
            x,
            kernel,
            stride,
            padding,
            draw.flag(),
            draw.flag(),
            divisor,
        )
    # torch's index is wrong for a window with nothing above -inf.
    x, dilation = x.clamp_min(-9), [1] if any(padding) else draw.sizes(3, 1, 2)
    # It also mistakes some of these for channels-last.
    x = x.clone(memory_format=torch.contiguous_format) if x.dim() == 4 else x
    return "max_pool3d_with_indices", x, kernel, stride, padding, dilation, draw.flag()


def fractional(draw):
    rank = draw.choice([2, 3])
    x = draw.floats(draw.randint(1, 2), 3, *draw.sizes(rank, 3, 9))
    samples = torch.rand(2, 3, rank, dtype=torch.float64)
    sizes = draw.sizes(rank, 1, 3), draw.sizes(rank, 1, 4)
    return f"fractional_max_pool{rank}d", x, *sizes, samples


def padding(draw):
    rank, way = draw.randint(1, 3), draw.choice(["reflection", "replication"])
    low = draw.choice([0, 0, -1])
    x = draw.spatial(rank, high=6)
    return f"{way}_pad{rank}d", x, draw.sizes(2 * rank, low, draw.choice([1, 3]))


def resizing(draw):
    name, rank = draw.choice(
        [
            ("upsample_linear1d", 1),
            ("upsample_bilinear2d", 2),
            ("upsample_bicubic2d", 2),
            ("upsample_trilinear3d", 3),
            ("_upsample_bilinear2d_aa", 2),
            ("_upsample_bicubic2d_aa", 2),
        ]
    )
    x = draw.floats(*draw.sizes(2, 1, 3), *draw.sizes(rank, 1, 17), has_specials=False)
    if rank == 2 and draw.random() < 0.3:
        x = torch.randint(256, x.shape, dtype=torch.uint8)
    # With antialiasing, torch is wrong for a result that is one pixel wide.
    if draw.flag() or x.size(-1) < 7:
        return name, x, draw.sizes(rank, 1 + name.endswith("aa"), 20), draw.flag(), None
    scales = [draw.choice([0.3, 0.5, 2.0, 2.3, 3.7]) for _ in range(rank)]
    return name, x, None, draw.flag(), scales


def sampling(draw):
    rank = draw.choice([2, 3])
    x = draw.floats(2, draw.choice([1, 3, 18]), *draw.sizes(rank), has_specials=False)
    grid = draw.floats(2, *draw.sizes(rank, 1, 5), rank, has_specials=False)
    modes = draw.randrange(5 - rank), draw.randrange(3), draw.flag()
    return f"grid_sampler_{rank}d", x, grid * draw.choice([0.5, 1, 3]), *modes


def pixel_loss(draw):
    n, c, h, w = draw.sizes(4, 1, 5)
    weight = torch.rand(c, dtype=torch.float64) if draw.flag() else None
    x, target = draw.floats(n, c, h, w).contiguous(), torch.randint(c, (n, h, w))
    return "nll_loss2d", x, target, weight, draw.randrange(3), draw.choice([-100, 0])


def scattering(draw):
    shape = draw.sizes(draw.randint(0, 3), 1, 4)
    dim = draw.randrange(-max(len(shape), 1), max(len(shape), 1))
    lengths = [draw.randint(1, n) for n in shape]
    if shape:
        lengths[dim] = draw.randint(0, 7)
    index = torch.randint(shape[dim] if shape else 1, lengths)
    source = draw.floats(*(n + draw.randrange(2) for n in lengths), has_specials=False)
    x = draw.floats(*shape, has_specials=False)
    way = draw.choice(["sum", "prod", "mean", "amax", "amin"])
    if shape and draw.flag():
        lengths = [*shape[:dim], lengths[dim], *shape[dim:][1:]]
        index = torch.randint(shape[dim], [lengths[dim]])
        source = draw.floats(*lengths, has_specials=way != "prod")
        return "index_reduce", x, dim, index, source, way
    return "scatter_reduce", x, dim, index, source, way


def subscripts(draw, shape):
    """Masks, whole axes, and lists that broadcast, repeat and count from the end."""
    indices, axis, count = [], 0, draw.randint(0, 4)
    while axis < len(shape) and (not indices or draw.random() < 0.8):
        kind = draw.choice(["whole", "list", "list", "column", "one", "mask"])
        covered = draw.randint(1, len(shape) - axis) if kind == "mask" else 1
        if kind == "mask":
            indices.append(torch.rand(shape[axis : axis + covered]) < 0.5)
        elif kind == "whole":
            indices.append(None)
        else:
            size = {"list": [count], "column": [2, 1], "one": []}[kind]
            indices.append(torch.randint(-shape[axis], shape[axis], size))
        axis += covered
    return indices if any(each is not None for each in indices) else [torch.tensor([0])]


def reading(draw):
    x = draw.floats(*draw.sizes(draw.randint(1, 5), 1, 4))
    return "index", x, subscripts(draw, x.shape)


def putting(draw):
    _, x, indices = reading(draw)
    try:
        shape = torch.ops.aten.index(x, indices).shape
    except IndexError:
        shape = [2]
    shape = [n if draw.random() < 0.8 else 1 for n in shape][
        draw.choice([0, 0, 1, 9]) :
    ]
    return "index_put", x, indices, draw.floats(*shape), draw.flag()


def flat_putting(draw):
    x, shape = draw.floats(*draw.sizes(draw.randint(0, 3))), draw.sizes(2, 0, 3)
    index = torch.randint(-x.numel(), x.numel(), shape)
    return "put", x, index, draw.floats(*shape[::-1]).contiguous(), draw.flag()


def along_an_axis(draw):
    x = draw.floats(*draw.sizes(draw.randint(0, 2), 0, 4), draw.randint(1, 70))
    name, dim = draw.choice(["median", "cumsum"]), draw.randrange(-x.dim(), x.dim())
    if name == "median":
        x = draw.choice([x, x.float(), x.half(), x.bfloat16(), x.mul(9).to(torch.int8)])
    return name, x, dim


def skipping_nan(draw):
    x = draw.floats(draw.randint(1, 4), draw.randint(2, 40))
    x[:, 0] = 0.5  # Which NaN torch gives of a row that has no number is not defined.
    return "nanmedian", x, 1, draw.flag()


def histogram(draw):
    x = draw.floats(*draw.sizes(draw.randint(0, 2), 0, 30))
    bounds = draw.choice([(0, 0), (-1, 1), (-0.7, 2.5), (1, 1), (2, 1)])
    return "histc", draw.choice([x, x.float()]), draw.randint(0, 12), *bounds


FAMILIES = [
    *(adaptive, sliding, fractional, padding, resizing, sampling, pixel_loss),
    *(scattering, reading, putting, flat_putting, along_an_axis, skipping_nan),
    histogram,
]
