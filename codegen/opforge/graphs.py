"""Follows the edges of a directed graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, KeysView
from typing import TypeVar

_Node = TypeVar("_Node")


def reachable(
    roots: Iterable[_Node], successors: Callable[[_Node], Iterable[_Node] | None]
) -> KeysView[_Node]:
    """The roots and all that they lead to, as a set in depth-first order."""
    found: dict[_Node, None] = {}
    pending = list(roots)[::-1]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += list(successors(node) or ())[::-1]
    return found.keys()
