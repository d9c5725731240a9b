"""Sums the terms that several points have for one element of a gradient, in a strip.

Every channel of a state-space model adds to `grad_B[n, t]`, and every query of an
attention to `grad_k[t, d]`. A point puts its terms for the strip in a table of its
own, and another grid adds those up over the points, in a fixed order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import Site, sites
from opforge.analysis.substitution import from_outside
from opforge.ir.builtins import ADD
from opforge.loops.expansion import at
from opforge.loops.materialize import Table
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.tape import Tapes, Window

_Primal: TypeAlias = Mapping[ir.Var, ir.Statement]
"""What the body of the kernel's own loop defines."""


def keep_terms_apart(
    tapes: Tapes,
    nest: Sequence[ir.For],
    block: ir.Block,
    gradients: Collection[ir.Buffer],
    wave: Sequence[Window],
    strip: Window,
    is_ragged: bool,
) -> tuple[list[ir.Statement], ir.Block, list[ir.Statement]]:
    """What a point runs first, then in place of `block`, and the grids that follow.

    `block` reverses an iteration of a strip, or what stands ahead of the loop. Where
    the loop `is_ragged`, a point may skip some of the strip.
    """
    inner, own = ir.definitions(*nest[:1]), defaultdict(list)
    for site in sites(*block.statements):
        if site.access.buffer in gradients:
            own[site.access.buffer].append(site)
    indices, primal = [each.index for each in wave], inner[strip.index]
    body = ir.definitions(*ir.blocks(primal)[0].statements)
    changed: dict[ir.Statement, ir.Store] = {}
    zeros: list[ir.Statement] = []
    merges: list[ir.Statement] = []

    def common(axis: Sequence[ir.Expr]) -> ir.Expr | None:
        """An axis's subscript, if it is one point's index or follows the loop's."""
        first, *others = (from_outside(n, inner, strip.index, *indices) for n in axis)
        keys = {n and ir.structural_key(n) for n in (first, *others)}
        if not first or len(keys) > 1:
            return None
        used = inner.keys() & ir.variables(first)
        return first if first in indices or used == {strip.index} else None

    for gradient, found in own.items():
        stores = ir.find(ir.Store, *(site.access for site in found))
        fixed = [common(a) for a in zip(*(s.subscripts for s in stores), strict=True)]
        summed = [each.range for each in wave if each.index not in fixed]
        free = [axis for axis, subscript in enumerate(fixed) if not subscript]
        if not summed or not all(_is_term(site, free, body) for site in found):
            continue
        # An element that all iterations add to, such as a weight's, has one entry.
        time = [strip] * any(n is not None and n not in indices for n in fixed)
        axes = ir.axes_over([gradient.shape[axis] for axis in free])
        sizes = *(strip.room for _ in time), *(axis.stop for axis in axes)
        table = tapes.table(f"{gradient.name}_terms", gradient.type, sizes, nest)
        step = [strip.offset for _ in time]
        steps = [strip.range for _ in time]
        table = at(table, *step, *(axis.index for axis in axes))
        is_full = time and not is_ragged and _cover_once(found, free, body)
        for store in stores:
            term = at(table, *step, *(store.subscripts[axis] for axis in free))
            way = None if is_full else ADD
            changed[store] = replace(term.store(store.value), combine=way)
        if not is_full:
            zeros += ir.nest([*steps, *axes], table.store(rules.zero(gradient)))
        element = iter(axis.index for axis in axes)
        target = Table(gradient, tuple(n or next(element) for n in fixed))
        kept = [each for each in wave if each.index in fixed]
        work = *map(Window.enter, kept + time), *_sum(table, summed, target)
        merges += ir.nest([*(each.range for each in kept), *axes, *steps], *work)
    return zeros, ir.rewrite(block, lambda s: [changed.get(s, s)]), merges


def _sum(table: Table, over: Sequence[ir.Range], target: Table) -> list[ir.Statement]:
    load = ir.Load.of(table.buffer, table.subscripts, "term")
    terms = ir.Block.of(load, yields=[load.var])
    for loop in reversed(over):
        total = ir.Var("total", load.var.type)
        terms = ir.Block.of(ir.reduction(loop, terms, [total], ADD), yields=[total])
    # Where the element does not exist, no point has had a term for it.
    axes = zip(target.subscripts, target.buffer.shape, strict=True)
    exists = ir.every(ir.in_range(subscript, ir.ZERO, size) for subscript, size in axes)
    added = replace(target.store(terms.yields[0]), combine=ADD)
    return [*terms.statements, *ir.when(exists, added)]


def _whole_axes(site: Site, free: Sequence[int], primal: _Primal) -> dict[int, ir.For]:
    """The axes that a loop around the store takes from end to end."""
    store, key = site.access, ir.structural_key
    return {
        axis: loop
        for axis in free
        if isinstance(index := store.subscripts[axis], ir.Var)
        if isinstance(loop := primal.get(index), ir.For)
        if loop.index is index and ir.is_number(loop.start, 0)
        if key(loop.stop) == key(store.buffer.shape[axis])
    }


def _is_term(site: Site, free: Sequence[int], primal: _Primal) -> bool:
    """Whether it adds, at subscripts that need no check, since a table's get none."""
    store, whole = site.access, _whole_axes(site, free, primal)
    for axis in (axis for axis in free if axis not in whole):
        match store.subscripts[axis], store.buffer.shape[axis]:
            case ir.Const(subscript), ir.Const(size) if 0 <= subscript < size:
                continue
        return False
    return isinstance(store, ir.Store) and store.combine is ADD


def _cover_once(found: Sequence[Site], free: Sequence[int], primal: _Primal) -> bool:
    """Whether each iteration stores every element of its part of the table, once."""
    wholes = [_whole_axes(site, free, primal) for site in found]
    for site, whole in zip(found, wholes, strict=True):
        loops = set(whole.values())
        is_plain = len(site.around) == len(site.loops) == len(loops) == len(whole)
        if not is_plain or whole.keys() != wholes[0].keys():
            return False
    rest = [axis for axis in free if axis not in wholes[0]]

    def numbers(values: Sequence[ir.Expr]) -> tuple[int, ...]:
        return tuple(int(getattr(values[axis], "value", 0)) for axis in rest)

    every = product(*map(range, numbers(found[0].access.buffer.shape)))
    return sorted(numbers(site.access.subscripts) for site in found) == list(every)
