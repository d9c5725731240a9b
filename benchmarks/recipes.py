"""The rows of the projects that docs/recipes.md shows."""

import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import count
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks import PROJECT
from benchmarks.projects import library
from benchmarks.row import Op, Row, Target


def example(name: str) -> ModuleType:
    return library(PROJECT / "examples" / name)


def cache_write(device: str, pages: int, tokens: int, is_compiled: bool) -> Row:
    """Its peer's time follows the tokens, so a ratio that holds says that ours does."""
    token = (8, 128)
    draw = partial(torch.randn, device=device, dtype=torch.bfloat16)

    def inputs() -> tuple[Tensor, ...]:
        slots = torch.randperm(pages * 16 - 1, device=device)[:tokens] + 1
        slots[-1] = 0  # The slot that is compared.
        sizes = [(tokens,), (tokens,), (pages, 16), (pages, 16)]
        return *(draw(*size, *token) for size in sizes), slots

    @cache
    def write() -> Op:
        op: Op = example("paged_cache").write
        return torch.compile(op, fullgraph=True) if is_compiled else op

    def ours(*tensors: Tensor) -> Tensor:
        write()(*tensors)
        return tensors[2][0, 0]

    def theirs(*tensors: Tensor) -> Tensor:
        key, value, keys, values, slots = tensors
        keys.flatten(0, 1)[slots], values.flatten(0, 1)[slots] = key, value
        return keys[0, 0]

    name = f"cache write, {tokens} tokens, {pages} pages"
    return Row(
        name + (", compiled" if is_compiled else ""),
        ours,
        theirs,
        inputs,
        Target(0.9) if device == "cuda" else None,
        compilable=False,
        reference=lambda key, *_: key[-1],
        workspace=2**16 + 64 * tokens,
        traffic=4 * tokens * token[0] * token[1] * torch.bfloat16.itemsize,
    )


def adamw(device: str, width: int) -> Row:
    """The 200 tensors of 25 transformer blocks. Each side has its own parameters."""
    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    shapes = [shape for matrix in block for shape in (matrix, matrix[:1])] * 25

    def inputs() -> tuple[object, ...]:
        own = [torch.randn(shape, device=device) for shape in shapes]
        peer = [p.clone() for p in own]
        for first, second in zip(own, peer, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        m, v = ([torch.zeros_like(p) for p in own] for _ in range(2))
        return own, m, v, count(1), torch.optim.AdamW(peer, fused=True)

    def ours(
        own: list[Tensor], m: object, v: object, steps: Iterator[int], _: object
    ) -> Tensor:
        example("adamw").foreach_update(own, m, v, [p.grad for p in own], next(steps))
        return own[-2]

    def theirs(*state: Any) -> Any:
        state[-1].step()
        return state[-1].param_groups[0]["params"][-2]

    return Row(
        f"AdamW, 200 tensors, width {width}",
        ours,
        theirs,
        inputs,
        Target(0.9) if device == "cuda" else None,
        compilable=False,
        workspace=2**16,
        traffic=7 * 4 * sum(map(math.prod, shapes)),
    )


def rows(device: str) -> Iterator[Row]:
    for width in (128, 1024) if device == "cuda" else (16, 128):
        yield adamw(device, width)
    tokens, sizes = (8192, (1024, 65536)) if device == "cuda" else (512, (64, 2048))
    for pages in sizes:
        for is_compiled in (False, True):
            yield cache_write(device, pages, tokens, is_compiled)
