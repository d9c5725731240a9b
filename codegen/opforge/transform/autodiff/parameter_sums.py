"""Sums the gradients of a norm's gain and bias beside those of its statistics.

In an instance norm's backward, `grad_gain[c] += ...` stands in a grid over the pixels.
Left there, it becomes a gather that reads every image again, and the bias's another.
Here both become reductions over the pixels, which join one that the point makes anyway.
Each point leaves its totals in a table, and a small nest adds those up.

Where the gain varies along an outer loop of the grid, as it does in a group norm, the
reductions share a nest of their own, which has a point for each of those too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, sites, stored_buffers, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.loop_nests import perfect_nest, separable_nest
from opforge.analysis.substitution import inline_lets
from opforge.ir.builtins import ADD
from opforge.loops.fission import distribute, filter_stores
from opforge.loops.fuse import fuse, has_same_range
from opforge.opt.cse import simplify
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone, slice_values
from opforge.transform.autodiff.normalize import NormalForm
from opforge.transform.autodiff.tape import Tapes


def sum_parameters(work: ir.Block, code: NormalForm) -> ir.Block | None:
    tapes = replace(code, work=work).tapes()
    changed = [new for each in work.statements for new in _in_stage(each, tapes)]
    return simplify(ir.Block.of(*changed)) if tapes.declared else None


def _in_stage(stage: ir.Statement, tapes: Tapes) -> list[ir.Statement]:
    if not isinstance(stage, ir.For) or not stage.is_grid:
        return [stage]
    outer, flow = perfect_nest(stage), Dataflow(stage)
    body, known = list(outer[-1].body.statements), len(tapes.declared)
    is_reread = stored_buffers(stage) & loaded_buffers(stage)
    if is_reread or not any(isinstance(s, ir.For) and s.combine for s in body):
        return [stage]
    apart: set[ir.Store] = set()
    merges: list[ir.Statement] = []
    for grid in [s for s in body if isinstance(s, ir.For) and s.is_grid]:
        inner = perfect_nest(grid)
        depth, sums = _invariant_sums(inner, flow)
        if not sums or not all(map(tapes.trip_count, outer + inner)):
            continue
        # The nest that adds up the totals lacks the stage's variables.
        fixed = tuple(_with_host_bounds(loop, flow) for loop in inner)
        around = outer + fixed[:depth]
        has_terms = ir.every(loop.start < loop.stop for loop in fixed[depth:])
        reduction = _reduction(inner[depth:], sums)
        kept = []
        for store, total in zip(sums, reduction.carried, strict=True):
            table = tapes.make(total, around, is_data=True)
            assert table
            kept.append(table.store(total))
            [site] = (site for site in sites(stage) if site.access is store)
            place = slice_values(site.path, store.subscripts, {})
            added = replace(store, subscripts=place.yields, value=total)
            ranges = [loop.range for loop in around]
            merge = ir.when(has_terms, *place.statements, table.load(total), added)
            merges += ir.nest(ranges, *merge)
        at = body.index(grid)
        [body[at]] = filter_stores([grid], lambda s: s not in sums)  # noqa: B023
        if depth:
            apart.update(kept)
            body[at:at] = ir.nest([s.range for s in inner[:depth]], reduction, *kept)
        else:
            body[:at] = [*_joined(body[:at], reduction, flow), *kept]
    if not merges:
        return [stage]
    nests = list(ir.nest([loop.range for loop in outer], *body))
    if apart and isinstance(whole := nests[0], ir.For):
        spill = partial(tapes.make, nest=outer, is_data=True)
        nests = distribute(whole, [apart], apart, spill)
    return [*tapes.declared[known:], *nests, *merges]


def _with_host_bounds(loop: ir.For, flow: Dataflow) -> ir.For:
    start, stop = (inline_lets(n, flow.definitions) for n in (loop.start, loop.stop))
    return replace(loop, start=start, stop=stop)


def _invariant_sums(
    nest: Sequence[ir.For], flow: Dataflow
) -> tuple[int, list[ir.Store]]:
    """The additions that ignore the most inner loops, and how many loops remain."""

    def depth(store: ir.Store) -> int:
        used = flow.sources(*store.subscripts)
        return max((at + 1 for at, s in enumerate(nest) if s.index in used), default=0)

    depths = {
        store: depth(store)
        for store in nest[-1].body.statements
        if isinstance(store, ir.Store) and store.combine is ADD
        if not flow.is_data(*store.subscripts) and depth(store) < len(nest)
    }
    least = min(depths.values(), default=0)
    return least, [store for store, own in depths.items() if own == least]


def _reduction(nest: Sequence[ir.For], sums: list[ir.Store]) -> ir.For:
    work = ir.without(ir.Store, *nest[-1].body.statements)
    code = eliminate_dead_code(ir.Block(work, tuple(store.value for store in sums)))
    for loop in reversed(nest):
        totals = tuple(ir.Var(f"{s.buffer.name}_sum", s.buffer.type) for s in sums)
        reduction = ir.reduction(loop.range, code, totals, *[ADD] * len(sums))
        code = ir.Block((reduction,), totals)
    [copy] = clone(code).statements
    assert isinstance(copy, ir.For)
    return copy


def _joined(
    before: list[ir.Statement], reduction: ir.For, flow: Dataflow
) -> list[ir.Statement]:
    """Fuses it into the reduction that shares the most operands, if one can take it."""
    own = separable_nest(reduction, Dataflow(reduction))
    needs = set(ir.free_variables(reduction))
    shared: dict[int, int] = {}
    for at, other in reversed(list(enumerate(before))):
        if stores(other) or not needs.isdisjoint(ir.defined(other)):
            break
        is_sum = isinstance(other, ir.For) and other.combine
        nest = separable_nest(other, flow) if isinstance(other, ir.For) else ()
        if is_sum and len(nest) == len(own) and all(map(has_same_range, nest, own)):
            shared[at] = len(loaded_buffers(other) & loaded_buffers(reduction))
    if not shared:
        return [*before, reduction]
    at = max(shared, key=shared.__getitem__)
    return [
        *before[:at],
        _fuse_nests(before[at], reduction, len(own)),
        *before[at + 1 :],
    ]


def _fuse_nests(first: ir.Statement, second: ir.Statement, depth: int) -> ir.For:
    assert isinstance(first, ir.For) and isinstance(second, ir.For)
    loop = fuse(first, second)
    if depth == 1:
        return loop
    statements = list(loop.body.statements)
    inner = statements.pop(len(first.body.statements) - 1)
    statements[-1] = _fuse_nests(inner, statements[-1], depth - 1)
    return replace(loop, body=ir.Block(tuple(statements), loop.body.yields))
