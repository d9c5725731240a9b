"""The rows of the projects that docs/recipes.md shows."""

from collections.abc import Iterator
from functools import cache, partial
from types import ModuleType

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


def rows(device: str) -> Iterator[Row]:
    tokens, sizes = (8192, (1024, 65536)) if device == "cuda" else (512, (64, 2048))
    for pages in sizes:
        for is_compiled in (False, True):
            yield cache_write(device, pages, tokens, is_compiled)
