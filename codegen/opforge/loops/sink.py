"""Prepares a body to run in a loop of its own, with what is invariant ahead of that."""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.ir.naming import describe
from opforge.opt.slicing import split_invariant


def split_with_tests(
    body: ir.Block, index: ir.Var
) -> tuple[list[ir.Statement], list[ir.Statement]]:
    """As `split_invariant`, but the test of a branch may go ahead without the branch.

    g++ leaves the comparisons of vectors in the loop.
    """
    named = ir.Builder()
    for each in body.statements:
        if isinstance(each, ir.If):
            test = named.bind(each.condition, describe(each.condition))
            each = replace(each, condition=test)
        named.emit(each)
    return split_invariant(ir.Block.of(*named.statements), index)
