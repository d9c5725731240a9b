"""Rows around those that have targets, to find cliffs: one thing changes at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import opforge_ops
from benchmarks import indexed, pointwise, upsample
from benchmarks.row import DTYPES, Inputs, Op, Row

OTHER_FLOATS = ("f16", "bf16", "f64")


def both_directions(name: str, ours: Op, theirs: Op, inputs: Inputs) -> Iterator[Row]:
    """The backward runs alone, on a graph that is kept, and gives the last gradient."""

    def graphs() -> tuple[Tensor, ...]:
        tensors = [x.requires_grad_(x.is_floating_point()) for x in inputs()]
        our_result, their_result = ours(*tensors), theirs(*tensors)
        seed = torch.empty_like(their_result).random_(-2, 3)
        return our_result, their_result, seed, *(x for x in tensors if x.requires_grad)

    def backward(side: int, *tensors: Tensor) -> Tensor:
        seed, *leaves = tensors[2:]
        return torch.autograd.grad(tensors[side], leaves, seed, retain_graph=True)[-1]

    yield Row(f"{name} fwd", ours, theirs, inputs)
    yield Row(f"{name} bwd", partial(backward, 0), partial(backward, 1), graphs)


def alike(name: str, call: Op, inputs: Inputs) -> Iterator[Row]:
    """`call` takes the library first, which may be torch."""
    sides = partial(call, opforge_ops), partial(call, torch)
    return both_directions(name, *sides, inputs)


@dataclass(frozen=True)
class Elements:
    """The operands of a pointwise op."""

    device: str
    shape: tuple[int, ...]
    dtype: str = "f32"
    layout: str = "dense"

    def draw(self, low: int, high: int) -> Tensor:
        """Whole numbers, from a tensor twice as wide if the layout is `sliced`."""
        *rows, width = self.shape
        shape = (*rows, 2 * width if self.layout == "sliced" else width)
        x = torch.randint(
            low, high, shape, device=self.device, dtype=DTYPES[self.dtype]
        )
        return x.t() if self.layout == "transposed" else x[..., :width]

    def arguments(self, low: int = 0, high: int = 10) -> tuple[Tensor]:
        """Away from the poles, where torch is inexact."""
        x = self.draw(low, high)
        return (x.add_(torch.empty_like(x).uniform_(0.1, 0.9)),)

    def pair(self, **divisor: Any) -> tuple[Tensor, Tensor]:
        """`divisor` says how the second differs from the first."""
        return self.draw(0, 120), replace(self, **divisor).draw(1, 10)


def pointwise_rows(device: str) -> Iterator[Row]:
    count = pointwise.SIZES[device]
    side = round(count**0.5)
    usual = Elements(device, (side, side))
    cases = {
        **{f"n={n}": Elements(device, (n,)) for n in (1, 1001, count // 16 + 1)},
        "x10": Elements(device, (10 * count,)),
        **{dtype: replace(usual, dtype=dtype) for dtype in OTHER_FLOATS},
        "transposed": replace(usual, layout="transposed"),
        **{
            f"rows of {n}, sliced": Elements(device, (count // n, n), layout="sliced")
            for n in (1, 3, 1000)
        },
    }
    digamma = opforge_ops.digamma, torch.digamma
    remainder = opforge_ops.remainder, torch.remainder
    for name, case in cases.items():
        yield from both_directions(f"digamma {name}", *digamma, case.arguments)
        yield from both_directions(f"remainder {name}", *remainder, case.pair)

    gammas: dict[str, tuple[Op, Op]] = {
        "digamma": digamma,
        "trigamma": (opforge_ops.trigamma, partial(torch.polygamma, 1)),
        "polygamma 2": (partial(opforge_ops.polygamma, 2), partial(torch.polygamma, 2)),
    }
    for name, sides in gammas.items():
        for dtype in ("f32", "f64"):
            negative = partial(Elements(device, (count // 4,), dtype).arguments, -10, 0)
            yield from both_directions(f"{name} {dtype} negative", *sides, negative)
    integers = replace(usual, dtype="i32")
    yield Row("digamma i32 fwd", *digamma, lambda: (integers.draw(1, 10),))

    divisors = {
        "by f64": partial(usual.pair, dtype="f64"),
        "by bf16": partial(usual.pair, dtype="bf16"),
        "by i32": partial(usual.pair, dtype="i32"),
        "by a column": partial(usual.pair, shape=(side, 1)),
        "by a row": partial(usual.pair, shape=(side,)),
        "by a row of 3": partial(Elements(device, (count // 64, 3)).pair, shape=(3,)),
        "by a transpose": partial(usual.pair, layout="transposed"),
    }
    for name, inputs in divisors.items():
        yield from both_directions(f"remainder {name}", *remainder, inputs)
    yield from both_directions("fmod", opforge_ops.fmod, torch.fmod, usual.pair)
    for dtype in ("u8", "i16", "i64"):
        pair = replace(usual, dtype=dtype).pair
        yield Row(f"remainder {dtype} fwd", *remainder, pair)
        yield Row(f"fmod {dtype} fwd", opforge_ops.fmod, torch.fmod, pair)
    yield Row(
        "remainder i32 by i64 fwd", *remainder, partial(integers.pair, dtype="i64")
    )


def resizing(
    work: indexed.Work, shape: tuple[int, ...], scale: float, order: str = ""
) -> Iterator[Row]:
    op = f"upsample_nearest{len(shape) - 2}d"
    size = [int(length * scale) for length in shape[2:]]

    def inputs() -> tuple[Tensor]:
        if order == "channels-last":
            return (work.values(shape[0], *shape[2:], shape[1]).movedim(-1, 1),)
        return (work.values(*shape).mT if order else work.values(*shape),)

    ours, theirs = getattr(opforge_ops, op), getattr(torch.ops.aten, op).default
    name = " ".join(f"{op} {work.dtype} {shape} x{scale:g} {order}".split())
    return both_directions(
        name, lambda x: ours(x, size), lambda x: theirs(x, size), inputs
    )


def upsample_rows(device: str) -> Iterator[Row]:
    n, c, h, w = upsample.SHAPES[device]
    work = indexed.usual_work(device)
    for order in ("", "channels-last"):
        for shape in (
            (1, 1, 1, 1),
            (1, 3, 17, 17),
            (10 * n, c, h, w),
            (n, 3, 4 * h + 1, 4 * w - 1),
            (n * h, c, 3, 3),
            (n, c, h * w, 1),
            (n, c, 1000),
            (n, c // 4, 15, h // 2, w // 2),
        ):
            yield from resizing(work, shape, 2, order)
        for scale in (0.5, 1, 8):
            yield from resizing(work, (n, c, h // 2, w // 2), scale, order)
        for dtype in ("f16", "f64"):
            yield from resizing(replace(work, dtype=dtype), (n, c, h, w), 2, order)
    yield from resizing(work, (n, c, h, w), 2, "transposed")


def along(name: str, work: indexed.Work, dim: int = 0, outer: int = 1) -> Iterator[Row]:
    """The ops that take a `dim`. Those of rank 3 have `outer` slices before it."""

    def shaped(length: int) -> Tensor:
        if outer > 1:
            return work.values(outer, length, work.width // outer)
        return (
            work.values(work.width, length) if dim else work.values(length, work.width)
        )

    def inputs() -> tuple[Tensor, Tensor, Tensor]:
        return shaped(work.rows), work.index(), shaped(work.count)

    def each_indexed() -> tuple[Tensor, Tensor, Tensor]:
        source = shaped(work.count)
        index = replace(work, count=source.numel()).index()
        return shaped(work.rows), index.view(source.shape), source

    def expanded() -> tuple[Tensor, Tensor, Tensor]:
        x, index, source = inputs()
        return x, index.view(-1, *[1] * (x.dim() - 1 - dim)).expand_as(source), source

    def pair(read: str, add: str, suffix: str, make: Inputs) -> Iterator[Row]:
        yield from alike(
            f"{read} {name}{suffix}",
            lambda ops, x, index: getattr(ops, read)(x, dim, index),
            lambda: make()[:2],
        )
        yield from alike(
            f"{add} {name}{suffix}",
            lambda ops, x, index, source: getattr(ops, add)(x, dim, index, source),
            make,
        )

    def two_targets() -> tuple[Tensor, ...]:
        x, index, source = inputs()
        return x, x.clone(), index, source

    yield from pair("index_select", "index_add", "", inputs)
    yield from pair("gather", "scatter_add", ", expanded", expanded)
    # An index for each element is twice the size of the source.
    if work.count <= indexed.usual_work(work.device).count or work.width < 4:
        yield from pair("gather", "scatter_add", "", each_indexed)
    yield Row(
        f"index_add_ {name}",
        lambda x, _, index, source: opforge_ops.index_add_(x, dim, index, source),
        lambda _, x, index, source: x.index_add_(dim, index, source),
        two_targets,
    )


def lookups(name: str, work: indexed.Work, *modes: str, bag: int = 32) -> Iterator[Row]:
    def inputs() -> tuple[Tensor, Tensor, Tensor]:
        offsets = torch.arange(0, work.count, bag, device=work.device)
        return work.table(), work.index(), offsets

    def bagged(mode: str, ops: ModuleType, x: Tensor, i: Tensor, at: Tensor) -> Any:
        if ops is torch:
            return torch.nn.functional.embedding_bag(i, x, at, mode=mode)
        return opforge_ops.embedding_bag(x, i, at, mode)

    if not modes:
        sides = opforge_ops.embedding, torch.embedding
        yield from both_directions(f"embedding {name}", *sides, lambda: inputs()[:2])
    for mode in modes or ["sum"]:
        yield from alike(f"embedding_bag {mode} {name}", partial(bagged, mode), inputs)


def indexed_rows(device: str) -> Iterator[Row]:
    usual = indexed.usual_work(device)
    rows, count, width = usual.rows, usual.count, usual.width
    few = replace(usual, rows=2**18, count=16)
    cases = {
        "1 element": replace(usual, rows=1, count=1, width=1),
        "1001 rows": replace(usual, rows=101, count=1001),
        "x10": replace(usual, rows=10 * rows, count=10 * count),
        "odd": replace(usual, rows=rows + 1, count=count - 1, width=width - 1),
        **{
            f"rows of {n}": replace(usual, count=4 * count, width=n) for n in (1, 3, 20)
        },
        "rows of 1000": replace(usual, rows=rows // 16, count=count // 16, width=1000),
        "equal indices": replace(usual, count=count // 8, spread="equal"),
        "transposed": replace(usual, count=count // 4, is_transposed=True),
        **{dtype: replace(usual, dtype=dtype) for dtype in OTHER_FLOATS},
        "16 rows of 2**18": few,
        "16 rows of 2**18, bf16": replace(few, dtype="bf16"),
    }
    for name, work in cases.items():
        yield from along(name, work)
        yield from lookups(name, work)
    for dtype in ("f32", "bf16"):
        work = replace(usual, count=count // 4, dtype=dtype)
        yield from along(f"{dtype} last dim", work, dim=1)
        yield from along(f"{dtype} middle dim", work, dim=1, outer=4)
    for bag in (1, 3, 1000):
        yield from lookups(f"bags of {bag}", usual, "sum", bag=bag)
    yield from lookups("bags of 32", usual, "mean", "max", bag=32)


def histogram_rows(device: str) -> Iterator[Row]:
    count = indexed.HISTOGRAM_SIZES[device]
    usual = indexed.Work(device, 256, count, 1)
    cases = {
        **{f"n={n}": replace(usual, count=n) for n in (1, 1001)},
        "x10": replace(usual, count=10 * count),
        **{f"{n} bins": replace(usual, rows=n) for n in (3, 10_001, 2**20)},
        "equal indices": replace(usual, count=count // 8, spread="equal"),
        "f64": replace(usual, dtype="f64"),
    }

    def both(name: str, work: indexed.Work) -> Iterator[Row]:
        sides = opforge_ops.bincount, torch.bincount
        yield Row(f"bincount {name}", *sides, lambda: (work.index(),))
        yield Row(
            f"bincount weighted {name}",
            *sides,
            lambda: (work.index(), work.values(work.count)),
        )

    for name, work in cases.items():
        yield from both(name, work)


def view_rows(device: str) -> Iterator[Row]:
    def both(shape: tuple[int, ...], dim: int) -> Iterator[Row]:
        x, name = partial(torch.randn, shape, device=device), f"{shape} dim {dim}"
        yield from alike(
            f"unbind {name}", lambda ops, x: ops.unbind(x, dim)[-1], lambda: (x(),)
        )
        yield from alike(
            f"stack {name}",
            lambda ops, *tensors: ops.stack(tensors, dim),
            lambda: tuple(part.clone() for part in x().unbind(dim)),
        )

    yield from both((1, 1), 0)
    for dim in range(3):
        yield from both((3, 65, 1000), dim)


def rows(device: str) -> Iterator[Row]:
    for family in (
        pointwise_rows,
        upsample_rows,
        indexed_rows,
        histogram_rows,
        view_rows,
    ):
        yield from family(device)
