"""The order-dependent ops beside their definitions, as loops and matrices.

These owe nothing to torch's kernels. Autograd differentiates them, at two orders.
"""

import itertools
import math

import pytest
import torch

import opforge_ops as ops


def along_axes(x, matrices):
    """Applies a matrix of weights along each of the last axes."""
    for axis, rows in zip(range(-len(matrices), 0), matrices, strict=True):
        x = (x.movedim(axis, -1) @ x.new_tensor(rows).T).movedim(-1, axis)
    return x


def tent(t):
    return max(1 - abs(t), 0)


def keys(t, a):
    t = abs(t)
    if t < 1:
        return (a + 2) * t**3 - (a + 3) * t**2 + 1
    return a * (t**3 - 5 * t**2 + 8 * t - 4) if t < 2 else 0 * t


def interpolating(kernel, n, outputs):
    """Pixels past an end are copies of it."""
    rows = [[0] * n for _ in range(outputs)]
    for o, i in itertools.product(range(outputs), range(-3, n + 3)):
        rows[o][min(max(i, 0), n - 1)] += kernel((o + 0.5) * n / outputs - 0.5 - i)
    return rows


def smoothing(kernel, n, outputs):
    step = n / outputs
    rows = [
        [kernel((i + 0.5 - (o + 0.5) * step) / max(step, 1)) for i in range(n)]
        for o in range(outputs)
    ]
    return [[weight / sum(row) for weight in row] for row in rows]


def share(o, n, outputs):
    return range(math.floor(o * n / outputs), math.ceil((o + 1) * n / outputs))


def averaging(n, outputs):
    windows = (share(o, n, outputs) for o in range(outputs))
    return [[(i in window) / len(window) for i in range(n)] for window in windows]


def separable(matrix, *leading):
    def apply(x, sizes, *_):
        lengths = x.shape[-len(sizes) :]
        return along_axes(
            x, [matrix(*leading, *p) for p in zip(lengths, sizes, strict=True)]
        )

    return apply


def padded(reflects):
    def apply(x, padding):
        for axis in range(len(padding) // 2):
            items = list(x.unbind(-1 - axis))
            before, after = padding[2 * axis : 2 * axis + 2]
            head = items[before:0:-1] if reflects else items[:1] * before
            tail = items[-2 : -2 - after : -1] if reflects else items[-1:] * after
            x = torch.stack(head + items + tail, -1 - axis)
        return x

    return apply


def pooled(x, windows, reduce):
    """`windows` has the positions of each window, for each of the last axes."""
    parts = [
        reduce(torch.stack([x[..., *at] for at in itertools.product(*window)]), 0)
        for window in itertools.product(*windows)
    ]
    return torch.stack(parts, -1).unflatten(-1, [len(each) for each in windows])


def adaptive_max(x, sizes):
    pairs = zip(x.shape[-len(sizes) :], sizes, strict=True)
    return pooled(x, [[share(o, n, m) for o in range(m)] for n, m in pairs], torch.amax)


def sliding(reduce):
    def apply(x, size, stride):
        starts = [range(0, n - size + 1, stride) for n in x.shape[-3:]]
        return pooled(
            x, [[range(s, s + size) for s in each] for each in starts], reduce
        )

    return apply


def sampled(x, grid, mode, *_):
    """With zeros outside, and the corners not aligned."""
    kernel = tent if mode == 0 else lambda t: keys(t, -0.75)
    lengths, points = x.shape[2:], []
    for n, row in enumerate(grid.flatten(1, -2)):
        for point in row:
            value = x[n]
            for coordinate, length in zip(point, reversed(lengths), strict=True):
                position = ((coordinate + 1) * length - 1) / 2
                value = sum(kernel(position - i) * value[..., i] for i in range(length))
            points.append(value + 0 * x[n].flatten(1)[:, 0])
    return torch.stack(points).view(*grid.shape[:-1], -1).movedim(-1, 1)


def pixel_loss(x, target, weight):
    places = itertools.product(*map(range, target.shape))
    labels = {at: target[at] for at in places if target[at] >= 0}
    total = sum(-weight[c] * x[n, c, h, w] for (n, h, w), c in labels.items())
    return total / sum(weight[c] for c in labels.values())


def ctc(log_probs, targets, frames, lengths, *_):
    """Sums the probability of every path that spells the target."""
    losses = []
    for b, target in enumerate(targets.tolist()):
        paths = itertools.product(range(log_probs.size(2)), repeat=frames[b])
        scores = [
            sum(log_probs[t, b, c] for t, c in enumerate(path))
            for path in paths
            if [c for c, _ in itertools.groupby(path) if c] == target[: lengths[b]]
        ]
        losses.append(-torch.stack(scores).logsumexp(0))
    return torch.stack(losses)


def reduced(x, _, index, source, way):
    reduce = getattr(torch, way)
    groups = [[x[n], *source[index == n]] for n in range(len(x))]
    return torch.stack([reduce(torch.stack(group), 0) for group in groups])


def put(x, indices, values, accumulate):
    rows = list(x)
    for at, value in zip(indices[0].tolist(), values, strict=True):
        rows[at] = rows[at] + value if accumulate else value
    return torch.stack(rows)


def unpooled(x, indices, size):
    plane = x.new_zeros(math.prod(size))
    pairs = zip(x.flatten(0, 1), indices.flatten(0, 1), strict=True)
    planes = [put(plane, [at.flatten()], each.flatten(), False) for each, at in pairs]
    return torch.stack(planes).view(*x.shape[:2], *size)


def median(x, _):
    return torch.stack([sorted(row)[(len(row) - 1) // 2] for row in x])


def floats(*shape):
    return torch.randn(shape, dtype=torch.float64).requires_grad_()


def with_zeros():
    """Factors of which none, one, two and three are zero, in four groups."""
    source = floats(12, 2).detach()
    source[[1, 2, 6, 3, 7, 11]] = 0
    return floats(4, 2), 0, torch.arange(12) % 4, source.requires_grad_(), "prod"


SIGNAL, IMAGE, VOLUME = (2, 3, 7), (2, 3, 5, 7), (1, 2, 4, 5, 6)
INDEX = torch.tensor([2, 0, 2, 2, 3])


def of(shape, *rest):
    return lambda: (floats(*shape), *rest)


def cubic(a):
    return lambda t: keys(t, a)


LINEAR = separable(interpolating, tent)
CASES = [
    ("upsample_linear1d", LINEAR, of(SIGNAL, [16], False)),
    ("upsample_bilinear2d", LINEAR, of(IMAGE, [3, 12], False)),
    ("upsample_trilinear3d", LINEAR, of(VOLUME, [7, 2, 9], False)),
    (
        "upsample_bicubic2d",
        separable(interpolating, cubic(-0.75)),
        of(IMAGE, [11, 4], False),
    ),
    ("upsample_bilinear2d_aa", separable(smoothing, tent), of(IMAGE, [9, 1], False)),
    (
        "upsample_bicubic2d_aa",
        separable(smoothing, cubic(-0.5)),
        of(IMAGE, [2, 9], False),
    ),
    ("adaptive_avg_pool2d", separable(averaging), of(IMAGE, [3, 9])),
    ("adaptive_avg_pool3d", separable(averaging), of(VOLUME, [3, 2, 4])),
    ("adaptive_max_pool2d", adaptive_max, of(IMAGE, [3, 4])),
    ("adaptive_max_pool3d", adaptive_max, of(VOLUME, [3, 2, 4])),
    ("avg_pool3d", sliding(torch.mean), of(VOLUME, 3, 2)),
    ("max_pool3d", sliding(torch.amax), of(VOLUME, 3, 1)),
    (
        "max_unpool2d",
        unpooled,
        of(IMAGE, torch.arange(210).view(IMAGE) ** 2 % 12, [3, 4]),
    ),
    ("reflection_pad2d", padded(True), of(IMAGE, [6, 1, 2, 4])),
    ("replication_pad3d", padded(False), of(VOLUME, [9, 0, 1, 2, 0, 3])),
    *(
        (
            "grid_sampler_2d",
            sampled,
            lambda m=m: (floats(*IMAGE), floats(2, 2, 3, 2), m, 0, False),
        )
        for m in (0, 2)
    ),
    (
        "grid_sampler_3d",
        sampled,
        lambda: (floats(*VOLUME), floats(1, 2, 2, 3, 3), 0, 0, False),
    ),
    (
        "nll_loss2d",
        pixel_loss,
        lambda: (
            floats(*IMAGE),
            torch.tensor([0, 2, -100, 1, 2] * 14).view(2, 5, 7),
            torch.rand(3).double(),
        ),
    ),
    (
        "ctc_loss",
        ctc,
        of(
            (4, 3, 3),
            torch.tensor([[1, 1], [2, 1], [1, 0]]),
            [4, 3, 2],
            [2, 2, 0],
            0,
            0,
        ),
    ),
    *(
        (
            "index_reduce",
            reduced,
            lambda way=way: (floats(5, 3), 0, INDEX, floats(5, 3), way),
        )
        for way in ("prod", "mean", "amax", "amin")
    ),
    ("index_reduce", reduced, with_zeros),
    *(
        (
            "index_put",
            put,
            lambda adds=adds: (floats(5, 3), [INDEX - 2], floats(5, 3), adds),
        )
        for adds in (False, True)
    ),
    (
        "index",
        lambda x, at: torch.stack([x[:, i] for i in at[1].tolist()], 1),
        of((3, 5), [None, INDEX - 2]),
    ),
    ("cumsum", lambda x, _: x @ x.new_ones(70, 70).triu(), of((3, 70), 1)),
    ("median", median, of((3, 40), 1)),
]


def derivatives(function, arguments):
    """The result, the gradients of a curved function of it, and theirs."""
    leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    y = function(*arguments)
    y = y[0] if isinstance(y, tuple) else y
    first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
    second = torch.autograd.grad(sum(g.sin().sum() for g in first), leaves)
    return [each.detach().cpu() for each in (y, *first, *second)]


@pytest.mark.parametrize(
    ("name", "definition", "draw"), CASES, ids=[c[0] for c in CASES]
)
def test_values_and_two_orders_of_derivatives(device, name, definition, draw):
    given = draw()
    moved = [x.to(device) if torch.is_tensor(x) else x for x in given]
    ours = derivatives(getattr(ops, name), moved)
    torch.testing.assert_close(ours, derivatives(definition, given))


@pytest.mark.parametrize(("name", "_", "draw"), CASES, ids=[c[0] for c in CASES])
def test_forward_mode_and_batches_agree_with_finite_differences(name, _, draw):
    def function(*arguments):
        y = getattr(ops, name)(*arguments)
        return y[0] if isinstance(y, tuple) else y

    checks = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, draw(), **checks)
