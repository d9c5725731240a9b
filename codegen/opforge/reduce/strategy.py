"""Picks, for each tensor that a stage scatters into, how its terms are kept apart.

The CPU runs them in order. For a GPU, `ragged` first gives a loop fixed bounds where
it can. The first of these that applies is then taken:

| Accumulation                                             | Strategy         |
|----------------------------------------------------------|------------------|
| One term a point into few elements, which the call tells | `privatize`      |
| Of integers, or `max` or `min`                           | atomics          |
| With keys that can be listed ahead                       | `sort_reduce`    |
| A sum that the stage's own points collide in             | `fixed_point`    |
| Any other, or one whose tensor is used in other ways     | `owner_computes` |

Of the plain stores that data directs, a GPU runs only the `winners`, or else keeps them
in order as the CPU does.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, stored_buffers, stores
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.ir.remarks import names, remark
from opforge.loops.reorder import drop_unused_axes, serialize
from opforge.opt.slicing import clone_stage
from opforge.reduce import owner_computes
from opforge.reduce.expanded_indices import Expansion, expand_axes
from opforge.reduce.fixed_point import sum_in_fixed_point
from opforge.reduce.privatize import privatize
from opforge.reduce.ragged import interchange_ragged
from opforge.reduce.replacement import Replacement, replace_stores, surround
from opforge.reduce.sort_keys import find_sort_key
from opforge.reduce.sort_reduce import sort_and_reduce
from opforge.reduce.winners import elect_winners
from opforge.spec.dtypes import DType

_IS_DETERMINISTIC = ir.Read(0, "is_deterministic", DType.bool, ir.Field.SETTING)


def scatters(*statements: ir.Statement) -> bool:
    return any(store.collides for store in stores(*statements))


def can_vary(*statements: ir.Statement) -> bool:
    """Whether two runs may round differently."""
    atomic = (s for s in stores(*statements) if s.is_atomic and _rounds_by_order(s))
    return any(store.buffer.role is not ir.Role.SCRATCH for store in atomic)


def schedule_scatters_on_cpu(body: ir.Block) -> ir.Block:
    return ir.map_stages(body, owner_computes.stream_rows)


def schedule_scatters_on_gpu(
    body: ir.Block, sizes: frozenset[ir.Var], checked: list[ir.Expr], atomics: bool
) -> ir.Block:
    """`checked` holds on the host. `atomics` allows them for floats."""
    body = ir.map_stages(elect_winners(body, sizes), _interchange_sums)
    facts = Facts(SymbolicInts.of(body, sizes, wraps=False)).given(*checked)

    def change(stage: ir.Stage) -> list[ir.Statement]:
        free = _only_accumulated(stage)
        if not atomics or not any(map(_rounds_by_order, free)):
            return _schedule_reproducibly(facts, stage) if scatters(stage) else [stage]
        buffers = names(store.buffer for store in free)
        remark(f"accumulates into {buffers} by atomics, but not in deterministic mode")
        quick = _make_atomic(stage, free)
        quick = clone_stage(serialize(quick, owner_computes.colliding_indices(quick)))
        reproducible = ir.Block.of(*_schedule_reproducibly(facts, stage))
        return [ir.If(_IS_DETERMINISTIC, reproducible, ir.Block.of(quick), ())]

    return ir.map_stages(body, change)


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


def _schedule_reproducibly(facts: Facts, stage: ir.Stage) -> list[ir.Statement]:
    free = _only_accumulated(stage)
    if exact := [store for store in free if not _rounds_by_order(store)]:
        buffers = names(store.buffer for store in exact)
        remark(f"accumulates into {buffers} by atomics, whose order cannot matter")
    launches = _order_floats(facts, _make_atomic(stage, exact))
    launches = privatize(stage, launches) if free else launches
    return ir.when(ir.has_iterations(ir.ranges(stage)), *launches)


def _order_floats(facts: Facts, whole: ir.Stage) -> list[ir.Statement]:
    host = ir.Builder(binds_reads=True)
    stage, expanded = expand_axes(host, whole)
    sorts = _sort(facts, stage, expanded)
    if expanded and any(s.collides and s not in sorts for s in stores(stage)):
        host, stage, sorts = ir.Builder(), whole, _sort(facts, whole, {})
    if buffers := names(store.buffer for store in sorts):
        choice = f"sorts the terms by their element of {buffers}"
        remark(f"{choice}, to sum each run in fixed chunks")

    taken = list(sorts.values())
    left = [store for store in _only_accumulated(stage) if store not in sorts]
    wide = {s.buffer for s in left if not s.collides.isdisjoint(stage.indices)}
    sums = [s for s in left if s.buffer in wide and s.combine is builtins.ADD]
    if sums and stored_buffers(stage).isdisjoint(loaded_buffers(stage)):
        taken.append(sum_in_fixed_point(stage, sums))

    rest = replace_stores(stage, *taken)
    checked = {check for each in taken for check in each.checks}
    is_needed = stores(rest) or not checked.issuperset(ir.find(ir.Check, stage))
    rest = owner_computes.serialize_collisions(rest, is_slow=True)
    launches = surround(drop_unused_axes(rest) if is_needed else [], *taken)
    return [*host.statements, *launches]


def _sort(
    facts: Facts, stage: ir.Stage, expanded: dict[ir.Var, Expansion]
) -> dict[ir.Store, Replacement]:
    """For the tensors all of whose stores can be sorted."""
    sorts, unsorted = {}, set()
    for store in _only_accumulated(stage):
        key = find_sort_key(facts, stage, store, expanded)
        if found := key and sort_and_reduce(stage, store, key):
            sorts[store] = found
        else:
            unsorted.add(store.buffer)
    return {s: each for s, each in sorts.items() if s.buffer not in unsorted}
