"""Loop fission: each of several copies of a loop keeps some of its stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from opforge import ir


def filter_stores(
    statements: Iterable[ir.Statement], keep: Callable[[ir.Store], bool]
) -> tuple[ir.Statement, ...]:
    block = ir.Block.of(*statements)
    return ir.rewrite_each(ir.Store, block, lambda s: [s] if keep(s) else []).statements
