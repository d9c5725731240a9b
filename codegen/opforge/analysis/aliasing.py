"""Alias analysis: which accesses to one buffer may reach the same element."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import ranges, sites
from opforge.analysis.dependence import never_meet, shared_indices
from opforge.analysis.symbolic_int import Algebra

MayAlias: TypeAlias = Callable[[ir.Access, ir.Access], bool]
"""Whether two accesses, or two executions of one, may reach the same element."""


def analyze_aliases(body: ir.Block, sizes: frozenset[ir.Var]) -> MayAlias:
    algebra = Algebra.of(body, sizes, wraps=True)
    found = {site.access: site for site in sites(body)}

    def may_alias(first: ir.Access, second: ir.Access) -> bool:
        a, b = found[first], found[second]
        if a is b:
            return not never_meet(algebra, [a])
        around = [step.statement for step in (*a.path, *b.path)]
        if any(isinstance(statement, ir.Loop) for statement in around):
            return True
        if shared_indices(algebra, a, b, filter(ranges, around)) is None:
            return False
        return not never_meet(algebra, [a, b])

    return may_alias
