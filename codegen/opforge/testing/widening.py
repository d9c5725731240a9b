"""Lets the tester compute with 8-bit floats and u32, for which torch has few ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opforge.spec.dtypes import UNGROUPED
from opforge.testing.op_under_test import Typing
from opforge.testing.tensors import leaves, mapped, torch_dtype

_WIDER = {
    torch_dtype(dtype): torch.float32 if dtype.is_float else torch.int64
    for dtype in UNGROUPED
}
# How torch says that it has no kernel for a dtype, or no rule to promote it by.
_MISSING = ("not implemented for", "Promotion for")


def widening(typing: Typing) -> AbstractContextManager[object]:
    declared = (dtype for each in typing.variants for dtype in each.declared.values())
    is_plain = {*typing.dtypes, *declared}.isdisjoint(UNGROUPED)
    return nullcontext() if is_plain else _Widening()


class _Widening(TorchFunctionMode):
    """Where torch refuses a dtype, it runs the function in a wider one, and rounds.

    An op of the library, and autograd through it, get no such help.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        given: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            return function(*given, **keywords or {})
        except RuntimeError as error:
            module = getattr(function, "__module__", None) or ""
            is_tested = module.startswith(("torch._ops", "torch.autograd"))
            if is_tested or not any(words in str(error) for words in _MISSING):
                raise
        return _in_wider(function, list(given), dict(keywords or {}))


def _in_wider(
    function: Callable[..., Any], given: list[Any], keywords: dict[str, Any]
) -> Any:
    dtypes = {x.dtype for x in leaves([given, keywords])} | {keywords.get("dtype")}
    wide, named = mapped(
        lambda x: x.to(_WIDER.get(x.dtype, x.dtype)), (given, keywords)
    )
    if named.get("dtype") in _WIDER:
        named["dtype"] = _WIDER[named["dtype"]]
    result = function(*wide, **named)
    is_copy = bool(wide) and isinstance(wide[0], Tensor) and wide[0] is not given[0]
    if is_copy and wide[0]._version:  # It was written in place.
        return given[0].copy_(wide[0])
    # An f32 among the arguments decides the result's dtype, but an i64 is an index.
    kept = dtypes & {torch.float32}
    own = {
        to: dtype for dtype, to in _WIDER.items() if dtype in dtypes and to not in kept
    }
    if isinstance(result, tuple) and hasattr(result, "indices"):
        values, indices = result
        return type(result)((values.to(own.get(values.dtype, values.dtype)), indices))
    return mapped(lambda x: x.to(own.get(x.dtype, x.dtype)), result)
