"""Compares code by its structure, apart from its variables' names, types and constants.

`y: f32 = x * 0.5` and `z: f64 = x * 0.25` have one outline. Their leaves then pair up,
`y` with `z` and `0.5` with `0.25`, and the caller decides which differences it allows.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from opforge import ir
from opforge.ir import plans
from opforge.ir.lanes import Varying

Leaf: TypeAlias = (
    ir.Var | ir.Const | ir.Undefined | ir.Read | ir.Cast | ir.Buffer | ir.Invoke
)

# What an outline leaves open about each kind of leaf.
_OPEN: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((ir.Var, ir.Undefined, ir.Read), ("type",)),
    ir.Const: ("value", "type"),
    ir.Cast: ("to",),
    ir.Buffer: ("element", "type"),
    ir.Invoke: ("dtype",),
}
_MODULES = (ir.Var.__module__, ir.Let.__module__, plans.__name__)


class Structure(NamedTuple):
    outline: list[object]
    leaves: list[Leaf]
    details: list[tuple[str, ...]]
    """What the outline leaves open about each leaf, as text so that -0.0 is not 0.0."""


def structure(code: object, ignored: Collection[str] = ()) -> Structure:
    """Of a node or a plan, without the fields that `ignored` names."""
    outline: list[object] = []
    leaves: list[Leaf] = []
    numbers: dict[object, int] = {}
    sets: list[Any] = []
    pending: list[Any] = [code]
    while pending:
        part = pending.pop()
        kind: Any = type(part)
        outline.append(kind)
        if kind is ir.Var or kind is ir.Buffer:
            if part in numbers:
                outline.append(numbers[part])
                continue
            numbers[part] = len(numbers)
        if kind in _OPEN:
            leaves.append(part)
        elif kind is ir.Call or (kind is ir.For and part.combine):
            # Arithmetic on floats is other code than that on integers or bools.
            typed = part.operands[-1:] if kind is ir.Call else part.carried
            outline += [(each.type.is_float, each.type.is_int) for each in typed]

        if (names := _fields(kind)) is not None:
            pending += [getattr(part, name) for name in names if name not in ignored]
        elif kind is tuple or kind is dict:
            outline.append(len(part))
            pending += part.items() if kind is dict else part
        elif isinstance(part, frozenset | Varying):
            sets.append(part.variables if isinstance(part, Varying) else part)
        else:
            outline.append(part)
    outline += [{numbers[each] for each in own if each in numbers} for own in sets]
    details = [tuple(str(getattr(x, n)) for n in _OPEN[type(x)]) for x in leaves]
    return Structure(outline, leaves, details)


@cache
def _fields(kind: type) -> list[str] | None:
    """Those that belong to a node's outline. None for what is not a node."""
    modules = {base.__module__ for base in kind.__mro__}
    if not is_dataclass(kind) or modules.isdisjoint(_MODULES):
        return None
    skipped = ("span", "remarks", *_OPEN.get(kind, ()))
    return (
        []
        if kind is ir.Var
        else [f.name for f in fields(kind) if f.name not in skipped]
    )
