"""What the generated Python functions need to call their ops."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any

import torch

Spelling = tuple[bool, Sequence[str]]
"""Whether `input` means `self`, and the arguments that `out` stands for."""

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, Real)
# In the order of c10::ScalarType, which saved files depend on.
_DTYPES = [
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
    "complex32",
    "complex64",
    "complex128",
    "bool",
    "qint8",
    "quint8",
    "qint32",
    "bfloat16",
    "quint4x2",
    "quint2x4",
    "bits1x8",
    "bits2x4",
    "bits4x2",
    "bits8",
    "bits16",
    "float8_e5m2",
    "float8_e4m3fn",
    "float8_e5m2fnuz",
    "float8_e4m3fnuz",
    "uint16",
    "uint32",
    "uint64",
]


def callers(overload: Any) -> dict[bool, Any]:
    """What to call, by whether torch.compile is tracing.

    The eager one skips a Python frame, which is a tenth of a small call.
    """
    return {False: overload.op, True: overload}


def listed(value: Any) -> Any:
    """A number as a list of one item, which the op repeats to the stated length.

    torch.ops takes a bare number for `int[2]`, but none for `SymInt[2]` or `bool[2]`,
    and no symbolic one at all.
    """
    if isinstance(value, (list, tuple)):
        return value
    return [value] if isinstance(value, _NUMBERS) else value


def with_dtypes(result: Any, *places: int) -> Any:
    """torch.ops gives a ScalarType as its number. Several results need `places`."""
    if places:
        return tuple(with_dtypes(y) if i in places else y for i, y in enumerate(result))
    return result if result is None else getattr(torch, _DTYPES[result])


def call_overloaded(
    handle: dict[bool, Any],
    spellings: Sequence[Spelling],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    lists: Collection[int | str] = (),
) -> Any:
    """Lets torch pick among the declarations of a name, however each is spelt.

    At the positions and names in `lists`, a number can only stand for a list.
    """
    if lists:
        args = [listed(v) if at in lists else v for at, v in enumerate(args)]
        kwargs = {name: listed(v) if name in lists else v for name, v in kwargs.items()}
    if kwargs:
        readings = [_respelt(kwargs, *spelling) for spelling in spellings]
        kwargs = readings[0]
        if any(list(reading) != list(kwargs) for reading in readings):
            kwargs = next((r for r in readings if _fits(handle[True], args, r)), kwargs)
    result = handle[torch.compiler.is_dynamo_compiling()](*args, **kwargs)
    return tuple(result) if isinstance(result, list) else result


def _respelt(
    kwargs: dict[str, Any], renames: bool, outs: Sequence[str]
) -> dict[str, Any]:
    respelt = dict(kwargs)
    if renames and "input" in respelt and "self" not in respelt:
        respelt["self"] = respelt.pop("input")
    if outs and "out" in respelt:
        out = respelt["out"]
        if out is None:
            del respelt["out"]
        elif isinstance(out, tuple | list) and len(out) == len(outs) > 1:
            del respelt["out"]
            respelt.update(zip(outs, out, strict=True))
    return respelt


def _fits(packet: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs)
    except RuntimeError:
        return False
    return True
