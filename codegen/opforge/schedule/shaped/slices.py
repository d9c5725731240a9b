"""Copies code, so that another stage or another loop can compute the same values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from opforge.lang import ir
from opforge.schedule.prune import prune
from opforge.schedule.shaped.sites import Step


def clone(block: ir.Block, values: Mapping[ir.Var, ir.Expr]) -> ir.Block:
    """A copy with new variables of its own, and with `values` for some others."""
    new = {
        var: ir.Var(var.name, var.type)
        for statement in ir.walk(block)
        for var in ir.introduced(statement)
    }

    def renamed(s: ir.Statement) -> list[ir.Statement]:
        own = tuple(new[var] for var in ir.defined(s))
        match s:
            case ir.Let() | ir.Load():
                return [replace(s, var=own[0])]
            case ir.If():
                return [replace(s, results=own)]
            case ir.Loop():
                return [replace(s, carried=own)]
            case ir.For():
                return [replace(s, index=new[s.index], carried=own)]
        return [s]

    return ir.rewrite(ir.substitute(block, {**values, **new}), renamed)


def without(
    statements: Iterable[ir.Statement], *kinds: type
) -> tuple[ir.Statement, ...]:
    block = ir.Block(tuple(statements))
    return ir.rewrite(block, lambda s: [] if isinstance(s, kinds) else [s]).statements


def computing(
    steps: Sequence[Step], results: Sequence[ir.Expr], indices: Mapping[ir.Var, ir.Expr]
) -> ir.Block:
    """The code that yields `results` for given indices, inside the first of `steps`.

    The results must depend on no load. Expressions are total, so the code may run
    whatever the conditions on the way.
    """
    before = (statement for step in steps[1:] for statement in step.before)
    block = ir.Block(without(before, ir.Store, ir.Check), tuple(results))
    return clone(prune(block), indices)
