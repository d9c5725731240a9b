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
from benchmarks.row import Op, Results, Row, Target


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


def dropout_add(device: str, dtype: torch.dtype, with_backward: bool) -> Row:
    """The two draw other masks, so the reference replays ours from the same seed."""
    shape, p = (16384 if device == "cuda" else 512, 4096), 0.1

    def inputs() -> tuple[Tensor, ...]:
        x, residual, seed = torch.randn(3, *shape, device=device, dtype=dtype)
        torch.manual_seed(1)
        return x.requires_grad_(with_backward), residual, seed

    def step(forward: Op, x: Tensor, residual: Tensor, seed: Tensor) -> Tensor:
        result = forward(x, residual, p)
        return torch.autograd.grad(result, x, seed)[0] if with_backward else result

    def ours(*arguments: Tensor | float) -> Tensor:
        op: Op = example("dropout").dropout_add
        return op(*arguments)

    def theirs(x: Tensor, residual: Tensor, p: float) -> Tensor:
        return residual + torch.dropout(x, p, train=True)

    def replayed(x: Tensor, residual: Tensor, p: float) -> Tensor:
        torch.manual_seed(1)
        kept = ours(torch.ones_like(x), torch.zeros_like(x), p) != 0
        assert abs(kept.float().mean() - (1 - p)) < 0.01
        return (residual + x.float() * kept / (1 - p)).to(dtype)

    name = f"dropout and residual, {str(dtype).removeprefix('torch.')}"
    return Row(
        name + (", fwd+bwd" if with_backward else ""),
        partial(step, ours),
        partial(step, theirs),
        inputs,
        Target(0.9, "compile") if device == "cuda" else None,
        reference=partial(step, replayed),
        compile=lambda: partial(step, torch.compile(theirs, dynamic=False)),
        traffic=(5 if with_backward else 3) * shape[0] * shape[1] * dtype.itemsize,
    )


def quantized(x: Tensor, limit: Tensor | None = None) -> Results:
    peak = x.float().abs().amax(-1, keepdim=True)
    scale = ((peak if limit is None else peak.minimum(limit)) / 448).clamp(min=1e-10)
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def routed(logits: Tensor, k: int, renormalize: bool) -> Results:
    experts = logits.argsort(dim=-1, descending=True, stable=True)[:, :k]
    weights = logits.float().softmax(-1).gather(-1, experts)
    total = weights.sum(-1, keepdim=True)
    return weights / total if renormalize else weights, experts.int()


def nearest(queries: Tensor, points: Tensor, k: int) -> Results:
    every = (queries[:, :, None] - points[:, None]).square().sum(-1)
    indices = every.argsort(dim=-1, stable=True)[..., :k]
    return every.gather(-1, indices), indices


def per_token_fp8(device: str, shape: tuple[int, int]) -> Row:
    """The reference runs on the CPU, since on a GPU torch divides by 448 inexactly."""
    return Row(
        f"per-token fp8, {shape}",
        lambda x: example("fp8_quant").per_token(x),
        quantized,
        lambda: (torch.randn(shape, device=device, dtype=torch.bfloat16),),
        Target(0.9, "compile") if device == "cuda" else None,
        reference=lambda x: tuple(each.to(device) for each in quantized(x.cpu())),
    )


def add_rms_norm(device: str, shape: tuple[int, int]) -> Row:
    """The reference starts from the values that the first call overwrites."""
    first: list[Tensor] = []

    def inputs() -> tuple[Tensor, ...]:
        draw = partial(torch.randn, device=device, dtype=torch.bfloat16)
        first[:] = draw(shape), draw(shape), draw(shape[1])
        return tuple(each.clone() for each in first)

    def ours(x: Tensor, residual: Tensor, weight: Tensor) -> Results:
        example("add_rms_norm").add_rms_norm(x, residual, weight)
        return x, residual

    def theirs(x: Tensor, residual: Tensor, weight: Tensor) -> Results:
        residual += x
        return x.copy_(torch.rms_norm(residual, shape[1:], weight, 1e-6)), residual

    name = f"add and RMS norm, {shape}"
    return Row(name, ours, theirs, inputs, reference=lambda *_: theirs(*first))


def searches(device: str) -> Iterator[Row]:
    """Their peers use `topk`, which is faster than a stable sort."""
    draw, scale = partial(torch.randn, device=device), 8 if device == "cuda" else 1

    def route(logits: Tensor) -> Results:
        weights, experts = logits.softmax(-1).topk(8)
        return weights, experts.int()

    def knn(queries: Tensor, points: Tensor) -> Results:
        return tuple(torch.cdist(queries, points).square().topk(8, largest=False))

    yield Row(
        "top-8 routing among 128 experts",
        lambda logits: example("topk_routing").route(logits, 8),
        route,
        lambda: (draw(4096 * scale, 128),),
        reference=lambda logits: routed(logits, 8, False),
    )
    yield Row(
        "8 nearest of 2048 points",
        lambda *clouds: example("knn").knn(*clouds, 8),
        knn,
        lambda: (draw(2 * scale, 512 * scale, 3), draw(2 * scale, 2048, 3)),
        reference=partial(nearest, k=8),
        is_noisy=True,
    )


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """By Green's theorem, from the part of each edge that is inside the other box.

    It is wrong for boxes with an edge in common.
    """

    def corners(boxes: Tensor) -> Tensor:
        x, y, width, height, angle = boxes[..., None].unbind(-2)
        u = width * boxes.new_tensor([0.5, -0.5, -0.5, 0.5])
        v = height * boxes.new_tensor([0.5, 0.5, -0.5, -0.5])
        cos, sin = angle.cos(), angle.sin()
        return torch.stack([x + u * cos - v * sin, y + u * sin + v * cos], -1)

    def cross(p: Tensor, q: Tensor) -> Tensor:
        return p[..., 0] * q[..., 1] - p[..., 1] * q[..., 0]

    def swept(own: Tensor, other: Tensor) -> Tensor:
        edges, sides = (each.roll(-1, -2) - each for each in (own, other))
        sides, other = sides[..., None, :, :], other[..., None, :, :]
        rate = cross(sides, edges[..., None, :])
        meets = cross(sides, other - own[..., None, :]) / rate
        enters = meets.where(rate >= 0, 0).amax(-1).clamp(min=0)
        leaves = meets.where(rate < 0, 1).amin(-1).clamp(max=1)
        return ((leaves - enters).clamp(min=0) * cross(own, edges)).sum(-1) / 2

    a, b = corners(first)[:, None], corners(second)
    shared = swept(a, b) + swept(b, a)
    return shared / (first[:, 2:4].prod(1, True) + second[:, 2:4].prod(1) - shared)


def rotated_boxes(device: str, count: int) -> Row:
    return Row(
        f"overlap of {count} x {count} rotated boxes",
        lambda *boxes: example("rotated_boxes").iou(*boxes),
        overlaps,
        lambda: tuple(1 + 3 * torch.rand(2, count, 5, device=device)),
        is_noisy=True,
    )


def rows(device: str) -> Iterator[Row]:
    for width in (128, 1024) if device == "cuda" else (16, 128):
        yield adamw(device, width)
    tokens, sizes = (8192, (1024, 65536)) if device == "cuda" else (512, (64, 2048))
    for pages in sizes:
        for is_compiled in (False, True):
            yield cache_write(device, pages, tokens, is_compiled)
    for dtype in (torch.bfloat16, torch.float32):
        for with_backward in (False, True):
            yield dropout_add(device, dtype, with_backward)
    for shape in [(16384, 4096), (4096, 14336)] if device == "cuda" else [(512, 4096)]:
        yield per_token_fp8(device, shape)
        yield add_rms_norm(device, shape)
    yield from searches(device)
    yield rotated_boxes(device, 2048 if device == "cuda" else 256)
