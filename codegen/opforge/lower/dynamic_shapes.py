"""Sizes that depend on data.

Note [Sizes that depend on data]
  - A `Load` outside any stage is a *fetch*: the host waits for an integer that a stage
    has left in a 0-d tensor. All that follows from it is then host code like any other.
  - The shape function runs before any stage. It leaves out what depends on a fetch, and
    gives a result an `UNKNOWN` length, which is a new symbol when tracing.
  - So from the first fetch on, the host does its own checks and declarations.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.dataflow import split_dependent
from opforge.graphs import reachable
from opforge.spec.diagnostics import Diagnostic
from opforge.spec.dtypes import DType


def behind_sizes(body: ir.Block) -> set[ir.Var]:
    """The integers from which the sizes of new tensors follow by arithmetic alone.

    Fetching these, and not the sizes, lets the host bound its grids by them too.
    """
    lets = {s.var: s.value for s in body.statements if isinstance(s, ir.Let)}
    _, reading = split_dependent(body.statements, lambda s: ir.contains(ir.Access, s))
    data = {var for statement in reading for var in ir.defined(statement)}

    def parts(var: ir.Var) -> set[ir.Var]:
        own = data.intersection(ir.variables(lets[var])) if var in lets else set()
        return own if all(part.type is DType.i64 for part in own) else set()

    sizes = (size for s in ir.find(ir.Declare, *reading) for size in s.sizes)
    reached = reachable(data.intersection(ir.variables(*sizes)), parts)
    return {var for var in reached if not parts(var)}


def drop_fetches(host: ir.Block) -> ir.Block:
    """What can run before any stage has, of host code that has none."""
    early, late = split_dependent(host.statements, lambda s: isinstance(s, ir.Load))
    data = {var for statement in late for var in ir.defined(statement)}
    unknown: dict[ir.Expr, ir.Expr] = {}

    def stand_in(size: ir.Expr, role: ir.Role) -> ir.Expr:
        if data.isdisjoint(ir.variables(size)):
            return size
        new = ir.Read(len(unknown), "length", DType.i64, ir.Field.UNKNOWN)
        return unknown.setdefault(size, new) if role is ir.Role.RESULT else ir.ZERO

    kept: list[ir.Statement] = []
    for each in host.statements:
        if isinstance(each, ir.Declare):
            if data.intersection(ir.variables(*ir.expressions(each.places))):
                raise misplaced(each)
            sizes = tuple(stand_in(size, each.buffer.role) for size in each.sizes)
            kept.append(replace(each, sizes=sizes))
        elif each in early:
            kept.append(each)
    return ir.Block.of(*kept)


def misplaced(declared: ir.Declare) -> Diagnostic:
    assert declared.span
    message = f"'@' places an axis of '{declared.buffer.name}' by a tensor's values"
    message += ", but only its length may depend on them"
    return Diagnostic(declared.span, message)


def unknown_results(shapes: ir.Block) -> list[ir.Declare]:
    def is_unknown(size: ir.Expr) -> bool:
        return isinstance(size, ir.Read) and size.field is ir.Field.UNKNOWN

    declared = ir.find(ir.Declare, *shapes.statements)
    return [each for each in declared if any(map(is_unknown, each.sizes))]


def refuse_in_place(shapes: ir.Block) -> None:
    for declared in unknown_results(shapes):
        assert declared.span
        message = f"the shape of '{declared.buffer.name}' depends on a tensor's values"
        raise Diagnostic(declared.span, f"{message}, so the op has no in-place form")


class LateCheck(ir.Check):
    """A check on the host that is not in the shape function, as a pass added it."""


def drop_shape_checks(body: ir.Block) -> ir.Block:
    """Drops what the shape function has done: all that is ahead of the first fetch."""
    whole = body.statements
    first = next((n for n, s in enumerate(whole) if type(s) is ir.Load), len(whole))
    return ir.Block(_drop_checks(ir.Block(whole[:first])).statements + whole[first:])


def _drop_checks(body: ir.Block) -> ir.Block:
    statements = (
        s if isinstance(s, ir.Stage) else ir.map_blocks(s, _drop_checks)
        for s in body.statements
        if type(s) is not ir.Check
        and not (isinstance(s, ir.Declare) and s.buffer.slot >= 0)
    )
    return ir.Block(tuple(statements), body.yields)
