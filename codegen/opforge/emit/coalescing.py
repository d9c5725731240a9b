"""Lets successive values of one of the author's variables share a C++ variable.

The IR assigns each variable once, so an unrolled `total = total * x + c` would be
printed as `total_2`, `total_3` and so on. Compilers make the same code of either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opforge import ir


def reassignments(
    block: ir.Block, carried: Sequence[ir.Var], type_of: Callable[[ir.Var], str]
) -> dict[ir.Var, ir.Var]:
    """For a variable, an earlier one of its name and type that is read no more.

    That is one of the block's own, or one that the loop around the block carries.
    """
    found: dict[ir.Var, ir.Var] = {}
    defined = [*carried, *(var for s in block.statements for var in ir.defined(s))]
    if len({var.name for var in defined}) == len(defined):
        return found
    parts = [*map(ir.Block.of, block.statements), ir.Block(yields=block.yields)]
    reads = [ir.variables(*ir.all_expressions(part)) for part in parts]
    last_read = {var: at for at, own in enumerate(reads) for var in own}
    latest = {(var.name, type_of(var)): var for var in carried}
    for at, each in enumerate(block.statements):
        if not isinstance(each, ir.Let | ir.If | ir.Loop | ir.For):
            continue
        for var in ir.defined(each):
            kind = var.name, type_of(var)
            earlier, latest[kind] = latest.get(kind), var
            if not earlier or last_read.get(earlier, 0) > at or isinstance(each, ir.If):
                continue
            # A loop may take over what it starts from, unless it reads that again.
            if isinstance(each, ir.Let) or (
                ir.incoming(each, var)[0] is earlier and reads[at].count(earlier) == 1
            ):
                found[var] = earlier
    return found


def yielded_in_place(
    side: ir.Block, results: Sequence[ir.Var], type_of: Callable[[ir.Var], str]
) -> dict[ir.Var, ir.Var]:
    """For a `Let` that a side of a branch yields, the result that it is assigned to."""
    own = {each.var for each in side.statements if isinstance(each, ir.Let)}
    return {
        value: result
        for value, result in zip(side.yields, results, strict=False)
        if isinstance(value, ir.Var) and value in own
        if type_of(value) == type_of(result)
    }
