"""Finds the buffers that accumulate in memory, where a half needs a float32 copy."""

from __future__ import annotations

from itertools import combinations

from opforge import ir
from opforge.analysis.accesses import Site, sites, stores
from opforge.analysis.dependence import are_alternatives, never_meet
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.spec.dtypes import DType


def accumulated_in_memory(
    body: ir.Block, sizes: frozenset[ir.Var]
) -> frozenset[ir.Buffer]:
    ints = SymbolicInts.of(body, sizes, wraps=True)
    adding = [
        site
        for site in sites(*body.statements)
        if isinstance(site.access, ir.Store) and site.access.combine
    ]
    roots = {store.buffer.root for store in stores(*body.statements) if store.combine}
    return frozenset(
        root
        for root in roots
        if root.type is DType.f32
        and not never_meet(ints, [s for s in adding if s.access.buffer.root is root])
    )


def is_updated_once(body: ir.Block, root: ir.Buffer) -> bool:
    """Whether the schedules that sum an element's terms apart have left one update."""
    adding: list[Site] = []
    for site in sites(*body.statements):
        store = site.access
        if isinstance(store, ir.Store) and store.combine and store.buffer.root is root:
            around = (step.statement for step in site.path)
            is_repeated = any(isinstance(s, ir.For | ir.Loop) for s in around)
            if is_repeated or store.collides or store.is_atomic:
                return False
            adding.append(site)
    return all(are_alternatives(*pair) for pair in combinations(adding, 2))
