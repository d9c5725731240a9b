"""Copies and divides code, so that another stage or loop can compute its values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Step, accesses, can_fail, stored_buffers
from opforge.analysis.dataflow import split_dependent
from opforge.opt.dce import eliminate_dead_code


def clone(block: ir.Block, values: Mapping[ir.Var, ir.Expr] = {}) -> ir.Block:
    """A copy with new variables of its own, and with `values` for some others."""
    new = {var: ir.Var(var.name, var.type) for var in ir.definitions(*block.statements)}
    renamed = ir.substitute(block, {**values, **new})
    return ir.rewrite(renamed, lambda s: [ir.map_definitions(s, new.__getitem__)])


def clone_stage(stage: ir.Stage) -> ir.Stage:
    """Its schedule must name no index."""
    own = {index: replace(index) for index in stage.indices}
    return replace(stage, indices=tuple(own.values()), body=clone(stage.body, own))


def slice_values(
    steps: Sequence[Step], results: Sequence[ir.Expr], indices: Mapping[ir.Var, ir.Expr]
) -> ir.Block:
    """The code that yields `results` for given indices, inside the first of `steps`.

    The results must depend on no load. Expressions are total, so the code may run
    whatever the conditions on the way.
    """
    before = (statement for step in steps[1:] for statement in step.before)
    block = ir.Block(ir.without(ir.Store | ir.Check, *before), tuple(results))
    return clone(eliminate_dead_code(block), indices)


def split_invariant(
    body: ir.Block, *indices: ir.Var
) -> tuple[list[ir.Statement], list[ir.Statement]]:
    """The statements that can run once for all values of some indices, and the rest."""
    written = stored_buffers(*body.statements)

    def is_ordered(statement: ir.Statement) -> bool:
        return any(access.buffer.root in written for access in accesses(statement))

    _, rest = split_dependent(body.statements, is_ordered, indices)
    # What follows a check may rest on it.
    first = next((body.statements.index(s) for s in rest if can_fail(s)), None)
    guarded = set(body.statements[first:] if first is not None else ())
    return split_dependent(
        body.statements,
        lambda s: is_ordered(s) or (s in guarded and not isinstance(s, ir.Let)),
        indices,
    )
