"""The rows of ops that nobody tuned: each one's forward and derived backward."""

import importlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Size, Tensor

from benchmarks.projects import library
from benchmarks.row import Action, Results, Row, Target, as_tuple
from benchmarks.workloads import cases, peers

FOLDER = Path(__file__).parent
MEAN_TARGETS = {"cuda": 1.2, "cpu": 1.5}
CPU_TARGET = 0.7


@lru_cache(maxsize=8)
def seed(
    position: int, shape: Size, strides: Size, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A result's gradient, which has the same values for every side of a row."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(position))
    empty = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return empty.copy_(values.bfloat16())


def both_ways(op: Action, *arguments: Any) -> Results:
    """The results, and then the gradients."""
    results = as_tuple(op(*arguments))
    leaves = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    if not leaves:
        return results
    varying = {position: x for position, x in enumerate(results) if x.requires_grad}
    given = [
        seed(i, x.shape, x.stride(), x.dtype, x.device) for i, x in varying.items()
    ]
    return *results, *torch.autograd.grad([*varying.values()], leaves, given)


def converted(arguments: tuple[Any, ...], change: Callable[[Tensor], Tensor]) -> Any:
    def as_leaf(x: Tensor) -> Tensor:
        return change(x.detach()).requires_grad_(x.requires_grad)

    return tuple(as_leaf(x) if isinstance(x, Tensor) else x for x in arguments)


def with_precision(arguments: tuple[Any, ...], dtype: torch.dtype) -> Any:
    return converted(arguments, lambda x: x.to(dtype) if x.is_floating_point() else x)


def row(case: cases.Case, device: str) -> Row:
    peer = getattr(peers, case.op)

    def inputs() -> Any:
        return converted(case.arguments(), lambda x: x.to(device))

    def ours(*arguments: Any) -> Results:
        return both_ways(getattr(library(FOLDER), case.op), *arguments)

    def exact(*arguments: Any) -> Results:
        wide = with_precision(arguments, case.precision)
        # By default, cuDNN rounds a convolution's operands to ten bits.
        with torch.backends.cudnn.flags(allow_tf32=False):
            return both_ways(peer, *wide)

    def compiled() -> Action:
        """The peer alone, since `autograd.grad` would break the graph."""
        whole = torch.compile(peer, dynamic=False, fullgraph=True)
        return partial(both_ways, whole)

    speedup = case.gpu_target and (case.gpu_target if device == "cuda" else CPU_TARGET)
    return Row(
        case.name,
        ours,
        partial(both_ways, peer),
        inputs,
        Target(speedup, "best") if speedup else None,
        compilable=case.is_formula,
        reference=exact,
        compile=compiled,
        peak_over_result=case.peak,
        is_noisy=True,
    )


def liger_rows() -> Iterator[Row]:
    """Forwards of wide rows. The column for eager torch has liger-kernel's time."""
    liger = partial(importlib.import_module, "liger_kernel.ops")

    def draw(*shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
        return tuple(torch.randn(s, device="cuda").bfloat16() for s in shapes)

    yield Row(
        "layer_norm forward, over liger",
        lambda *x: library(FOLDER).layer_norm(*x),
        lambda *x: liger().LigerLayerNormFunction.apply(*x, 1e-5),
        partial(draw, (16384, 4096), (4096,), (4096,)),
        Target(0.95),
        compilable=False,
        is_noisy=True,
    )
    yield Row(
        "softmax forward, over liger",
        lambda x: library(FOLDER).softmax(x),
        lambda x: liger().LigerSoftmaxFunction.apply(x),
        partial(draw, (65536, 2048)),
        Target(0.95),
        compilable=False,
        is_noisy=True,
    )


def rows(device: str) -> Iterator[Row]:
    yield from (row(case, device) for case in cases.cases(device == "cuda"))
    if device == "cuda":
        yield from liger_rows()
