"""Finds what speeds up a CUDA form in which a team of threads shares each row.

Its loops are light, so the tests of each access for alignment and for the row's end
would take as many instructions as the work. They are compiled a second time, for whole
and aligned vectors. And a team that takes rows in turn has no load under way while it
reduces, so it asks for the next row ahead.
"""

from __future__ import annotations

from collections.abc import Iterator

from opforge import ir
from opforge.analysis.accesses import accesses, loads
from opforge.analysis.cost import block_cost
from opforge.ir import intrinsics
from opforge.target.cpu_streams import Streams
from opforge.target.ramps import is_ramp
from opforge.target.vectorize import Form

# Past this, the tests are a small share of a pass.
_MAX_COST = 100


def packed(form: Form) -> Streams:
    """The loops that get the second copy, and the accesses that it does not test."""
    found = {
        loop: dense
        for loop in ir.walk(form.body)
        if form.axis is None and isinstance(loop, ir.For)
        if loop.order is ir.Order.LANES and block_cost(loop.body, passes=1) <= _MAX_COST
        if (dense := dict(_following(form, loop)))
    }
    dense = {access: axis for own in found.values() for access, axis in own.items()}
    return Streams(frozenset(found), dense=dense)


def _following(form: Form, loop: ir.For) -> Iterator[tuple[ir.Access, int]]:
    """The accesses that have the loop's index itself on one axis, with that axis."""
    for access in accesses(loop):
        cell = enumerate(access.subscripts)
        match [(axis, s) for axis, s in cell if form.uniformity.varies(s)]:
            case [(axis, ir.Call(intrinsics.RAMP, (loop.index, ir.Const(1))))]:
                yield access, axis


def upcoming(form: Form) -> dict[ir.Load, ir.For]:
    """The last load of each argument's row, with the loop over the rows.

    That one finds its own row in the cache, so memory has nothing else to do.
    """
    found: dict[ir.Buffer, tuple[ir.Load, ir.For]] = {}
    for loop in form.body.statements if form.axis is None else ():
        if isinstance(loop, ir.For) and loop.order is ir.Order.SEQUENTIAL:
            for load in loads(loop):
                if (
                    load.buffer.is_read_only
                    and loop.index in load.subscripts
                    and any(map(is_ramp, load.subscripts))
                ):
                    found[load.buffer] = load, loop
    return dict(found.values())
