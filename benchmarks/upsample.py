"""The rows of nearest upsampling in two dimensions."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import opforge_ops
from benchmarks.row import DTYPES, Inputs, Row, Target

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
SHAPES = {"cpu": (4, 64, 64, 64), "cuda": (16, 128, 128, 128)}
CPU_TARGETS = {
    "upsample f32 nchw x2 fwd": Target(1.5),
    "upsample f32 nchw x2 bwd": Target(2),
    "upsample f32 nhwc x2 fwd": Target(0.95),
    "upsample f32 nhwc x2 bwd": Target(0.95),
}


@dataclass(frozen=True)
class Resize:
    name: str
    input_shape: tuple[int, int, int, int]
    output_size: tuple[int, int]
    scale: float | None = None


def resizes(device: str) -> Iterator[Resize]:
    """Sizes at which torch reads the right positions, so results can be compared."""
    n, c, h, w = SHAPES[device]
    yield Resize("x2", (n, c, h, w), (2 * h, 2 * w))
    yield Resize("x1.5", (n, c, h, w), (3 * h // 2, 3 * w // 2), 1.5)
    yield Resize("odd", (n, c - 1, h - 1, w - 3), (2 * h - 1, 2 * w + 1))


def both_directions(device: str, dtype: str, layout: str, resize: Resize) -> list[Row]:
    shape, size, scale = resize.input_shape, resize.output_size, resize.scale

    def inputs(*sizes: int) -> Inputs:
        def make() -> tuple[torch.Tensor]:
            x = torch.rand(sizes, dtype=DTYPES[dtype], device=device)
            return (x.contiguous(memory_format=LAYOUTS[layout]),)

        return make

    def target(name: str) -> Target | None:
        if device == "cpu":
            return CPU_TARGETS.get(name)
        return Target(0.85, "copy") if resize.name == "x2" else None

    our_backward = torch.ops.opforge_ops._upsample_nearest2d_backward.default
    their_forward = torch.ops.aten.upsample_nearest2d.default
    their_backward = torch.ops.aten.upsample_nearest2d_backward.default
    name = f"upsample {dtype} {layout} {resize.name}"
    return [
        Row(
            f"{name} fwd",
            lambda x: opforge_ops.upsample_nearest2d(x, size, scale, scale),
            lambda x: their_forward(x, size, scale, scale),
            inputs(*shape),
            target(f"{name} fwd"),
        ),
        Row(
            f"{name} bwd",
            lambda grad: our_backward(grad, size, shape, scale, scale),
            lambda grad: their_backward(grad, size, shape, scale, scale),
            inputs(*shape[:2], *size),
            target(f"{name} bwd"),
        ),
    ]


def rows(device: str) -> Iterator[Row]:
    dtypes = "f32", "bf16"
    for resize, dtype, layout in itertools.product(resizes(device), dtypes, LAYOUTS):
        yield from both_directions(device, dtype, layout, resize)
