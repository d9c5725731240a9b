"""Follows the edges of a directed graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

_Node = TypeVar("_Node")


def reachable(start: _Node, successors: Mapping[_Node, Sequence[_Node]]) -> list[_Node]:
    """`start` and all that it leads to, depth first."""
    seen: dict[_Node, None] = {}
    pending = [start]
    while pending:
        if (node := pending.pop()) not in seen:
            seen[node] = None
            pending += reversed(successors.get(node, ()))
    return list(seen)
