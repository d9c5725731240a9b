"""Makes the threads of a GPU team wait for each other between dependent loops.

The team shares each row loop, and every thread runs the code around those. So in

    for t in range(1, L):
        for s in grid(S):
            alpha[t, s] = alpha[t - 1, s] + alpha[t - 1, s - 1]

a thread reads what another stored an iteration before. A barrier goes ahead of each
loop or access that shares a tensor with one since the last barrier, if either writes.
Barriers stand outside the row loops, where all threads have the same values, so the
whole team reaches each.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import accesses
from opforge.ir.lanes import is_vector_loop
from opforge.ir.remarks import remark

_Pending: TypeAlias = frozenset[tuple[ir.Buffer, bool]]
"""The tensors that were used since the last barrier, and whether that was to write."""


def insert_barriers(stage: ir.Stage) -> list[ir.Statement]:
    if not (stage.schedule and stage.schedule.has_barriers):
        return [stage]

    def change(version: ir.Version) -> ir.Version:
        if version.kind is not ir.VersionKind.ROWS:
            return version
        body, _ = _block(version.body, frozenset())
        if ir.contains(ir.Barrier, *body.statements):
            remark(
                "a team of threads takes each point, with barriers between its loops"
            )
        return replace(version, body=body)

    return [replace(stage, versions=tuple(map(change, stage.versions)))]


def _block(block: ir.Block, pending: _Pending) -> tuple[ir.Block, _Pending]:
    done: list[ir.Statement] = []
    for each in block.statements:
        if isinstance(each, ir.Access) or is_vector_loop(each):
            own = {(a.buffer.root, isinstance(a, ir.Store)) for a in accesses(each)}
            if any(a is b and (x or y) for a, x in own for b, y in pending):
                done.append(ir.Barrier())
                pending = frozenset()
            pending |= own
        elif isinstance(each, ir.If):
            (a, first), (b, second) = (_block(s, pending) for s in ir.blocks(each))
            each, pending = replace(each, then=a, otherwise=b), first | second
        elif isinstance(each, ir.For | ir.Loop):
            each, pending = _loop(each, pending)
        done.append(each)
    return ir.Block(tuple(done), block.yields), pending


def _loop(loop: ir.For | ir.Loop, entering: _Pending) -> tuple[ir.Statement, _Pending]:
    """An iteration follows either the code ahead of the loop, or another iteration."""
    test = loop.test if isinstance(loop, ir.Loop) else ir.EMPTY
    tested, leaving = _block(test, entering)
    body, repeating = _block(loop.body, leaving)
    if not repeating <= entering:
        return _loop(loop, entering | repeating)
    if isinstance(loop, ir.Loop):
        return replace(loop, test=tested, body=body), leaving
    return replace(loop, body=body), leaving
