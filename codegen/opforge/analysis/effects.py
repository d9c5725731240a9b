"""The buffers that statements read and write. A subview counts as its root."""

from __future__ import annotations

from opforge import ir


def stored_buffers(*statements: ir.Statement) -> set[ir.Buffer]:
    return {s.buffer.root for s in ir.within(*statements) if isinstance(s, ir.Store)}


def loaded_buffers(*statements: ir.Statement) -> set[ir.Buffer]:
    return {s.buffer.root for s in ir.within(*statements) if isinstance(s, ir.Load)}
