"""Finds the buffers that accumulate in memory, where a half needs a float32 copy."""

from __future__ import annotations

from itertools import combinations

from opforge import ir
from opforge.analysis.accesses import Site, sites, stores
from opforge.analysis.dependence import are_alternatives, never_meet
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir.plans import widened_by
from opforge.spec.dtypes import DType


def accumulated_in_memory(
    body: ir.Block, sizes: frozenset[ir.Var]
) -> frozenset[ir.Buffer]:
    ints = SymbolicInts.of(body, sizes, wraps=True)
    roots = {store.buffer.root for store in stores(*body.statements) if store.combine}
    narrow = (root for root in roots if root.type is DType.f32)
    return frozenset(r for r in narrow if not never_meet(ints, _updates(body, r)))


def is_updated_once(body: ir.Block, root: ir.Buffer) -> bool:
    """Whether the schedules that sum an element's terms apart have left one update.

    A stage that makes its own copy rounds once, and so counts as one.
    """
    updates = _updates(body, root)
    own = (u.access for u in updates if not any(map(widened_by, u.around)))
    return not (
        any(isinstance(s, ir.For | ir.Loop) for site in updates for s in site.around)
        or any(store.collides or store.is_atomic for store in stores(*own))
    ) and all(are_alternatives(*pair) for pair in combinations(updates, 2))


def _updates(body: ir.Block, root: ir.Buffer) -> list[Site]:
    own = (site for site in sites(*body.statements) if site.access.buffer.root is root)
    return [s for s in own if isinstance(s.access, ir.Store) and s.access.combine]
