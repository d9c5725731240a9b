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
from opforge.ir.index_math import ZERO
from opforge.spec.diagnostics import Diagnostic
from opforge.spec.dtypes import DType


def behind_sizes(body: ir.Block) -> set[ir.Var]:
    """The integers from which the sizes of new tensors follow by arithmetic alone.

    Fetching these, and not the sizes, lets the host bound its grids by them too.
    """
    lets = {s.var: s.value for s in body.statements if isinstance(s, ir.Let)}
    data: set[ir.Var] = set()
    for statement in body.statements:
        is_read = any(isinstance(s, ir.Access) for s in ir.within(statement))
        if is_read or _depends(statement, data):
            data.update(ir.defined(statement))

    found: set[ir.Var] = set()
    declared = (s for s in body.statements if isinstance(s, ir.Declare))
    reached = {var for s in declared for var in ir.variables(*s.sizes)} & data
    pending = list(reached)
    while pending:
        var = pending.pop()
        parts = set(ir.variables(lets[var])) & data if var in lets else set()
        if parts and all(part.type is DType.i64 for part in parts):
            pending += parts - reached
            reached |= parts
        else:
            found.add(var)
    return found


def drop_fetches(host: ir.Block) -> ir.Block:
    """What can run before any stage has, of host code that has none."""
    data: set[ir.Var] = set()
    unknown: dict[ir.Expr, ir.Expr] = {}

    def stand_in(size: ir.Expr, role: ir.Role) -> ir.Expr:
        if data.isdisjoint(ir.variables(size)):
            return size
        if role is not ir.Role.RESULT:
            return ZERO
        new = ir.Read(len(unknown), "length", DType.i64, ir.Field.UNKNOWN)
        return unknown.setdefault(size, new)

    kept: list[ir.Statement] = []
    for statement in host.statements:
        if isinstance(statement, ir.Declare):
            if data.intersection(ir.variables(*filter(None, statement.places))):
                raise misplaced(statement)
            sizes = (stand_in(size, statement.buffer.role) for size in statement.sizes)
            kept.append(replace(statement, sizes=tuple(sizes)))
        elif isinstance(statement, ir.Load) or _depends(statement, data):
            data.update(ir.defined(statement))
        else:
            kept.append(statement)
    return ir.Block(tuple(kept))


def misplaced(declared: ir.Declare) -> Diagnostic:
    assert declared.span
    message = f"'@' places an axis of '{declared.buffer.name}' by a tensor's values"
    return Diagnostic(
        declared.span, f"{message}, but only its length may depend on them"
    )


def unknown_results(shapes: ir.Block) -> list[ir.Declare]:
    return [
        declared
        for declared in shapes.statements
        if isinstance(declared, ir.Declare)
        and any(
            isinstance(size, ir.Read) and size.field is ir.Field.UNKNOWN
            for size in declared.sizes
        )
    ]


def refuse_in_place(shapes: ir.Block) -> None:
    for declared in unknown_results(shapes):
        assert declared.span
        message = f"the shape of '{declared.buffer.name}' depends on a tensor's values"
        raise Diagnostic(declared.span, f"{message}, so the op has no in-place form")


def drop_shape_checks(body: ir.Block) -> ir.Block:
    """Drops what the shape function has done: all that is ahead of the first fetch."""
    whole = body.statements
    first = next(
        (at for at, s in enumerate(whole) if isinstance(s, ir.Load)), len(whole)
    )
    return ir.Block(_drop_checks(ir.Block(whole[:first])).statements + whole[first:])


def _drop_checks(body: ir.Block) -> ir.Block:
    statements = (
        s if isinstance(s, ir.Stage) else ir.map_blocks(s, _drop_checks)
        for s in body.statements
        if not isinstance(s, ir.Check)
        and not (isinstance(s, ir.Declare) and s.buffer.slot >= 0)
    )
    return ir.Block(tuple(statements), body.yields)


def _depends(statement: ir.Statement, data: set[ir.Var]) -> bool:
    return bool(data) and not data.isdisjoint(ir.free_variables(ir.Block((statement,))))
