"""What a benchmark row is. Each op family has a module that lists its rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

Op: TypeAlias = Callable[..., torch.Tensor]
Inputs: TypeAlias = Callable[[], tuple[torch.Tensor, ...]]

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "u8": torch.uint8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}


@dataclass(frozen=True)
class Target:
    """The least acceptable speed, as a multiple of a peer's or of the copy rate."""

    speedup: float
    peer: Literal["eager", "compile", "copy"] = "eager"


@dataclass(frozen=True)
class Row:
    """One piece of work, as the library does it and as torch does.

    `inputs` runs only when the row does, after the random generator has been seeded.
    """

    name: str
    ours: Op
    theirs: Op
    inputs: Inputs
    target: Target | None = None
    compilable: bool = True
    reference: Op | None = None  # What to compare with, if `theirs` is too inexact.
    compile: Callable[[], Op] | None = None  # If `theirs` cannot be compiled whole.
    workspace: int | None = None  # The most bytes to allocate beyond the result.
    peak_over_eager: float | None = (
        None  # Or the most in all, as a multiple of torch's.
    )
