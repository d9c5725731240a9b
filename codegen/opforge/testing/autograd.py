"""Runs an op or an oracle under torch's autograd, in either mode.

These are not torch.func's transforms, which reach an op through other dispatch keys
than a plain backward does, and cannot return a sparse gradient.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

from opforge.testing.tensors import Arguments, Function, leaves, mapped, with_leaves


def vjp(
    function: Function,
    arguments: Arguments,
    names: Iterable[str],
    seeds: Sequence[Tensor] = (),
    create_graph: bool = False,
) -> tuple[list[Tensor], Arguments]:
    """The results, and the gradients of the named arguments if autograd has a path.

    A result whose seed is all zeros is left unused. With no seeds, all are used.
    """
    named = {name: arguments[name] for name in names}
    inputs = mapped(lambda x: x.detach().requires_grad_(), named)
    results = function(arguments | inputs)
    pairs = zip(results, seeds or map(_seed, results), strict=True)
    used = [(y, u) for y, u in pairs if y.requires_grad and (u.any() or not seeds)]
    if not used:
        return results, {}
    ys, us = [y for y, _ in used], [u.to(y) for y, u in used]
    gradients = torch.autograd.grad(
        ys, leaves(inputs), us, create_graph=create_graph, materialize_grads=True
    )
    return results, with_leaves(inputs, gradients)


def _seed(result: Tensor) -> Tensor:
    """It is the same on every run, and differs from place to place."""
    return torch.arange(result.numel()).add(1).sin().view(result.shape)


def jvp(function: Function, arguments: Arguments, direction: Arguments) -> list[Tensor]:
    """The results' tangents, given those of some arguments."""
    primals = {name: arguments[name] for name in direction}
    dual: Any = forward_ad.make_dual
    with forward_ad.dual_level():
        duals = tree_map(lambda x, v: dual(x, v.to(x)), primals, direction)
        results = map(forward_ad.unpack_dual, function(arguments | duals))
        return [torch.zeros_like(y) if t is None else t for y, t in results]
