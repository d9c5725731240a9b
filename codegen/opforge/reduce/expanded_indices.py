"""Notices at the call that an index tensor is expanded, and so picks whole rows.

In `x[index[e, z], z]`, an index with stride 0 along `z` need be read only once a row.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.vector_axes import stride
from opforge.spec.limits import MAX_AXES


def pin_index_loads(
    stage: ir.Stage, index: ir.Var, place: ir.Expr, served: Iterable[ir.Access]
) -> tuple[ir.Block, ir.Expr] | None:
    """The body, with the index tensors of some accesses read at `place`, not `index`.

    With it comes the test that all of those have stride 0 there. None if there is none.
    """
    used = Dataflow(stage).sources(*(s for each in served for s in each.subscripts))
    is_expanded: list[ir.Expr] = []

    def pin(load: ir.Load) -> list[ir.Statement]:
        if load.var not in used or not load.buffer.is_read_only:
            return [load]
        axes = (axis for axis, s in enumerate(load.subscripts) if s is index)
        is_expanded.extend(ir.equal(stride(load.buffer, axis), 0) for axis in axes)
        subscripts = (place if s is index else s for s in load.subscripts)
        return [replace(load, subscripts=tuple(subscripts))]

    body = ir.rewrite_each(ir.Load, stage.body, pin)
    return (body, ir.every(is_expanded)) if is_expanded else None


@dataclass(frozen=True)
class Expansion:
    """A loop as two, whose indices add up to its own.

    The index tensor is read at `keys`. If it is expanded, `row` takes every iteration,
    and otherwise `keys` does.
    """

    whole: ir.Range
    keys: ir.Range
    row: ir.Range
    body: ir.Block
    is_expanded: ir.Expr


def expand(host: ir.Builder, stage: ir.Stage, loop: ir.Range) -> Expansion | None:
    """For a loop with an iteration, along both a scatter's rows and its indices."""
    colliding = [store for store in stores(stage) if store.collides]
    key, row = (ir.index(f"{loop.index.name}_{part}") for part in ("key", "row"))
    found = pin_index_loads(stage, loop.index, key, colliding)
    if not found or any(loop.index in store.collides for store in colliding):
        return None
    body, is_expanded = found[0], host.bind(found[1], "is_expanded")
    return Expansion(
        loop,
        ir.Range(key, loop.start, ir.select(is_expanded, loop.start + 1, loop.stop)),
        ir.Range(row, ir.ZERO, ir.select(is_expanded, loop.stop - loop.start, ir.ONE)),
        ir.Block.of(ir.Let(loop.index, key + row), *body.statements),
        is_expanded,
    )


def expand_axes(
    host: ir.Builder, stage: ir.Stage
) -> tuple[ir.Stage, dict[ir.Var, Expansion]]:
    """The stage with two axes in place of each that it can `expand`."""
    axes, expanded = ir.ranges(stage), {}
    for axis in ir.ranges(stage):
        if len(axes) < MAX_AXES and (found := expand(host, stage, axis)):
            at = axes.index(axis)
            axes[at : at + 1] = keys, row = [
                replace(part, stop=host.bind(part.stop, f"{part.index.name}_count"))
                for part in (found.keys, found.row)
            ]
            expanded[axis.index] = replace(found, keys=keys, row=row)
            stage = ir.Stage.over(axes, found.body)
    return stage, expanded
