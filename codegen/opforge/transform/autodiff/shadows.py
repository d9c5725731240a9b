"""The tensors that hold the derivatives of other tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from opforge import ir
from opforge.transform.autodiff import rules

NO_SLOT = -1


def like(declared: ir.Declare, name: str, role: ir.Role) -> ir.Declare:
    """A tensor of that shape. A new one starts as zeros; a temporary is never half."""
    model = declared.buffer
    element = (
        model.type if role in (ir.Role.TEMPORARY, ir.Role.SCRATCH) else model.element
    )
    buffer = replace(model, name=name, role=role, element=element, slot=NO_SLOT)
    buffer = replace(buffer, is_read_only=role is ir.Role.ARGUMENT)
    if role is ir.Role.ARGUMENT:
        return replace(declared, buffer=buffer, sizes=(), start=None)
    return ir.Declare(buffer, buffer.shape, declared.places, rules.zero(buffer.type))


class Twins(dict[ir.Buffer, ir.Buffer]):
    """Given a twin for a whole tensor, makes those for its corners."""

    def __init__(self) -> None:
        self.declared: list[ir.Statement] = []

    def add(self, model: ir.Buffer, declared: ir.Declare) -> None:
        self[model] = declared.buffer
        self.declared.append(declared)

    def __missing__(self, corner: ir.Buffer) -> ir.Buffer:
        if not corner.base:
            raise KeyError(corner.name)
        whole = self[corner.base]
        part = replace(whole, shape=corner.shape, groups=corner.groups, base=whole)
        self.add(corner, ir.Declare(part, ()))
        return part


def as_temporary(buffer: ir.Buffer) -> ir.Buffer:
    """What was a result is only a step on the way to its derivative."""
    is_result = buffer.role is ir.Role.RESULT
    return replace(buffer, role=ir.Role.TEMPORARY) if is_result else buffer


def with_buffers(block: ir.Block, change: Callable[[ir.Buffer], ir.Buffer]) -> ir.Block:
    """Changes each tensor once, in the order in which they are met."""

    @cache
    def new(buffer: ir.Buffer) -> ir.Buffer:
        base = buffer.base and new(buffer.base)
        return change(buffer if base is buffer.base else replace(buffer, base=base))

    def changed(statement: ir.Statement) -> list[ir.Statement]:
        if isinstance(statement, ir.Declare) and isinstance(statement.start, ir.Buffer):
            statement = replace(statement, start=new(statement.start))
        if isinstance(statement, ir.Declare | ir.Access):
            statement = replace(statement, buffer=new(statement.buffer))
        return [statement]

    return ir.rewrite(block, changed)


def declared_first(*statements: ir.Statement) -> ir.Block:
    """Puts each declaration just ahead of its tensor's first use."""
    declared = {s.buffer: s for s in statements if isinstance(s, ir.Declare)}
    done: list[ir.Statement] = []

    def declare(buffer: ir.Buffer | ir.Expr | None) -> None:
        if isinstance(buffer, ir.Buffer) and (
            declaration := declared.pop(buffer, None)
        ):
            declare(buffer.base)
            declare(declaration.start)
            done.append(declaration)

    for statement in statements:
        if not isinstance(statement, ir.Declare):
            for access in ir.within(statement):
                declare(access.buffer if isinstance(access, ir.Access) else None)
            done.append(statement)
    for buffer in list(declared):
        declare(buffer)
    return ir.Block(tuple(done))
