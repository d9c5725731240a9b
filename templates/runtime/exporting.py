"""Has torch.onnx.export write an op that has `replaces` as that ATen op."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from .names import overload_named


def export_as_aten(replaced: Mapping[str, str]) -> None:
    """`replaced` gives the name of the ATen op for each of our functional overloads.

    The exporter takes its decompositions from `default_decompositions`, less those of
    the ops that it was given a translation for. torch's registry of decompositions
    would not do, since fake tensors, and so torch.compile, run those too.
    """
    defaults = torch.export.default_decompositions

    @functools.wraps(defaults)
    def with_ours() -> Any:
        table = defaults()
        for qualified, name in (
            replaced.items() if torch.onnx.is_in_onnx_export() else ()
        ):
            ours, packet = overload_named(qualified), getattr(torch.ops.aten, name)
            for theirs in (getattr(packet, each) for each in packet.overloads()):
                if _signature(theirs) == _signature(ours):
                    table[ours] = functools.partial(_call, theirs, ours._schema)
        return table

    torch.export.default_decompositions = with_ours


def _signature(overload: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in overload._schema.arguments]


def _call(theirs: Any, schema: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With our defaults, which may not be ATen's, and lists of their stated lengths."""
    positional, keywords = [], {}
    for at, argument in enumerate(schema.arguments):
        value = kwargs.get(argument.name, argument.default_value)
        value = args[at] if at < len(args) else value
        if argument.N and value is not None and len(value) == 1:
            value = list(value) * argument.N
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    return theirs(*positional, **keywords)
