"""What a benchmark row is. Each op family has a module that lists its rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

Results: TypeAlias = tuple[torch.Tensor, ...]
Op: TypeAlias = Callable[..., torch.Tensor]
Action: TypeAlias = Callable[..., torch.Tensor | Results]
Inputs: TypeAlias = Callable[[], tuple[Any, ...]]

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
    """The least acceptable speed, as a multiple of a peer's or of the copy rate.

    The best peer is the faster of eager and compiled torch.
    """

    speedup: float
    peer: Literal["eager", "compile", "best", "copy"] = "eager"


@dataclass(frozen=True)
class Row:
    """One piece of work, as the library does it and as torch does.

    `inputs` runs only when the row does, after the random generator has been seeded.
    """

    name: str
    ours: Action
    theirs: Action
    inputs: Inputs
    target: Target | None = None
    compilable: bool = True
    reference: Action | None = None  # What to compare with, if `theirs` is too inexact.
    compile: Callable[[], Action] | None = None  # If `theirs` cannot be compiled whole.
    workspace: int | None = None  # The most bytes to allocate beyond the result.
    peak_over_eager: float | None = None  # Or the most in all, over torch's.
    # Or the most beyond the first result, gradients included, over that result's size.
    peak_over_result: float | None = None
    # Whether errors are measured against the largest element, as long sums need, and
    # one element in 10,000 may be off, as at a near tie.
    is_noisy: bool = False
    traffic: int | None = None  # The bytes to move, if not all inputs and results.


def as_tuple(results: torch.Tensor | Results) -> Results:
    return results if isinstance(results, tuple) else (results,)
