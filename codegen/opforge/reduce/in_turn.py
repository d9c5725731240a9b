"""Gives each row of a scatter to one block of a GPU, which applies its terms in order.

    for n, c, e in grid(N, C, E):
        result[n, c, index[n, c, e]] += x[n, c, e]

Points with another `n` or `c` never meet, so only the terms of one *row* need an order.
A block computes many of them at once, and those for one element take turns. That is one
launch with no workspace, and its result is that of the sequential loop. See
runtime/cuda/turns.cuh.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import dropwhile

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, lone_store, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.vector_axes import stride
from opforge.ir import builtins
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import TAKES_TURNS
from opforge.ir.remarks import recording, remark
from opforge.loops.pin import pin_loops
from opforge.opt.slicing import clone_stage
from opforge.reduce.owner_computes import colliding_indices
from opforge.reduce.replacement import Shortcut
from opforge.spec.dtypes import DType

# Stands for the rows of a pooling, where their number must have no say.
_USUAL_ROWS = 48


def apply_in_turn(host: ir.Builder, stage: ir.Stage) -> Shortcut | None:
    """For the calls that would otherwise sort their keys, or sum in fixed point."""
    if not (ordered := _ordered(stage)):
        return None
    [store] = stores(stage)
    remark(
        f"where the terms of {store.buffer.name} are few, or fall into many rows, "
        "a block applies each row's in order instead, slowly if many share an element"
    )
    rows, terms = _rows_and_terms(stage)
    inner = list(dropwhile(rows.__contains__, ir.ranges(stage)))
    keyed = _key_sources(stage, store)
    # A sort serves such rows together, and a block would read them with a stride.
    sharing = [axis for axis in rows if axis in inner or axis.index not in keyed]
    counts = (ir.product(r.stop for r in own) for own in (rows, terms, sharing))
    elements = ir.product(store.buffer.shape) if store.combine else ir.ZERO
    is_half = ir.Read(store.buffer.slot, "is_half", DType.bool, ir.Field.NARROW)
    sizes = *counts, elements, ir.select(is_half, elements, ir.ZERO)
    applies = host.bind(ir.Call(TAKES_TURNS, sizes), "takes_turns")
    return Shortcut(applies, [ordered])


def scatter_winners(stage: ir.Stage) -> Shortcut | None:
    """For the calls in which each element would otherwise ask the windows over it.

    Only a row's own length and layout decide, so its bits are the same in any batch.
    """
    with recording("pin_loops", []):  # That pass will say so of the gather.
        [pinned] = ir.find(ir.Stage, *pin_loops(stage))
    if pinned is stage or not (ordered := _ordered(pinned)):
        return None
    [store] = stores(pinned)
    remark(
        f"where a row of {store.buffer.name} is dense and has few windows, "
        "a block adds their terms in order instead, slowly if many share an element",
        target=Target.CUDA,
    )
    terms = ir.product(axis.stop for axis in _rows_and_terms(pinned)[1])
    is_dense = stride(store.buffer, len(store.subscripts) - 1) < 2
    sizes = ir.integer(_USUAL_ROWS), terms, ir.ONE, ir.ZERO, ir.ZERO
    return Shortcut(is_dense & ir.Call(TAKES_TURNS, sizes), [ordered])


def _key_sources(stage: ir.Stage, store: ir.Store) -> frozenset[ir.Var]:
    keys = (at for at in store.subscripts if at not in stage.indices)
    return Dataflow(stage).sources(*keys)


def _rows_and_terms(stage: ir.Stage) -> tuple[list[ir.Range], list[ir.Range]]:
    colliding = colliding_indices(stage)
    terms = [axis for axis in ir.ranges(stage) if axis.index in colliding]
    return [axis for axis in ir.ranges(stage) if axis not in terms], terms


def _ordered(stage: ir.Stage) -> ir.Stage | None:
    """None unless a point has one plain store or one float term, at most."""
    stage = clone_stage(stage)
    store = lone_store(stage)
    if not store or store.buffer.root in loaded_buffers(stage):
        return None
    rows, terms = _rows_and_terms(stage)
    is_sum = store.combine is builtins.ADD and store.buffer.type.is_float
    if (
        not terms
        or (store.combine and not is_sum)
        or store.buffer.role is ir.Role.SCRATCH
    ):
        return None
    applied = replace(store, is_atomic=is_sum)
    body = ir.rewrite_each(ir.Store, stage.body, lambda _: [applied])
    return ir.Stage.over([*rows, *terms], body, ir.Schedule(ordered_axes=len(terms)))
