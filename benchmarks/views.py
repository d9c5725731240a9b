"""The rows of unbind and stack."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

import opforge_ops
from benchmarks.row import Row, Target

SLICES = 1000
WIDTH = 64


def round_trip(
    unbind: Callable[[torch.Tensor], Sequence[torch.Tensor]], x: torch.Tensor
) -> torch.Tensor:
    """Both sides use torch's stack, as the cheapest way to use every slice."""
    return torch.autograd.grad(torch.stack(tuple(unbind(x))), x, x)[0]


def one_slice(
    unbind: Callable[[torch.Tensor], Sequence[torch.Tensor]], x: torch.Tensor
) -> torch.Tensor:
    return torch.autograd.grad(unbind(x)[1].sum(), x)[0]


def rows(device: str) -> Iterator[Row]:
    def matrix() -> tuple[torch.Tensor]:
        return (torch.randn(SLICES, WIDTH, device=device, requires_grad=True),)

    for name, work in (("all used", round_trip), ("one used", one_slice)):
        yield Row(
            f"unbind and backward, {name}",
            partial(work, opforge_ops.unbind),
            partial(work, torch.unbind),
            matrix,
            Target(1 / 1.2),
            compilable=False,
        )
    yield Row(
        "stack of 16 matrices",
        lambda *tensors: opforge_ops.stack(tensors),
        lambda *tensors: torch.stack(tensors),
        lambda: tuple(torch.randn(256, 256, device=device) for _ in range(16)),
    )
