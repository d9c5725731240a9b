"""Maps over the tensors in a call, and lays them out in memory in several ways."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from opforge.spec.dtypes import DType

Arguments: TypeAlias = dict[str, Any]
"""By name, in the schema's order."""
Function: TypeAlias = Callable[[Arguments], list[Tensor]]
"""An op, or an oracle for it."""
Layout: TypeAlias = Callable[[Tensor], Tensor]
"""Gives a new tensor with the same values."""

# What lies between a tensor's elements. Reading it must change a result.
_FILLER = 77


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


def leaves(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def as_tensors(tree: Any) -> list[Tensor]:
    """The results of a call, with tensors to stand for its numbers and dtypes."""
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, int | float):
            found.append(torch.tensor(leaf, dtype=torch.float64))
        elif isinstance(leaf, torch.dtype):  # As torch.ops gives one: by its number.
            found += as_tensors(torch.ops.aten.promote_types(leaf, leaf))
        elif leaf is not None:
            found.append(torch.tensor(list(str(leaf).encode())))
    return found


def mapped(change: Callable[[Tensor], Any], tree: Any) -> Any:
    return tree_map_only(Tensor, change, tree)


def with_leaves(tree: Any, tensors: Iterable[Tensor]) -> Any:
    others = iter(tensors)
    return mapped(lambda _: next(others), tree)


def widened(tree: Any) -> Any:
    return mapped(lambda x: x.double() if x.is_floating_point() else x, tree)


def on_host(tensor: Tensor) -> Tensor:
    """Moved first, since a GPU would sum a sparse tensor's entries with atomics."""
    return tensor.detach().cpu().to_dense()


def contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def twin(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment."""
    place = tensor.shape, tensor.stride(), tensor.storage_offset()
    storage = tensor.untyped_storage()
    whole = tensor.new_empty(storage.nbytes() // tensor.element_size())
    return whole.as_strided(*place).copy_(tensor)


def copied(tree: Any, device: str | None = None, layout: Layout = contiguous) -> Any:
    """Calls are made on copies, so that none can change a sample."""
    return mapped(lambda tensor: layout(tensor.to(device=device)), tree)


def transposed(tensor: Tensor) -> Tensor:
    backward = list(range(tensor.dim()))[::-1]
    return contiguous(tensor.permute(backward)).permute(backward)


def channels_last(tensor: Tensor) -> Tensor:
    channels = 1 if tensor.dim() > 1 else 0
    return contiguous(tensor.movedim(channels, -1)).movedim(-1, channels)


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
