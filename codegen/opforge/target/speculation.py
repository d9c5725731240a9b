"""Finds the CUDA forms that may first try the chain rule without its guards.

A strong zero costs two comparisons and a select, which slows a light backward by a
fifth. But it changes only a product that would be NaN, and that NaN would reach a
store. So a point runs with plain arithmetic, and runs again with the guards if it has
stored a NaN. See Note [Strong zeros].
"""

from __future__ import annotations

from collections.abc import Collection

from opforge import ir
from opforge.analysis.accesses import loads, stores
from opforge.analysis.cost import block_cost
from opforge.ir.strong_zeros import STRONG
from opforge.target.vectorize import Form

# Past this, the guards are too small a share to be worth compiling the body twice.
_MAX_COST = 200


def can_speculate(form: Form, private: Collection[ir.Buffer]) -> bool:
    """Whether it has guards, and running a point twice is the same as once.

    A point fills its rows of the `private` tensors before it reads them.
    """
    body = form.body
    if not any(
        isinstance(s, ir.For) and s.order is ir.Order.LANES for s in ir.walk(body)
    ):
        return False  # This form is the fallback, and is not tuned.
    calls = ir.subexpressions(*ir.all_expressions(body))
    if not any(map(is_guarded, calls)) or block_cost(body, passes=1) > _MAX_COST:
        return False
    read = {load.buffer.root for load in loads(*body.statements)}.difference(private)
    return not any(
        store.combine or store.buffer.root in read for store in stores(*body.statements)
    )


def is_guarded(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Call) and expr.builtin in STRONG.values()
