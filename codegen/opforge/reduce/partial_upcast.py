"""Finds a tensor of halves that changes only in the slices that an index tensor lists.

Halves accumulate in a float32 copy. Where the call has few indices, the CPU can then
copy just those slices. See runtime/cpu/confined.h.
"""

from __future__ import annotations

from collections import Counter

from opforge import ir
from opforge.analysis.accesses import accesses, loads, stores
from opforge.ir.plans import PartialUpcast
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType


def find_partial_upcast(
    op: Op, body: ir.Block, host: ir.Block, widened: frozenset[ir.Buffer]
) -> PartialUpcast | None:
    """`body` is as the author wrote it, and `host` has its collisions marked."""
    declared = {s.buffer: s for s in body.statements if isinstance(s, ir.Declare)}
    sized_late = {s.buffer.root for s in ir.find(ir.Declare, *host.statements)}
    for root, each in declared.items():
        if (
            root in widened - sized_late
            and _may_be_half(op, root)
            and _starts_exactly(each)
            and _only_accumulates(host, root)
            and (found := _listed(body, root))
            and {found.table, found.keys} <= declared.keys()
        ):
            return found
    return None


def _may_be_half(op: Op, buffer: ir.Buffer) -> bool:
    named = (v.dtypes for v in op.types if v.name == buffer.element)
    return not {DType.f16, DType.bf16}.isdisjoint(next(named, (buffer.element,)))


def _starts_exactly(declared: ir.Declare) -> bool:
    """Whether a half holds the starting value."""
    start = declared.start
    if isinstance(start, ir.Buffer):
        return start.element == declared.buffer.element
    return declared.buffer.is_written or (start is not None and ir.is_number(start, 0))


def _only_accumulates(host: ir.Block, root: ir.Buffer) -> bool:
    own = [a for a in accesses(*host.statements) if a.buffer.root is root]
    return all(isinstance(a, ir.Store) and a.combine and a.collides for a in own)


def _listed(body: ir.Block, root: ir.Buffer) -> PartialUpcast | None:
    own = [store for store in stores(*body.statements) if store.buffer.root is root]
    if len({store.buffer for store in own}) != 1:
        return None
    origins: dict[ir.Expr, ir.Buffer] = {
        load.var: load.buffer
        for load in loads(*body.statements)
        if load.buffer.is_read_only and load.var.type.is_int
    }
    casts = []
    for statement in ir.walk(body):
        match statement:
            case ir.Let(var, ir.Cast(operand, DType.i64)) if operand in origins:
                origins[var] = origins[operand]
                casts.append(operand)
    uses = Counter(ir.variables(*ir.all_expressions(body)))
    for axis in range(len(root.shape)):
        subscripts = [store.subscripts[axis] for store in own]
        match list({origins.get(subscript) for subscript in subscripts}):
            case [ir.Buffer() as keys] if not keys.base:
                values = (var for var in uses if origins.get(var) is keys)
                plain = Counter([*subscripts, *casts])
                is_alone = all(uses[var] == plain[var] for var in values)
                may_renumber = is_alone and _is_whole(body, keys)
                return PartialUpcast(own[0].buffer, axis, keys, may_renumber)
    return None


def _is_whole(body: ir.Block, keys: ir.Buffer) -> bool:
    """Whether nothing reads the keys as a subview, or as another tensor's start."""
    is_cut = any(load.buffer.base is keys for load in loads(*body.statements))
    starts = (s.start for s in ir.walk(body) if isinstance(s, ir.Declare))
    return not is_cut and keys not in starts
