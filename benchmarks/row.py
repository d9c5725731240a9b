"""What a benchmark row is. Each op family has a module that lists its rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

Op: TypeAlias = Callable[..., torch.Tensor]
Inputs: TypeAlias = Callable[[], tuple[torch.Tensor, ...]]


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
