"""DTensor's rules for a library's ops. Importing this imports DTensor.

A rule lists the ways to divide a call along one axis of a mesh. It is registered
directly, as `register_sharding` cannot describe a list of results, and would cache a
result's shape without regard to the float and list arguments that it depends on.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from .names import overload_named

# kWhole and kSummed in torch/op.h.
_UNCUT: dict[int, Placement] = {-1: Replicate(), -2: Partial()}

_Way = tuple[list[Placement], dict[str, Placement]]
"""The placements of the results, and of the arguments by name."""


def register(kind: str, qualified: str) -> None:
    overload = overload_named(qualified)
    keywords = [each.name for each in overload._schema.arguments if each.kwarg_only]
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
        overload,
        partial(_strategy, kind, qualified),
        RuntimeSchemaInfo(static_argnum=0, static_kwargkey=keywords or None),
    )


def _strategy(kind: str, qualified: str, call: Any) -> OpStrategy:
    schema = call.op._schema
    names = (argument.name for argument in schema.arguments)
    given = dict(zip(names, call.args_schema, strict=False)) | call.kwargs_schema
    tensors = {name: v for name, v in given.items() if isinstance(v, OpStrategy)}
    # A fused backward ends with a flag for each gradient, and then a dtype.
    results = sum(call.args_schema[-2]) if kind == "backward" else len(schema.returns)
    whole: _Way = [Replicate()] * results, dict.fromkeys(tensors, Replicate())
    if kind == "kernel":
        ways = [whole, *_shaped(qualified, given, results)]
    elif kind == "sum":
        ways = [whole, *_sum(tensors["terms"].ndim, given["axes"])]
    elif "_opforge_key" in given:  # A shard does not know its elements' positions.
        ways = [whole]
    else:
        ways = [whole, *_pointwise(tensors, results)]
    found = expand_to_full_mesh_op_strategy(
        next(iter(tensors.values())).mesh,
        call,
        [[*outputs, *(inputs[name] for name in tensors)] for outputs, inputs in ways],
        input_index=results,
        inplace_op=schema.is_mutable,
    )
    for each in found.strategies if kind == "backward" and results == 1 else ():
        each.output_specs = (each.output_spec,)  # A list, though of one.
    return found


def _pointwise(tensors: dict[str, OpStrategy], results: int) -> Iterator[_Way]:
    """Along any axis of the result. A tensor that is broadcast there stays whole."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    whole = torch.broadcast_shapes(*shapes.values())  # type: ignore[no-untyped-call]
    for axis in range(-len(whole), 0):
        yield [Shard(len(whole) + axis)] * results, {
            name: (
                Shard(len(shape) + axis)
                if len(shape) >= -axis and shape[axis] == whole[axis]
                else Replicate()
            )
            for name, shape in shapes.items()
        }


def _sum(rank: int, axes: list[int]) -> Iterator[_Way]:
    yield [Partial()], {"terms": Partial()}
    for axis in range(rank):
        yield [Partial() if axis in axes else Shard(axis)], {"terms": Shard(axis)}


def _shaped(qualified: str, given: dict[str, Any], results: int) -> Iterator[_Way]:
    cuts = overload_named(qualified, "_opforge_cuts_")
    names = [argument.name for argument in cuts._schema.arguments]
    for row in cuts(**{name: _stand_in(value) for name, value in given.items()}):
        places = [_UNCUT.get(at) or Shard(at) for at in row]
        yield places[-results:], dict(zip(names, places, strict=False))


def _stand_in(value: Any) -> Any:
    if not isinstance(value, OpStrategy):
        return value
    meta = value.strategies[0].output_spec.tensor_meta
    assert meta
    return torch.empty(meta.shape, dtype=meta.dtype, device="meta")
