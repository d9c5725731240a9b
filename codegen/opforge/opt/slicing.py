"""Copies and divides code, so that another stage or loop can compute its values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Step, stores
from opforge.opt.dce import eliminate_dead_code


def clone(block: ir.Block, values: Mapping[ir.Var, ir.Expr]) -> ir.Block:
    """A copy with new variables of its own, and with `values` for some others."""
    new: dict[ir.Var, ir.Var] = {}
    own = _introduced(block)
    for var in sorted(own, key=lambda var: var.repeats is not None):
        new[var] = ir.Var(var.name, var.type, var.repeats and new.get(var.repeats))
    return _rename(block, new, values)


def repeat(block: ir.Block) -> ir.Block:
    """A copy with new variables, which computes the same values in another scope."""
    own = _introduced(block)
    return _rename(block, {v: replace(v, repeats=v.repeats or v) for v in own}, {})


def _introduced(block: ir.Block) -> list[ir.Var]:
    return [var for statement in ir.walk(block) for var in ir.introduced(statement)]


def _rename(
    block: ir.Block, new: Mapping[ir.Var, ir.Var], values: Mapping[ir.Var, ir.Expr]
) -> ir.Block:
    def renamed(s: ir.Statement) -> list[ir.Statement]:
        own = tuple(new[var] for var in ir.defined(s))
        match s:
            case ir.Let() | ir.Load():
                return [replace(s, var=own[0])]
            case ir.If() | ir.Invoke():
                return [replace(s, results=own)]
            case ir.Loop():
                return [replace(s, carried=own)]
            case ir.For():
                return [replace(s, index=new[s.index], carried=own)]
            case ir.Stage():
                return [replace(s, indices=tuple(new[index] for index in s.indices))]
        return [s]

    return ir.rewrite(ir.substitute(block, {**values, **new}), renamed)


def without(
    statements: Iterable[ir.Statement], *kinds: type
) -> tuple[ir.Statement, ...]:
    block = ir.Block(tuple(statements))
    return ir.rewrite(block, lambda s: [] if isinstance(s, kinds) else [s]).statements


def slice_values(
    steps: Sequence[Step], results: Sequence[ir.Expr], indices: Mapping[ir.Var, ir.Expr]
) -> ir.Block:
    """The code that yields `results` for given indices, inside the first of `steps`.

    The results must depend on no load. Expressions are total, so the code may run
    whatever the conditions on the way.
    """
    before = (statement for step in steps[1:] for statement in step.before)
    block = ir.Block(without(before, ir.Store, ir.Check), tuple(results))
    return clone(eliminate_dead_code(block), indices)


def split_invariant(
    body: ir.Block, *indices: ir.Var
) -> tuple[tuple[ir.Statement, ...], tuple[ir.Statement, ...]]:
    """The statements that can run once for all values of some indices, and the rest."""
    written = {store.buffer.root for store in stores(*body.statements)}
    inside = set(indices)
    ahead: list[ir.Statement] = []
    rest: list[ir.Statement] = []
    is_guarded = False
    for statement in body.statements:
        inner = list(ir.within(statement))
        stays = (
            not inside.isdisjoint(ir.free_variables(ir.Block((statement,))))
            or any(isinstance(s, ir.Access) and s.buffer.root in written for s in inner)
            or (is_guarded and not isinstance(statement, ir.Let))
        )
        (rest if stays else ahead).append(statement)
        if stays:
            inside.update(ir.defined(statement))
            # What follows a check may rest on it.
            is_guarded |= any(isinstance(s, ir.Check) for s in inner)
    return tuple(ahead), tuple(rest)
