"""Small things about tensors, and the ways to lay one out in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from opforge.spec.dtypes import DType

Layout: TypeAlias = Callable[[Tensor], Tensor]
"""Gives a new tensor with the same values."""

# What lies between a tensor's elements. Reading it must change a result.
_FILLER = 77


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


def leaves(value: Any) -> list[Tensor]:
    """The tensors in a value, at any depth of lists."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in leaves(item)]
    return [value] if isinstance(value, Tensor) else []


def mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [mapped(change, item) for item in value]
    return change(value) if isinstance(value, Tensor) else value


def widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def on_host(tensor: Tensor) -> Tensor:
    """Moved first, since a GPU would sum a sparse tensor's entries with atomics."""
    return tensor.detach().cpu().to_dense()


def moved(value: Any, device: str, layout: Layout | None = None) -> Any:
    """Copies, so that no call can change a sample."""
    return mapped(lambda tensor: (layout or contiguous)(tensor.to(device)), value)


def contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    back = [order.index(axis) for axis in range(tensor.dim())]
    return contiguous(tensor.permute(order)).permute(back)


def transposed(tensor: Tensor) -> Tensor:
    return _in_order(tensor, list(range(tensor.dim()))[::-1])


def channels_last(tensor: Tensor) -> Tensor:
    axes = list(range(tensor.dim()))
    return _in_order(tensor, axes[:1] + axes[2:] + axes[1:2])


def strided(tensor: Tensor) -> Tensor:
    """No axis has a stride of 1."""
    whole = tensor.new_full([*tensor.shape, 2], _FILLER)
    return whole[..., 1].copy_(tensor)


def cropped(tensor: Tensor) -> Tensor:
    """Rows are dense, but no two axes merge."""
    whole = tensor.new_full([size + 1 for size in tensor.shape], _FILLER)
    return whole[(slice(1, None),) * tensor.dim()].copy_(tensor)


def misaligned(tensor: Tensor) -> Tensor:
    whole = tensor.new_full([tensor.numel() + 1], _FILLER)
    return whole[1:].view(tensor.shape).copy_(tensor)


LAYOUTS = (contiguous, transposed, channels_last, strided, cropped, misaligned)
