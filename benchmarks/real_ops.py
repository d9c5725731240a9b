"""The rows of examples/real_ops: each op's forward and derived backward together."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import PROJECT, formulas
from benchmarks.projects import library
from benchmarks.row import Inputs, Op, Row, Target

FOLDER = PROJECT / "examples" / "real_ops"
COMPILED = Target(0.9, "compile")


def both_ways(op: Callable[..., Any], seed: Tensor, *inputs: Tensor) -> Tensor:
    """Computes every gradient that is required, and gives the first."""
    results = op(*inputs)
    first = results[0] if isinstance(results, tuple) else results
    return torch.autograd.grad(first, [x for x in inputs if x.requires_grad], seed)[0]


def row(
    name: str,
    inputs: Inputs,
    target: Target | None,
    *options: object,
    peer: Callable[..., Any] | None = None,
) -> Row:
    """`inputs` gives the result's gradient, and then the op's tensors."""
    formula = peer or getattr(formulas, name)

    def theirs(*tensors: Tensor) -> Tensor:
        return both_ways(lambda *x: formula(*x, *options), *tensors)

    def ours(*tensors: Tensor) -> Tensor:
        op = getattr(library(FOLDER), name)
        return both_ways(lambda *x: op(*x, *options), *tensors)

    def exact(*tensors: Tensor) -> Tensor:
        wide = (x.float() if x.is_floating_point() else x for x in tensors)
        return theirs(*wide).to(tensors[0].dtype)

    def compiled() -> Op:
        """The formula alone, since `autograd.grad` would break the graph."""
        whole = torch.compile(formula, dynamic=False, fullgraph=True)
        return partial(both_ways, lambda *x: whole(*x, *options))

    name_both, is_fusable = f"{name} fwd+bwd", target is COMPILED
    return Row(name_both, ours, theirs, inputs, target, is_fusable, exact, compiled)


def rows(device: str) -> Iterator[Row]:
    is_gpu = device == "cuda"
    count, dtype = (2**26, torch.bfloat16) if is_gpu else (2**22, torch.float32)
    seed = partial(torch.randn, device=device, dtype=dtype)
    leaf = partial(seed, requires_grad=True)
    integers = partial(torch.randint, device=device)

    matrix, heads = (count // 4096, 4096), (count // 4096, 32, 128)
    yield row("rms_norm", lambda: (seed(matrix), leaf(matrix), leaf(4096)), COMPILED)
    yield row("silu_and_mul", lambda: (seed(matrix[0], 2048), leaf(matrix)), COMPILED)
    yield row(
        "rotary",
        lambda: (seed(heads), leaf(heads), integers(2048, heads[:1]), seed(2048, 128)),
        COMPILED,
    )
    logits = (count // 128, 128)
    yield row(
        "sigmoid_focal_loss",
        lambda: (seed(logits), leaf(logits), integers(129, logits[:1])),
        COMPILED,
    )

    signal = (8, 2048, 4096) if is_gpu else (2, 512, 4096)
    yield row(
        "causal_conv1d",
        lambda: (seed(signal), leaf(signal), leaf(signal[1], 4), leaf(signal[1])),
        Target(1.5) if is_gpu else None,
        *(None, True),
    )

    def steps() -> tuple[Tensor, ...]:
        """In float32 on any device, where both sides round alike and so fire alike."""
        shape = (32, 2**20 if is_gpu else 2**16)
        currents = (3 * torch.rand(shape, device=device)).requires_grad_()
        return seed(shape).float(), currents, torch.zeros_like(currents[0])

    yield row("lif", steps, Target(5))

    def boxes() -> tuple[Tensor, ...]:
        draw = partial(torch.rand, device=device)
        corners = 400 * draw(512, 2)
        ends = corners + 16 + 384 * draw(512, 2)
        rois = torch.cat([integers(2, (512, 1)), corners, ends], 1)
        return draw(512, 256, 7, 7), draw(2, 256, 200, 200).requires_grad_(), rois

    def torchvision_roi_align(*arguments: object) -> Any:
        importlib.import_module("torchvision")
        return torch.ops.torchvision.roi_align(*arguments)

    # On a GPU the row has a target, so it fails rather than vanish without its peer.
    if is_gpu or importlib.util.find_spec("torchvision"):
        target, options = Target(0.5) if is_gpu else None, (0.25, 7, 7, 2, True)
        pooling = row("roi_align", boxes, target, *options, peer=torchvision_roi_align)
        yield replace(pooling, peak_over_eager=4 if is_gpu else None)
