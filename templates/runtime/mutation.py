"""Keeps writes in place under torch.compile.

See Note [Writes in traced programs] in torch/writes.cpp.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .names import overload_named

Rule = Callable[[Any, Any, Any, Any, Any], Any]
"""Takes a mode, an overload, the types of the subclasses, and the call's arguments."""


def keep_in_place(forms: dict[str, str]) -> None:
    """Has each form traced as its writer. The values say which kind it has."""
    for qualified, kind in forms.items():
        register(qualified, FunctionalTensorMode, as_writer(qualified, kind))


def register(qualified: str, mode: type, rule: Rule) -> None:
    with suppress(RuntimeError):  # A reloaded package has its rules already.
        torch.library.register_torch_dispatch(qualified, mode, rule)


def as_writer(qualified: str, kind: str) -> Rule:
    space, _, local = qualified.partition("::")
    name, dot, overload = local.partition(".")
    name = name[:-1] if kind == "inplace" else name
    private = f"{space}::_opforge_{kind}_{name}{dot}{overload}"

    def trace(mode: Any, form: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # Other runtimes can take the functional op, which an in-place form has.
        if kind == "inplace" and (mode.export or torch.compiler.is_exporting()):
            return mode.__torch_dispatch__(form, types, args, kwargs)
        writer = overload_named(private)
        names = [each.name for each in form._schema.arguments]
        own = [each.name for each in writer._schema.arguments]
        renamed = {own[names.index(name)]: value for name, value in kwargs.items()}
        results = mode.__torch_dispatch__(writer, types, args, renamed)
        if results is NotImplemented:  # A subclass goes first.
            return results
        return _returned(form, dict(zip(names, args, strict=False)) | kwargs, results)

    return trace


def _returned(form: Any, given: dict[str, Any], results: Any) -> Any:
    """The writer's results, among the written arguments that the form returns."""
    fresh = iter(results if isinstance(results, (tuple, list)) else [results])
    marked = {
        frozenset(each.alias_info.before_set): given.get(each.name)
        for each in form._schema.arguments
        if each.alias_info
    }
    every = [
        marked[frozenset(r.alias_info.before_set)] if r.alias_info else next(fresh)
        for r in form._schema.returns
    ]
    return tuple(every) if len(every) > 1 else next(iter(every), None)
