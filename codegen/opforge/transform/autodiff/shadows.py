"""Shadow buffers, which hold the tangents or the adjoints of other buffers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from opforge import ir
from opforge.transform.autodiff import rules

NO_SLOT = -1


def declare_shadow(declared: ir.Declare, name: str, role: ir.Role) -> ir.Declare:
    """A buffer of the same shape. A new one is zeroed; a temporary is never half."""
    model = declared.buffer
    element = (
        model.type if role in (ir.Role.TEMPORARY, ir.Role.SCRATCH) else model.element
    )
    buffer = replace(model, name=name, role=role, element=element, slot=NO_SLOT)
    buffer = replace(buffer, is_read_only=role is ir.Role.ARGUMENT)
    if role is ir.Role.ARGUMENT:
        return replace(declared, buffer=buffer, sizes=(), start=None)
    return ir.Declare(buffer, buffer.shape, declared.places, rules.zero(buffer.type))


class Shadows(dict[ir.Buffer, ir.Buffer]):
    """The shadow of each buffer. That of a subview is declared when first asked for."""

    def __init__(self) -> None:
        self.declared: list[ir.Statement] = []

    def add(self, model: ir.Buffer, declared: ir.Declare) -> None:
        self[model] = declared.buffer
        self.declared.append(declared)

    def __missing__(self, subview: ir.Buffer) -> ir.Buffer:
        if not subview.base:
            raise KeyError(subview.name)
        whole = self[subview.base]
        part = replace(whole, shape=subview.shape, groups=subview.groups, base=whole)
        self.add(subview, ir.Declare(part, ()))
        return part


def as_temporary(buffer: ir.Buffer) -> ir.Buffer:
    """A result of the primal kernel is only an intermediate in its derivative."""
    is_result = buffer.role is ir.Role.RESULT
    return replace(buffer, role=ir.Role.TEMPORARY) if is_result else buffer


def map_buffers(block: ir.Block, change: Callable[[ir.Buffer], ir.Buffer]) -> ir.Block:
    """Replaces each buffer, calling `change` once for each, in order of appearance."""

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


def sink_declarations(*statements: ir.Statement) -> ir.Block:
    """Moves each declaration to just before the first use of its buffer."""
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
