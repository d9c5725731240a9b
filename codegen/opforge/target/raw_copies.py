"""Spares a CPU the conversion to f32 and back of halves that are only copied."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loads, stores


def mark_raw_copies(version: ir.Version) -> ir.Version:
    statements = version.body.statements
    uses = Counter(ir.variables(*ir.all_expressions(version.body)))
    stored = Counter((s.value, s.buffer.element) for s in stores(*statements))
    raw = frozenset(
        load.var
        for load in loads(*statements)
        if load.var in version.vectors
        and uses[load.var] == stored[load.var, load.buffer.element]
    )
    return replace(version, raw=raw)
