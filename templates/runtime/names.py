"""Finds the ops that the C++ side names."""

from __future__ import annotations

from typing import Any

import torch


def overload_named(qualified: str, private: str = "") -> Any:
    """`private` starts the name of an op that serves the functional form."""
    space, _, local = qualified.partition("::")
    name, _, overload = local.partition(".")
    if private:
        name = private + name.removesuffix("_")
    return getattr(getattr(getattr(torch.ops, space), name), overload or "default")
