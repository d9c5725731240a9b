"""Checks that the iterations of `for t in scan(L)` may be regrouped."""

from __future__ import annotations

import ast

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.analysis.recurrences import Elements, NotAssociative, find_recurrences
from opforge.frontend import syntax
from opforge.frontend.scalar import lists
from opforge.frontend.syntax import Code
from opforge.frontend.values import LoweringError
from opforge.spec.diagnostics import Diagnostic

_ADVICE = "use range(), which runs in order"
_FORMS = "sums, products, max, min, logaddexp and 'h = a * h + b'"


def refuse_jumps(node: ast.For) -> None:
    if syntax.leaves_early(node):
        raise LoweringError(f"a scan takes no 'break' or 'return'; {_ADVICE}")


def check(code: Code, node: ast.For, loop: ir.For) -> None:
    """The error points at the first update of the value that is in the way."""
    try:
        find_recurrences(loop)
    except NotAssociative as error:
        state = error.state
        if isinstance(state, Elements):
            spans = [s.span for s in stores(loop) if s.buffer.root is state.buffer]
        else:
            spans = [code.span(target) for target in _targets(node, state.name)]
        raise Diagnostic(
            next(filter(None, spans), code.span(node.iter)),
            f"a scan cannot carry '{state.name}', since {error}. "
            f"It takes {_FORMS}; otherwise {_ADVICE}",
        ) from None


def _targets(loop: ast.For, name: str) -> list[ast.expr]:
    found = (
        node
        for node in syntax.walk(loop.body)
        if isinstance(node, ast.Name | ast.Subscript)
        and isinstance(node.ctx, ast.Store)
    )
    return [node for node in found if ast.unparse(lists.root_and_path(node)[0]) == name]
