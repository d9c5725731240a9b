"""Finds the loads of a CUDA form whose next row should be asked for ahead.

Threads that take rows in turn wait for each other after each reduction, and have no
load under way meanwhile. A request for the next row keeps the memory busy.
"""

from __future__ import annotations

from opforge.lang import ir
from opforge.schedule.shaped.forms import Form
from opforge.schedule.shaped.ramps import is_ramp
from opforge.schedule.shaped.sites import loads


def upcoming(form: Form) -> dict[ir.Load, ir.For]:
    """The first load of each argument's row, with the loop over the rows."""
    found: dict[ir.Buffer, tuple[ir.Load, ir.For]] = {}
    for loop in form.body.statements if form.axis is None else ():
        if isinstance(loop, ir.For) and loop.order is ir.Order.SEQUENTIAL:
            for load in loads(loop):
                if (
                    load.buffer.role is ir.Role.ARGUMENT
                    and loop.index in load.subscripts
                    and any(map(is_ramp, load.subscripts))
                ):
                    found.setdefault(load.buffer, (load, loop))
    return dict(found.values())
