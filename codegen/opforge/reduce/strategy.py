"""Picks, for each tensor that a stage scatters into, how its terms are kept apart.

The CPU runs them in order, but for `privatize` and `sampled`. For a GPU, `ragged` first
gives a loop fixed bounds where it can. The first of these that applies is then taken:

| Accumulation                                             | Strategy         |
|----------------------------------------------------------|------------------|
| One float term a point, in short rows or in many         | `in_turn`        |
| One term a point into few elements, which the call tells | `privatize`      |
| Of integers, or `max` or `min`                           | atomics          |
| Of a few terms, which collide only within a point        | `owner_computes` |
| With a key for each term, and few terms for each element | `fixed_point`    |
| With keys that can be listed ahead                       | `sort_reduce`    |
| A sum that the stage's own points collide in             | `fixed_point`    |
| Any other, or one whose tensor is used in other ways     | `owner_computes` |

Of the plain stores that data directs, a GPU runs only the `winners`, or else keeps them
in order: `in_turn`, or as the CPU does.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from itertools import compress

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, sites, stored_buffers, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.ir.intrinsics import TERMS_IN_TURN
from opforge.ir.remarks import names, remark
from opforge.loops.reorder import drop_unused_axes, serialize
from opforge.opt.slicing import clone_stage
from opforge.reduce import owner_computes
from opforge.reduce.expanded_indices import Expansion, expand_axes
from opforge.reduce.fixed_point import sum_in_fixed_point
from opforge.reduce.in_turn import apply_in_turn
from opforge.reduce.owner_lists import list_by_owner
from opforge.reduce.privatize import privatize_on_cpu, privatize_on_gpu
from opforge.reduce.ragged import interchange_ragged
from opforge.reduce.replacement import (
    Replacement,
    replace_stores,
    surround,
)
from opforge.reduce.sampled import scatter_in_lanes
from opforge.reduce.sort_keys import find_sort_key
from opforge.reduce.sort_reduce import SortedTerms
from opforge.reduce.sorted_keys import Sort, Sorts
from opforge.reduce.winners import elect_winners
from opforge.spec.dtypes import DType

_IS_DETERMINISTIC = ir.Read(0, "is_deterministic", DType.bool, ir.Field.SETTING)
# The routines that use the memory of the latest sort.
_OVERWRITE_SORT = "sort_runs", "flag_last"
# From this many keys on, a sort takes longer than its launches.
_MANY_TERMS = 1 << 16
# With runs no longer than this, finding them costs as much again as the sort.
_SHORT_RUN = 8


def scatters(*statements: ir.Statement) -> bool:
    return any(store.collides for store in stores(*statements))


def can_vary(*statements: ir.Statement) -> bool:
    """Whether two runs may round differently."""
    atomic = (s for s in stores(*statements) if s.is_atomic and not s.collides)
    floats = filter(_rounds_by_order, atomic)
    return any(store.buffer.role is not ir.Role.SCRATCH for store in floats)


def schedule_scatters_on_cpu(
    body: ir.Block,
    sizes: frozenset[ir.Var],
    checked: list[ir.Expr],
    free_layouts: frozenset[str],
) -> ir.Block:
    """`checked` holds on the host. `free_layouts` may well be channels-last."""
    facts = Facts(SymbolicInts.of(body, sizes, wraps=False)).given(*checked)

    def change(stage: ir.Stage) -> list[ir.Statement]:
        free = _only_accumulated(stage)
        rows = owner_computes.stream_rows(stage, free_layouts)
        launches = (scatters(stage) and scatter_in_lanes(stage, rows)) or rows
        if len(free) < len(stores(stage)) or len({s.buffer for s in free}) != 1:
            return launches
        if len(free) == 1 and not any(s.is_atomic for s in stores(*launches)):
            launches = list_by_owner(facts, stage, launches)
        if bins := privatize_on_cpu(host := ir.Builder(), stage):
            return [*host.statements, bins.or_else(*launches)]
        return launches

    return ir.map_stages(body, change)


def schedule_scatters_on_gpu(
    body: ir.Block, sizes: frozenset[ir.Var], checked: list[ir.Expr], atomics: bool
) -> ir.Block:
    """`checked` holds on the host. `atomics` allows them for floats."""
    body = ir.map_stages(elect_winners(body, sizes), _interchange_sums)
    facts = Facts(SymbolicInts.of(body, sizes, wraps=False)).given(*checked)
    sorts = Sorts(facts.ints)

    def change(stage: ir.Stage) -> list[ir.Statement]:
        if stage.schedule and stage.schedule.ordered_axes:
            return [stage]
        free, own = _only_accumulated(stage), _Reproducible(facts, sorts)
        if not atomics or not any(map(_rounds_by_order, free)):
            launches = own.launches(stage, ir.TRUE) if scatters(stage) else [stage]
            return [*own.host.statements, *launches]
        buffers = names(store.buffer for store in free)
        remark(f"accumulates into {buffers} by atomics, but not in deterministic mode")
        quick = _make_atomic(stage, free)
        quick = clone_stage(serialize(quick, owner_computes.colliding_indices(quick)))
        is_asked = own.host.bind(_IS_DETERMINISTIC, "is_deterministic")
        reproducible = ir.Block.of(*own.launches(stage, is_asked))
        choice = ir.If(is_asked, reproducible, ir.Block.of(quick), ())
        return [*own.host.statements, choice]

    def visit(block: ir.Block, latest: Sort | None) -> ir.Block:
        done: list[ir.Statement] = []
        for each in block.statements:
            if isinstance(each, ir.Stage):
                sorts.latest = latest
                done += change(each)
                latest = sorts.latest
                continue
            # A loop may sort other keys before it comes round again.
            inherited = latest if isinstance(each, ir.If) else None
            done.append(ir.map_blocks(each, partial(visit, latest=inherited)))
            if any(s.name in _OVERWRITE_SORT for s in ir.find(ir.Routine, done[-1])):
                latest = None
        return ir.Block(tuple(done), block.yields)

    return sorts.finish(visit(body, None))


def _rounds_by_order(store: ir.Store) -> bool:
    return store.buffer.type.is_float and store.combine not in builtins.EXTREMES


def _interchange_sums(stage: ir.Stage) -> list[ir.Statement]:
    free = _only_accumulated(stage)
    only_sums = any(map(_rounds_by_order, free)) and len(free) == len(stores(stage))
    return interchange_ragged(stage) if only_sums else [stage]


def _only_accumulated(stage: ir.Stage) -> list[ir.Store]:
    """The stores into each tensor that collides and has no other use in the stage."""
    found: list[ir.Store] = []
    colliding = (s for s in stores(stage) if s.collides and s.combine)
    for root in dict.fromkeys(store.buffer.root for store in colliding):
        own = [store for store in stores(stage) if store.buffer.root is root]
        is_alike = len({(store.buffer, store.combine) for store in own}) == 1
        found += own if is_alike and root not in loaded_buffers(stage) else []
    return found


def _make_atomic(stage: ir.Stage, chosen: list[ir.Store]) -> ir.Stage:
    atomic = {s: replace(s, collides=frozenset(), is_atomic=True) for s in chosen}
    body = ir.rewrite_each(ir.Store, stage.body, lambda s: [atomic.get(s, s)])
    return replace(stage, body=body)


class _Reproducible:
    """The launches of one stage on a GPU."""

    def __init__(self, facts: Facts, sorts: Sorts) -> None:
        self._facts, self._sorts = facts, sorts
        self.host = ir.Builder(binds_reads=True)
        """What goes ahead of them, and of any choice that leads to them."""

    def launches(self, stage: ir.Stage, is_reached: ir.Expr) -> list[ir.Statement]:
        free, runs = _only_accumulated(stage), ir.has_iterations(ir.ranges(stage))
        if exact := [store for store in free if not _rounds_by_order(store)]:
            buffers = names(store.buffer for store in exact)
            remark(f"accumulates into {buffers} by atomics, whose order cannot matter")
        tried = (apply_in_turn, privatize_on_gpu) if free else ()
        shortcuts = [found for each in tried if (found := each(self.host, stage))]
        is_reached &= runs & ir.every(~each.applies for each in shortcuts)
        rest = _make_atomic(stage, exact)
        is_short = self.host.bind(_has_few_own_terms(rest), "is_short")
        launches = self._order_floats(rest, is_reached & ~is_short)
        if is_short is not ir.FALSE:
            remark("where a point has few terms, adds them in order instead")
            own = clone_stage(rest)
            own = serialize(own, owner_computes.colliding_indices(own))
            launches = [ir.If(is_short, ir.Block.of(own), ir.Block.of(*launches), ())]
        for shortcut in reversed(shortcuts):
            launches = [shortcut.or_else(*launches)]
        return ir.when(runs, *launches)

    def _order_floats(self, whole: ir.Stage, is_reached: ir.Expr) -> list[ir.Statement]:
        lets = ir.Builder(binds_reads=True)
        stage, expanded = expand_axes(lets, whole)
        sums = _sortable(self._facts, stage, expanded)
        if expanded and any(s.collides and s not in sums for s in stores(stage)):
            stage, expanded, sums = whole, {}, _sortable(self._facts, whole, {})
        self.host.statements += lets.statements if expanded else ()
        if buffers := names(store.buffer for store in sums):
            choice = f"sorts the terms by their element of {buffers}"
            remark(f"{choice}, to sum each run in fixed chunks")

        is_sparse = self.host.bind(_has_short_runs(stage, sums, expanded), "is_sparse")
        is_reached &= ~is_sparse
        given = self._sorts, self.host, stage, is_reached
        launches = _finish(stage, [each.replacement(*given) for each in sums.values()])
        if is_sparse is ir.FALSE:
            return launches
        where = "where an element has few terms, each with its own key, "
        quick = ir.Block.of(*_finish(clone_stage(whole), [], where))
        return [ir.If(is_sparse, quick, ir.Block.of(*launches), ())]


def _has_few_own_terms(stage: ir.Stage) -> ir.Expr:
    """Whether no two points collide, and each has too few terms to sort them."""
    flow, colliding = Dataflow(stage), owner_computes.colliding_indices(stage)
    if not _only_accumulated(stage) or not colliding.isdisjoint(stage.indices):
        return ir.FALSE
    if not all(map(flow.is_fixed, colliding)):
        return ir.FALSE
    counts = (
        ir.product(ir.trip_count(r) for r in site.ranges if r.index in colliding)
        for site in sites(stage)
        if isinstance(site.access, ir.Store) and site.access.collides
    )
    return ir.Call(TERMS_IN_TURN, (reduce(ir.maximum, counts),)) > 0


def _has_short_runs(
    stage: ir.Stage,
    sums: dict[ir.Store, SortedTerms],
    expanded: dict[ir.Var, Expansion],
) -> ir.Expr:
    """Whether sorting a key for each term would take longer than two atomics do."""
    match list(sums.values()):
        case [each] if [each.store] == stores(stage) and not each.spills:
            key = each.key
        case _:
            return ir.FALSE
    # A group of axes is often empty, and its row then has one element.
    grouped = compress(key.axes, each.store.buffer.groups)
    rows = [found.row for found in expanded.values()]
    rows += (axis.row for axis in grouped if axis.row and axis.row not in rows)
    loops = {layer for layer in key.path if isinstance(layer, ir.Range)}
    is_sum = each.store.combine is builtins.ADD
    if not is_sum or not loops <= {*key.loops, *rows}:
        return ir.FALSE
    if each.store.collides.isdisjoint(stage.indices):
        return ir.FALSE
    # The tables take time in proportion to the elements.
    is_filled = (key.count >= _MANY_TERMS) & (key.count * 4 >= key.elements)
    is_alone = ir.every(ir.equal(row.stop, 1) for row in rows)
    return is_alone & is_filled & (key.elements * _SHORT_RUN >= key.count)


def _finish(
    stage: ir.Stage, taken: list[Replacement], where: str = ""
) -> list[ir.Statement]:
    """The sums that are not yet `taken` go to fixed point, or else run in order."""
    done = {store for each in taken for store in each.instead}
    left = [store for store in _only_accumulated(stage) if store not in done]
    wide = {s.buffer for s in left if not s.collides.isdisjoint(stage.indices)}
    sums = [s for s in left if s.buffer in wide and s.combine is builtins.ADD]
    if sums and stored_buffers(stage).isdisjoint(loaded_buffers(stage)):
        taken = [*taken, sum_in_fixed_point(stage, sums, where)]

    rest = replace_stores(stage, *taken)
    checked = {check for each in taken for check in each.checks}
    is_needed = stores(rest) or not checked.issuperset(ir.find(ir.Check, stage))
    rest = owner_computes.serialize_collisions(rest, is_slow=True)
    return surround(drop_unused_axes(rest) if is_needed else [], *taken)


def _sortable(
    facts: Facts, stage: ir.Stage, expanded: dict[ir.Var, Expansion]
) -> dict[ir.Store, SortedTerms]:
    """For the tensors all of whose stores can be sorted."""
    sums, unsorted = {}, set()
    for store in _only_accumulated(stage):
        key = find_sort_key(facts, stage, store, expanded)
        if found := key and SortedTerms.of(stage, store, key):
            sums[store] = found
        else:
            unsorted.add(store.buffer)
    return {s: each for s, each in sums.items() if s.buffer not in unsorted}
