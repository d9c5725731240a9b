"""Copies and divides code, so that another stage or loop can compute its values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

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
    [copy] = ir.find(ir.Stage, *clone(ir.Block.of(stage)).statements)
    own = dict(zip(ir.definitions(stage), ir.definitions(copy), strict=True))

    def follow(store: ir.Store) -> list[ir.Statement]:
        collides = frozenset(own.get(index, index) for index in store.collides)
        return [replace(store, collides=collides) if collides else store]

    return replace(copy, body=ir.rewrite_each(ir.Store, copy.body, follow))


def slice_steps(
    steps: Sequence[Step], values: Iterable[ir.Expr], *, keeps_checks: bool = False
) -> list[Step]:
    """A path that passes only the statements that some values are computed from.

    Only those are visited, so that slicing for each of many stores stays linear. With
    `keeps_checks`, it also has the checks, and what its own loops and branches read.
    """
    definitions, failing = _index(steps[0].statement)
    around = {step.statement for step in steps}
    kept, pending = set[ir.Statement](), ir.variables(*values)
    for step in steps[1:] if keeps_checks else ():
        kept |= (checks := failing.intersection(step.before))
        pending += (var for check in checks for var in ir.free_variables(check))
        pending += ir.variables(*ir.expressions(step.statement))
    while pending:
        source = definitions.get(pending.pop())
        if source and source not in kept and source not in around:
            kept.add(source)
            pending += ir.free_variables(source)
    return [
        replace(step, before=tuple(filter(kept.__contains__, step.before)))
        for step in steps
    ]


@lru_cache(maxsize=4)
def _index(code: ir.Statement) -> tuple[dict[ir.Var, ir.Statement], set[ir.Statement]]:
    """Where each variable is defined, and the statements with effects but stores."""
    effects = {
        statement
        for statement in ir.within(code)
        for inner in ir.within(statement)
        if isinstance(inner, ir.Effect) and not isinstance(inner, ir.Store)
    }
    return ir.definitions(code), effects


def slice_values(
    steps: Sequence[Step], results: Sequence[ir.Expr], indices: Mapping[ir.Var, ir.Expr]
) -> ir.Block:
    """The code that yields `results` for given indices, inside the first of `steps`.

    The results must depend on no load. Expressions are total, so the code may run
    whatever the conditions on the way.
    """
    before = (s for step in slice_steps(steps, results)[1:] for s in step.before)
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
