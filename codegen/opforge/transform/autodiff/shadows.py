"""Shadow buffers, which hold the tangents or the adjoints of other buffers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache

from opforge import ir
from opforge.analysis.accesses import accesses
from opforge.transform.autodiff import rules

NO_SLOT = -1


def declare_shadow(declared: ir.Declare, name: str, role: ir.Role) -> ir.Declare:
    """A buffer of the same shape. A new one is zeroed; a temporary is never half."""
    buffer = replace(declared.buffer, name=name, role=role, slot=NO_SLOT)
    if role is ir.Role.ARGUMENT:
        given = replace(buffer, is_read_only=True)
        return replace(declared, buffer=given, sizes=(), start=None)
    element = buffer.element if role is ir.Role.RESULT else buffer.type
    buffer = replace(buffer, element=element, is_read_only=False)
    return ir.Declare(buffer, buffer.shape, declared.places, rules.zero(buffer))


class Shadows(dict[ir.Buffer, ir.Buffer]):
    """The shadow of each buffer. That of a subview is declared when first asked for."""

    def __init__(self) -> None:
        self.declared: list[ir.Declare] = []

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


def demote_results(block: ir.Block, kept: Collection[str] = ()) -> ir.Block:
    """A result of a kernel is only an intermediate in its derivative."""

    def demote(b: ir.Buffer) -> ir.Buffer:
        is_demoted = b.role is ir.Role.RESULT and b.name not in kept
        return replace(b, role=ir.Role.TEMPORARY) if is_demoted else b

    return map_buffers(block, demote)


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
        if isinstance(buffer, ir.Buffer) and (found := declared.pop(buffer, None)):
            declare(buffer.base)
            declare(found.start)
            done.append(found)

    for statement in (s for s in statements if not isinstance(s, ir.Declare)):
        for access in accesses(statement):
            declare(access.buffer)
        done.append(statement)
    for buffer in list(declared):
        declare(buffer)
    return ir.Block(tuple(done))
