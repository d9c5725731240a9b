"""Keeps torch.nn.functional from going around the ops that `override()` replaces.

In deterministic mode, off the CPU, some of its functions call a slow decomposition
instead of an ATen op. They look that up by name on every call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch._decomp import decompositions

from .tracing import is_traced

_NATIVE: Any = torch._C._nn


def _resize(x: torch.Tensor, *rest: Any) -> Any:
    names = {4: "upsample_bilinear2d", 5: "upsample_trilinear3d"}
    return names.get(x.dim()), (x, *rest)


def _pad(x: torch.Tensor, padding: Any) -> Any:
    return f"replication_pad{len(padding) // 2}d", (x, padding)


def _pool(*arguments: Any) -> Any:
    return "max_pool3d_with_indices", arguments


# For each decomposition, what gives the name and the arguments of the op's call.
_CALLS: dict[str, Callable[..., Any]] = {
    "_upsample_linear_vec": _resize,
    "_replication_pad": _pad,
    "max_pool3d_with_indices": _pool,
}


def bypass_decompositions(replaced: Collection[str], is_on: Callable[[], int]) -> None:
    """While `is_on()`, each calls its op instead, if that is one of `replaced`."""

    def holds() -> bool:
        return bool(is_on())

    # What torch.compiler.assume_constant_result does, without importing Dynamo.
    holds._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def bypassing(decomposition: Any, native_call: Any) -> Any:
        @functools.wraps(decomposition)
        def call(x: torch.Tensor, *rest: Any) -> Any:
            name, arguments = native_call(x, *rest)
            if name in replaced and _is_plain(x) and holds():
                return getattr(_NATIVE, name)(*arguments)
            return decomposition(x, *rest)

        return call

    for name, native_call in _CALLS.items():
        if decomposition := getattr(decompositions, name, None):
            setattr(decompositions, name, bypassing(decomposition, native_call))


def _is_plain(x: torch.Tensor) -> bool:
    """Any other would fall back, and torch's own backward is refused in this mode."""
    is_own = type(x) in (torch.Tensor, torch.nn.Parameter) or is_traced(x)
    return is_own and not x.is_complex()
