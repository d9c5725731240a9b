"""Matches the arguments of a call with the parameters of a function or an op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

from opforge.frontend.values import LoweringError
from opforge.spec.diagnostics import count, nearest

_V = TypeVar("_V")


class Parameter(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def keyword_only(self) -> bool: ...


def bind(
    parameters: Sequence[Parameter],
    defaults: Mapping[str, _V],
    arguments: Sequence[_V],
    keywords: Mapping[str, _V],
) -> dict[str, _V]:
    """The value of each parameter, in the call's order. `self` is also `input`."""
    names = [parameter.name for parameter in parameters]
    positional = [p.name for p in parameters if not p.keyword_only]
    if len(arguments) > len(positional):
        taken = count(len(positional), "positional argument")
        raise LoweringError(
            f"too many arguments: it takes {taken}, not {len(arguments)}"
        )
    given = dict(zip(positional, arguments, strict=False))
    for word, value in keywords.items():
        name = "self" if word == "input" and word not in names else word
        if name not in names:
            raise LoweringError(f"there is no argument '{word}'{nearest(word, names)}")
        if name in given:
            raise LoweringError(f"'{word}' is given twice")
        given[name] = value
    for name in (name for name in names if name not in given):
        if name not in defaults:
            raise LoweringError(f"the argument '{name}' is missing")
        given[name] = defaults[name]
    return given
