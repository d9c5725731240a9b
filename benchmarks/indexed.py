"""The rows of reads and sums through an index."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import opforge_ops
from benchmarks.row import DTYPES, Action, Op, Row, Target, as_tuple

HISTOGRAM_SIZES = {"cpu": 2**22, "cuda": 2**24}
BAG = 32
MEMBERS = 512
TARGETS = {
    "cpu": {
        "index_add f32 even": 2,
        "embedding f32 even fwd": 0.95,
        "embedding f32 even bwd": 2,
        "embedding_bag f32 even": 0.8,
        "bincount 256": 1.5,
    },
    "cuda": {
        "index_add f32 even": 2.2,
        "index_add bf16 even": 2.2,
        "index_add f32 skewed": 2,
        "index_add bf16 skewed": 2,
        "index_add f32 small": 0.5,
        "scatter_add f32 even": 1,
        "scatter_add f32 skewed": 1.5,
        "embedding f32 even bwd": 1.4,
        "embedding f32 skewed bwd": 2.5,
        "embedding_bag f32 even": 1.2,
        "scatter_add ordered 256": 10,
        "scatter_add ordered 2**20": 4,
        "bincount 256": 1,
    },
}


@dataclass(frozen=True)
class Work:
    """`count` indices into a table."""

    device: str
    rows: int
    count: int
    width: int
    dtype: str = "f32"
    spread: str = "even"
    is_transposed: bool = False

    @property
    def workspace(self) -> int:
        """Four times the index, the table in float32 and an eighth of the source."""
        source = self.count * self.width * DTYPES[self.dtype].itemsize
        return 4 * 8 * self.count + 4 * self.rows * self.width + source // 8

    def index(self) -> Tensor:
        if self.spread == "equal":
            return torch.full((self.count,), self.rows // 2, device=self.device)
        if self.spread != "skewed":
            return torch.randint(self.rows, (self.count,), device=self.device)
        powers = self.rows ** torch.rand(self.count, device=self.device)
        return (powers.long() - 1).clamp(0, self.rows - 1)

    def values(self, *shape: int) -> Tensor:
        """Whole numbers, so that the order of a float32 sum does not change it."""
        if self.is_transposed:
            return replace(self, is_transposed=False).values(*shape[::-1]).t()
        return torch.randint(-2, 3, shape, device=self.device, dtype=DTYPES[self.dtype])

    def table(self) -> Tensor:
        return self.values(self.rows, self.width)

    def source(self) -> Tensor:
        return self.values(self.count, self.width)


def usual_work(device: str) -> Work:
    sizes = (10_000, 2**16, 64) if device == "cpu" else (100_000, 2**20, 128)
    return Work(device, *sizes)


def widened(op: Action) -> Op:
    """torch rounds a sum of halves at each term: its float32 sum is the reference."""

    def call(*tensors: Tensor) -> Tensor:
        wide = (t.float() if t.is_floating_point() else t for t in tensors)
        (result,) = as_tuple(op(*wide))
        return result.to(tensors[0].dtype)

    return call


def deterministic(op: Op) -> Op:
    def call(*tensors: Tensor) -> Tensor:
        torch.use_deterministic_algorithms(True)
        try:
            return op(*tensors)
        finally:
            torch.use_deterministic_algorithms(False)

    return call


def sums(work: Work) -> Iterator[Row]:
    name = f"{work.dtype} {work.spread}"
    our_backward = torch.ops.opforge_ops._embedding_backward.default
    their_backward = torch.ops.aten.embedding_dense_backward.default
    for row in (
        Row(
            f"index_add {name}",
            lambda x, index, source: opforge_ops.index_add(x, 0, index, source),
            lambda x, index, source: torch.index_add(x, 0, index, source),
            lambda: (work.table(), work.index(), work.source()),
        ),
        Row(
            f"scatter_add {name}",
            lambda x, i, src: opforge_ops.scatter_add(x, 0, i.expand_as(src), src),
            lambda x, i, src: torch.scatter_add(x, 0, i.expand_as(src), src),
            lambda: (work.table(), work.index()[:, None], work.source()),
        ),
        Row(
            f"embedding {name} bwd",
            lambda grad, index: our_backward(grad, index, work.rows, -1),
            lambda grad, index: their_backward(grad, index, work.rows, -1, False),
            lambda: (work.source(), work.index()),
        ),
    ):
        yield replace(row, reference=widened(row.theirs), workspace=work.workspace)


def reads(work: Work) -> Iterator[Row]:
    name = f"{work.dtype} {work.spread}"
    yield Row(
        f"embedding {name} fwd",
        opforge_ops.embedding,
        torch.embedding,
        lambda: (work.table(), work.index()),
    )
    yield Row(
        f"embedding_bag {name}",
        lambda table, index, at: opforge_ops.embedding_bag(table, index, at, "sum"),
        lambda table, index, at: torch.embedding_bag(table, index, at)[0],
        lambda: (
            work.table(),
            work.index(),
            torch.arange(0, work.count, BAG, device=work.device),
        ),
    )


def histograms(work: Work, bins: str) -> Iterator[Row]:
    def inputs() -> tuple[Tensor, ...]:
        return work.values(work.rows), work.index(), work.values(work.count)

    yield Row(
        f"scatter_add ordered {bins}",
        lambda x, index, src: opforge_ops.scatter_add(x, 0, index, src),
        deterministic(lambda x, index, src: torch.scatter_add(x, 0, index, src)),
        inputs,
        compilable=False,
        workspace=work.workspace,
    )
    yield Row(
        f"bincount {bins}",
        opforge_ops.bincount,
        torch.bincount,
        lambda: inputs()[1:],
        compilable=False,
        workspace=work.workspace,
    )


def batches(device: str) -> Iterator[Row]:
    """Small members, of which the table, the index or both are batched."""
    work = Work(device, rows=64, count=16, width=32)

    def row(label: str, table_dim: int | None, index_dim: int | None) -> Row:
        def mapped(select: Op) -> Op:
            return torch.vmap(lambda x, i: select(x, 0, i), (table_dim, index_dim))

        def inputs() -> tuple[Tensor, ...]:
            return tuple(
                make() if dim is None else torch.stack([make() for _ in range(MEMBERS)])
                for make, dim in ((work.table, table_dim), (work.index, index_dim))
            )

        ours, theirs = mapped(opforge_ops.index_select), mapped(torch.index_select)
        name = f"vmap of index_select, {label}"
        return Row(name, ours, theirs, inputs, Target(0.8), compilable=False)

    yield from (row("tables", 0, None), row("indices", None, 0), row("both", 0, 0))


def small_calls(device: str) -> Iterator[Row]:
    work = Work(device, rows=8, count=3, width=4)
    for name, inputs in {
        "index_select": lambda: (work.table(), 0, work.index()),
        "index_add": lambda: (work.table(), 0, work.index(), work.source()),
    }.items():
        yield Row(
            f"{name}, a few elements",
            getattr(opforge_ops, name),
            getattr(torch, name),
            inputs,
            Target(0.9),
            compilable=False,
        )


def untargeted(device: str) -> Iterator[Row]:
    large = usual_work(device)
    for dtype in ("f32", "bf16"):
        yield from reads(replace(large, dtype=dtype))
        for spread in ("even", "skewed"):
            yield from sums(replace(large, dtype=dtype, spread=spread))
    yield from sums(Work(device, 1024, 1024, 128, spread="small"))
    for bins, count in (("256", 256), ("2**20", 2**20)):
        yield from histograms(Work(device, count, HISTOGRAM_SIZES[device], 1), bins)


def rows(device: str) -> Iterator[Row]:
    for row in untargeted(device):
        speedup = TARGETS[device].get(row.name)
        yield replace(row, target=Target(speedup) if speedup else None)
    yield from batches(device)
    if device == "cpu":
        yield from small_calls(device)
