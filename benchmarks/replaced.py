"""The rows of torch's order-dependent ops: forward and backward, beside its default."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opforge_ops
from benchmarks.row import DTYPES, Row, Target
from benchmarks.workloads import both_ways, converted, with_precision

MEAN_TARGETS = {"cuda": 1.0}
TARGETS = {"cuda": 0.5, "cpu": 0.7}
# A GPU's inputs have 2**24 elements or more.
BATCHES = {"cuda": 32, "cpu": 2}
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Case:
    name: str
    """The library's function, and then any words that tell the rows apart."""
    draw: Callable[[int], tuple[Any, ...]]
    """The arguments, for a batch size."""
    has_layouts: bool = False
    has_halves: bool = True
    """Whether torch has bf16 kernels for it on a GPU."""
    precision: torch.dtype = torch.float32
    """The peer's, when the results are compared."""
    call: Callable[..., Any] | None = None
    """Takes a namespace of ops and the arguments, where a plain call will not do."""


def floats(*shape: int) -> Tensor:
    return torch.randn(shape).requires_grad_()


def spatial(name: str, shape: tuple[int, ...], *rest: Any) -> Case:
    """An op of one tensor, whose shape lacks the batch."""
    return Case(name, lambda n: (floats(n, *shape), *rest), len(shape) > 2)


SIGNAL, IMAGE, VOLUME = (64, 8192), (32, 128, 128), (16, 32, 32, 32)


def fractional(n: int, shape: tuple[int, ...], outputs: int) -> tuple[Any, ...]:
    rank = len(shape) - 1
    samples = torch.randint(8, (n, shape[0], rank)) / 8
    return floats(n, *shape), [2] * rank, [outputs] * rank, samples


def unpooled(n: int, shape: tuple[int, ...]) -> tuple[Any, ...]:
    rank = len(shape) - 1
    pool = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices")
    values, indices = pool(torch.randn(n, *shape), [2] * rank)
    window = ([2] * 3, [0] * 3) if rank == 3 else ()
    return values.requires_grad_(), indices, list(shape[1:]), *window


def warped(n: int, shape: tuple[int, ...], mode: int, padding: int) -> tuple[Any, ...]:
    """A grid that turns and stretches a little, as a spatial transformer's does."""
    rank = len(shape) - 1
    theta = torch.eye(rank, rank + 1) + torch.randn(n, rank, rank + 1) / 8
    grid = torch.nn.functional.affine_grid(theta, [n, *shape], align_corners=False)
    return floats(n, *shape), grid.requires_grad_(), mode, padding, False


def pixels(n: int) -> tuple[Any, ...]:
    return floats(n, 8, 256, 256), torch.randint(8, (n, 256, 256)), None, 1, -100


def speech(n: int) -> tuple[Any, ...]:
    targets, lengths = torch.randint(1, 512, (4 * n, 60)), [60] * (4 * n)
    return floats(256, 4 * n, 512), targets, [256] * (4 * n), lengths


def scattered(n: int, reduce: str, is_expanded: bool) -> tuple[Any, ...]:
    index = torch.randint(1024 * n, (8192 * n, 1 if is_expanded else 64))
    source = torch.rand(8192 * n, 64).add(0.5).requires_grad_()
    return floats(1024 * n, 64), 0, index, source, reduce


def scatter_reduce(ops: Any, x: Tensor, dim: int, index: Tensor, *rest: Any) -> Any:
    return ops.scatter_reduce(x, dim, index.expand_as(rest[0]), *rest)


def listed(n: int, reduce: str) -> tuple[Any, ...]:
    x, dim, index, source, _ = scattered(n, reduce, True)
    return x, dim, index[:, 0], source, reduce


def rows_of(n: int) -> tuple[Tensor, Tensor, Tensor]:
    x, _, index, source, _ = listed(n, "")
    return x, index, source


def flat(n: int) -> tuple[Any, ...]:
    return floats(n << 16), torch.randint(n << 16, (n << 19,)), floats(n << 19), True


def bags(n: int, mode: int) -> tuple[Any, ...]:
    indices, offsets = torch.randint(8192 * n, (8192 * n,)), torch.arange(256 * n) * 32
    return floats(8192 * n, 64), indices, offsets, False, mode


def cases() -> Iterator[Case]:
    for way in ("avg", "max"):
        yield spatial(f"adaptive_{way}_pool2d", IMAGE, [48, 48])
        yield spatial(f"adaptive_{way}_pool2d to 6", IMAGE, [6, 6])
        yield spatial(f"adaptive_{way}_pool3d", VOLUME, [12] * 3)
    for name in ("avg_pool3d", "max_pool3d"):
        yield spatial(name, VOLUME, [2] * 3)
        yield spatial(f"{name} overlapping", VOLUME, [3] * 3, [2] * 3, [1] * 3)
    for rank, shape, outputs in ((2, IMAGE, 90), (3, VOLUME, 22)):
        draw = partial(fractional, shape=shape, outputs=outputs)
        yield Case(f"fractional_max_pool{rank}d", draw, True)
        yield Case(f"max_unpool{rank}d", partial(unpooled, shape=shape), True)

    yield spatial("upsample_linear1d", SIGNAL, [16384], False)
    yield spatial("upsample_trilinear3d", VOLUME, [48] * 3, False)
    for name in ("upsample_bilinear2d", "upsample_bicubic2d"):
        yield spatial(name, IMAGE, [256, 256], False)
        yield spatial(f"{name} shrunk", IMAGE, [48, 48], False)
        yield spatial(f"{name}_aa", IMAGE, [48, 48], False)
    for words, mode, padding in (("", 0, 0), (" nearest", 1, 1), (" bicubic", 2, 2)):
        draw = partial(warped, shape=IMAGE, mode=mode, padding=padding)
        yield Case(f"grid_sampler_2d{words}", draw, True)
    yield Case(
        "grid_sampler_3d", partial(warped, shape=VOLUME, mode=0, padding=0), True
    )
    for way in ("reflection", "replication"):
        for rank, sizes in enumerate((SIGNAL, IMAGE, VOLUME), start=1):
            yield spatial(f"{way}_pad{rank}d", sizes, [2] * (2 * rank))

    yield Case("nll_loss2d", pixels)
    yield Case(
        "ctc_loss",
        speech,
        has_halves=False,
        precision=torch.float64,
        call=lambda ops, x, *rest: ops.ctc_loss(x.log_softmax(2), *rest),
    )
    for way in ("sum", "prod", "mean", "amax"):
        for words, is_expanded in (("rows", True), ("elements", False)):
            draw = partial(scattered, reduce=way, is_expanded=is_expanded)
            yield Case(f"scatter_reduce {way} of {words}", draw, call=scatter_reduce)
    for way in ("prod", "mean", "amax"):
        yield Case(f"index_reduce {way}", partial(listed, reduce=way))
    yield Case("put", flat)
    yield Case(
        "index_put", rows_of, call=lambda ops, x, i, y: ops.index_put(x, [i], y, True)
    )
    yield Case(
        "index", lambda n: rows_of(n)[:2], call=lambda ops, x, i: ops.index(x, [i])
    )
    for mode, way in enumerate(("sum", "mean", "max")):
        draw = partial(bags, mode=mode)
        yield Case(
            f"embedding_bag {way}",
            draw,
            has_halves=way != "max",
            call=lambda ops, *x: ops.embedding_bag(*x)[0],
        )
    yield spatial("cumsum", SIGNAL, 2)
    yield spatial("cumsum across", SIGNAL, 1)
    yield Case("histc", lambda n: (torch.randn(n << 19), 100, -3, 3), has_halves=False)
    for name in ("median", "nanmedian"):
        yield spatial(name, SIGNAL, 2)
    yield spatial("median across", SIGNAL, 1)


def row(case: Case, device: str, batch: int, dtype: str, is_channels_last: bool) -> Row:
    name = case.name.split()[0]

    def placed(x: Tensor) -> Tensor:
        return x.to(device, DTYPES[dtype] if x.is_floating_point() else None)

    def inputs() -> Any:
        x, *rest = converted(case.draw(batch), placed)
        if is_channels_last:
            x = x.detach().contiguous(memory_format=FORMATS[x.dim()]).requires_grad_()
        return x, *rest

    def run(ops: Any, *arguments: Any) -> Any:
        if case.call:
            return both_ways(partial(case.call, ops), *arguments)
        is_private = ops is torch.ops.aten and name.endswith("_aa")
        return both_ways(getattr(ops, f"_{name}" if is_private else name), *arguments)

    def exact(*arguments: Any) -> Any:
        """The CPU's, whose order is fixed, and with no sum in a half."""
        wide = converted(with_precision(arguments, case.precision), Tensor.cpu)
        return tuple(y.to(device) for y in run(torch.ops.aten, *wide))

    return Row(
        f"{case.name} {dtype}{' channels-last' if is_channels_last else ''}",
        partial(run, opforge_ops),
        partial(run, torch.ops.aten),
        inputs,
        Target(TARGETS[device], "best"),
        compilable=False,
        reference=exact,
        is_noisy=True,
    )


def rows(device: str, batch: int = 0) -> Iterator[Row]:
    """Halves are for the GPU, where people train in them."""
    dtypes = ["f32", "bf16"] if device == "cuda" else ["f32"]
    for case, dtype, is_last in itertools.product(cases(), dtypes, (False, True)):
        if (case.has_layouts or not is_last) and (case.has_halves or dtype == "f32"):
            yield row(case, device, batch or BATCHES[device], dtype, is_last)
