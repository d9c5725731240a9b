"""Calls the forms over lists, and has them traced. See torch/foreach.cpp."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode

from . import mutation
from .calling import Spelling, call_overloaded
from .names import overload_named

Declaration = tuple[list[str], dict[str, bool], dict[str, Any]]
"""An overload's positional arguments, whether each of all is a tensor, and defaults."""


def call_foreach(
    handle: dict[bool, Any],
    spellings: Sequence[Spelling],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Collection[int | str],
    lists: Collection[int | str] = (),
) -> Any:
    """At the positions and names in `tensors`, the op takes lists of tensors."""
    given: dict[int | str, Any] = dict(enumerate(args))
    given.update(kwargs.items())
    places, lengths = [at for at in tensors if at in given], []
    for at in places:
        if given[at] is None:
            given[at] = []
        elif not isinstance(given[at], Tensor) and isinstance(given[at], Iterable):
            given[at] = list(given[at])
            lengths.append(len(given[at]))
    if not lengths:
        raise TypeError("a foreach function takes at least one list of tensors")
    for at in places:
        if isinstance(given[at], Tensor):
            given[at] = [given[at]] * max(lengths)
    args = [given[at] for at in range(len(args))]
    kwargs = {name: given[name] for name in kwargs}
    try:
        return call_overloaded(handle, spellings, args, kwargs, lists)
    except RuntimeError:
        # torch's own error would show every tensor, and not say which item is wrong.
        for place in (at for at in places if isinstance(given[at], list)):
            for index, item in enumerate(given[place]):
                if not isinstance(item, Tensor):
                    where = f"item {index} of argument {place!r}"
                    raise TypeError(f"{where} must be a tensor, not {item!r}") from None
        raise


def bind_foreach(
    declarations: Sequence[Declaration], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any], list[str]]:
    """For `call_foreach`, the call as the first overload that it fits would take it."""
    for positional, kinds, defaults in declarations:
        leading = dict(zip(positional, args, strict=False))
        given = {**defaults, **leading, **kwargs}
        is_bound = len({**leading, **kwargs}) == len(args) + len(kwargs)
        if is_bound and set(given) == set(kinds):
            fits = [_may_be(kinds[name], value) for name, value in given.items()]
            if all(fits):
                return [], given, [name for name in kinds if kinds[name]]
    raise TypeError("these arguments fit no overload of this foreach function")


def _may_be(is_tensor: bool, value: Any) -> bool:
    if value is None:
        return True
    if isinstance(value, (list, tuple)):
        return not value or isinstance(value[0], Tensor) == is_tensor
    has_items = isinstance(value, Iterable) and not isinstance(value, str)
    return (isinstance(value, Tensor) or has_items) == is_tensor


def trace_lists(forms: dict[str, tuple[str, str]]) -> None:
    """Each form has the name of its member's, and the kind of its writer, if any."""
    for qualified, (member, kind) in forms.items():
        whole = mutation.as_writer(qualified, kind) if kind else None
        rule = partial(_trace, member, whole)
        mutation.register(qualified, FunctionalTensorMode, rule)
        if not kind:
            mutation.register(qualified, FakeTensorMode, rule)


def _trace(
    member: str,
    whole: mutation.Rule | None,
    mode: Any,
    form: Any,
    types: Any,
    args: Any,
    kwargs: Any,
) -> Any:
    """A call stays one node if torch can trace that, and else has one for each member.

    It cannot for results on several devices or on none, or for lists of results beside
    written arguments.
    """
    schema = form._schema
    given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in schema.arguments if a.type == torch.ListType.ofTensors()]
    length = max(len(given[name]) for name in names)
    is_ragged = any(len(given[name]) not in (0, length) for name in names)
    members = [
        {name: given[name][at] if given[name] else None for name in names}
        for at in range(0 if is_ragged else length)
    ]
    is_functionalized = schema.is_mutable and isinstance(mode, FunctionalTensorMode)
    has_one_device = len({_device(each.values()) for each in members}) == 1
    if whole and length:
        return whole(mode, form, types, args, kwargs)
    if is_ragged or (has_one_device and not is_functionalized):
        return mode.__torch_dispatch__(form, types, args, kwargs)

    single, columns = overload_named(member), list[list[Tensor]]()
    with mode:
        calls = [single(**given | each) for each in members]
    returns = single._schema.returns
    for at in (at for at, each in enumerate(returns) if not each.alias_info):
        columns.append([call[at] if returns[1:] else call for call in calls])
    return tuple(columns) if columns[1:] else next(iter(columns), None)


def _device(tensors: Iterable[Tensor | None]) -> torch.device:
    """A 0-d tensor on the CPU goes with any others."""
    placed = (t for t in tensors if t is not None and t.device.type != "cpu")
    return next((tensor.device for tensor in placed), torch.device("cpu"))
