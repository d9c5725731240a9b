"""Calls a compiled op on a device, and turns what goes wrong into a failure."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from opforge.testing.checks import reports
from opforge.testing.op_under_test import REFUSALS, Arguments, OpUnderTest
from opforge.testing.tensors import leaves

# These send small tensors down the paths of huge ones. Each launch reads them.
CUDA_SETTINGS = {
    "a grid of 3 blocks": {"OPFORGE_CUDA_MAX_BLOCKS": "3"},
    "64-bit offsets": {"OPFORGE_CUDA_FORCE_64BIT": "1"},
}


@contextmanager
def launching(setting: str) -> Iterator[None]:
    with mock.patch.dict(os.environ, CUDA_SETTINGS[setting]):
        yield


@contextmanager
def guarded(subject: OpUnderTest, what: str, arguments: Arguments) -> Iterator[None]:
    """Around calls that must succeed. It also collects the faults of CUDA kernels."""
    try:
        yield
        if any(tensor.is_cuda for tensor in leaves(arguments)):
            torch.cuda.synchronize()
            sys.modules[subject.library.name].synchronize()
    except REFUSALS as error:
        message = f"{what} raises on a valid call"
        raise reports.failure(subject, message, arguments, str(error)) from None


def call(subject: OpUnderTest, arguments: Arguments) -> list[Any]:
    with guarded(subject, f"'{subject.op.name}'", arguments):
        return subject.call(arguments)
