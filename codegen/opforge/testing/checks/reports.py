"""Puts a failed check, or a call that raises, into words."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from opforge.spec.diagnostics import Span
from opforge.testing.op_under_test import OpUnderTest
from opforge.testing.outcomes import REFUSALS, Failure
from opforge.testing.tensors import Arguments, leaves

_SHOWN_ELEMENTS = 12


def failure(
    subject: OpUnderTest,
    message: str,
    arguments: Arguments,
    *details: str,
    span: Span | None = None,
    index: tuple[int, ...] | None = None,
) -> Failure:
    """Of a pointwise op's tensors, only the elements at `index` are shown."""
    lines = list(details)
    for name, value in arguments.items():
        if subject.is_pointwise and index is not None and isinstance(value, Tensor):
            own = zip(index[len(index) - value.dim() :], value.shape, strict=True)
            value = value[tuple(min(at, size - 1) for at, size in own)].item()
        lines.append(f"  {name} = {_shown(value)}")
    return Failure.at(span or subject.op.schema.span, message, *lines)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    if not isinstance(value, Tensor):
        return repr(value)
    first = value.detach().flatten()[:_SHOWN_ELEMENTS].tolist()
    numbers = [f"{n:.6g}" if isinstance(n, float) else str(n) for n in first]
    numbers += ["..."] * (value.numel() > len(first))
    dtype = str(value.dtype).removeprefix("torch.")
    return f"{dtype}{list(value.shape)} ({', '.join(numbers)})"


@contextmanager
def guarded(subject: OpUnderTest, given: Arguments, what: str = "") -> Iterator[None]:
    """Around calls that must succeed. It also collects the faults of CUDA kernels."""
    try:
        yield
        if any(tensor.is_cuda for tensor in leaves(given)):
            torch.cuda.synchronize()
            sys.modules[subject.library.name].synchronize()
    except REFUSALS as error:
        message = f"{what or repr(subject.op.name)} raises on a valid call"
        raise failure(subject, message, given, str(error)) from None
