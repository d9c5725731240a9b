"""Calls, in code of either kind: which parameter takes which argument, and how deep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from opforge.frontend import syntax
from opforge.frontend.values import Closure, LoweringError
from opforge.spec import limits
from opforge.spec.diagnostics import count, nearest

_V = TypeVar("_V")
_RECURSION = "calls itself; the language has no recursion"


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


def bind_function(
    function: Closure[Any],
    defaults: Mapping[str, _V],
    arguments: Sequence[_V],
    keywords: Mapping[str, _V],
) -> dict[str, _V]:
    node, parameters = function.node, syntax.parameters(function.node)
    if node.args.vararg or node.args.kwarg or node.decorator_list:
        message = "a function takes no decorators, *args or **kwargs"
        raise function.code.error(node, message)
    if len({parameter.name for parameter in parameters}) < len(parameters):
        raise function.code.error(node, "two parameters have the same name")
    try:
        return bind(parameters, defaults, arguments, keywords)
    except LoweringError as error:
        raise LoweringError(f"{node.name}(): {error}") from None


def push(
    stack: tuple[object, ...], callee: object, name: str, problem: str = _RECURSION
) -> tuple[object, ...]:
    """What is being inlined, outermost first, once this callee has been entered."""
    if callee in stack:
        raise LoweringError(f"'{name}' {problem}")
    limits.check_call_depth(len(stack))
    return (*stack, callee)
