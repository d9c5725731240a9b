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
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from opforge import ir
from opforge.analysis.accesses import accesses, loads, sites, stores
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.ir.remarks import Slowdown, names, remark
from opforge.loops.reorder import drop_unused_axes
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone
from opforge.reduce import owner_computes, privatize, ragged
from opforge.reduce.expanded_versions import Expansion, expansion
from opforge.reduce.fixed_point import FixedPoint
from opforge.reduce.rematerialize import replace_stores
from opforge.reduce.sort_keys import find_sort_key
from opforge.reduce.sort_reduce import SortedSum, sort_and_reduce
from opforge.spec.dtypes import DType
from opforge.spec.limits import MAX_AXES

_IS_DETERMINISTIC = ir.Read(0, "is_deterministic", DType.bool, ir.Field.SETTING)
_RUNS_TWICE = Slowdown(
    "the cells of a sum cannot be listed ahead, so the body runs twice and every term "
    "is atomic",
    "give the loops around the '+=' bounds that do not depend on data, or allow "
    "'accumulate: atomic'",
)


def scatters(*statements: ir.Statement) -> bool:
    return any(store.collides for store in stores(*statements))


def rounds_by_order(store: ir.Store) -> bool:
    is_extreme = store.combine in builtins.EXTREMES
    return store.buffer.type.is_float and not is_extreme


def can_vary(*statements: ir.Statement) -> bool:
    """Whether two runs may round differently."""
    return any(
        store.is_atomic
        and store.buffer.role is not ir.Role.SCRATCH
        and rounds_by_order(store)
        for store in stores(*statements)
    )


def schedule_scatters_on_cpu(body: ir.Block) -> ir.Block:
    return ir.map_stages(
        body, lambda s: owner_computes.stream_rows(s) if scatters(s) else [s]
    )


def schedule_scatters_on_gpu(
    body: ir.Block, sizes: frozenset[ir.Var], checked: list[ir.Expr], atomics: bool
) -> ir.Block:
    """`checked` holds on the host. `atomics` allows them for floats."""
    body = ir.map_stages(body, _interchange_ragged)
    facts = Facts(SymbolicInts.of(body, sizes, wraps=False)).given(*checked)

    def change(stage: ir.Stage) -> list[ir.Statement]:
        if not scatters(stage):
            return [stage]
        free = _only_accumulated(stage)
        if not atomics or not any(rounds_by_order(s) and s.collides for s in free):
            return _schedule_reproducibly(facts, stage)
        buffers = names(store.buffer for store in free)
        remark(f"accumulates into {buffers} by atomics, but not in deterministic mode")
        kept_apart = _schedule_reproducibly(facts, stage)
        quick = clone(
            ir.Block((owner_computes.serialize_collisions(_make_atomic(stage, free)),))
        )
        return [ir.If(_IS_DETERMINISTIC, ir.Block(tuple(kept_apart)), quick, ())]

    return ir.map_stages(body, change)


def _interchange_ragged(stage: ir.Stage) -> list[ir.Statement]:
    free = _only_accumulated(stage)
    is_sum = any(map(rounds_by_order, free)) and len(free) == len(stores(stage))
    return (ragged.interchange_ragged(stage) if is_sum else None) or [stage]


def _only_accumulated(stage: ir.Stage) -> list[ir.Store]:
    """The stores into each tensor that collides and has no other use in the stage."""
    found: list[ir.Store] = []
    for first in {s.buffer.root: s for s in stores(stage) if s.collides}.values():
        own = [a for a in accesses(stage) if a.buffer.root is first.buffer.root]
        alike = [
            store
            for store in stores(*own)
            if (store.buffer, store.combine) == (first.buffer, first.combine)
        ]
        found += alike if len(alike) == len(own) else []
    return found


def _make_atomic(stage: ir.Stage, chosen: list[ir.Store]) -> ir.Stage:
    def change(statement: ir.Statement) -> list[ir.Statement]:
        if isinstance(statement, ir.Store) and statement in chosen:
            return [replace(statement, collides=frozenset(), is_atomic=True)]
        return [statement]

    return replace(stage, body=ir.rewrite(stage.body, change))


def _schedule_reproducibly(facts: Facts, stage: ir.Stage) -> list[ir.Statement]:
    free = _only_accumulated(stage)
    match [site for site in sites(stage) if isinstance(site.access, ir.Store)]:
        case [site] if free and privatize.suits(stage, site):
            remark(
                f"where {free[0].buffer.name} has few cells, sums in shared memory, a "
                "copy for each fixed chunk"
            )
            otherwise = _Strategy(facts, stage).statements()
            launches = privatize.privatize_or(stage, free[0], otherwise)
        case _:
            launches = _Strategy(facts, stage).statements()
    return ir.when(ir.every(n > 0 for n in stage.extents), *launches)


@dataclass
class _Strategy:
    facts: Facts
    stage: ir.Stage
    sorts: dict[ir.Store, SortedSum] = field(default_factory=dict)
    fixed: dict[ir.Buffer, FixedPoint] = field(default_factory=dict)

    def statements(self) -> list[ir.Statement]:
        exact = [s for s in _only_accumulated(self.stage) if not rounds_by_order(s)]
        whole = self.stage = _make_atomic(self.stage, exact)
        host, expansions = self._expand()
        if not self._choose(expansions) and expansions:
            self.stage, host = whole, []
            self._choose([])
        self._remark(exact)
        return [
            *host,
            *(statement for each in self.sorts.values() for statement in each.ahead),
            *(statement for each in self.fixed.values() for statement in each.ahead()),
            *self._first_stage(),
            *(statement for each in self.sorts.values() for statement in each.summing),
            *self._second_stage(),
        ]

    def _remark(self, exact: list[ir.Store]) -> None:
        if buffers := names(store.buffer for store in exact):
            remark(f"accumulates into {buffers} by atomics, whose order cannot matter")
        if buffers := names(store.buffer for store in self.sorts):
            remark(
                f"sorts the terms by their cell of {buffers}, to sum each run in fixed "
                "chunks"
            )
        if buffers := names(self.fixed):
            remark(
                f"adds each term of {buffers} as a fixed-point integer, scaled by its "
                "cell's largest",
                _RUNS_TWICE,
            )

    def _expand(self) -> tuple[list[ir.Statement], list[Expansion]]:
        host, found = ir.Builder(binds_reads=True), []
        for index in self.stage.indices if scatters(self.stage) else ():
            each, loops = expansion(self.stage, index), ir.ranges(self.stage)
            if not each or len(loops) >= MAX_AXES:
                continue
            each = replace(each, is_expanded=host.bind(each.is_expanded, "is_expanded"))
            place = self.stage.indices.index(index)
            loops[place : place + 1] = each.loops(ir.ZERO, loops[place].stop)
            extents = tuple(host.bind(loop.stop, "extent") for loop in loops)
            indices = tuple(loop.index for loop in loops)
            self.stage = ir.Stage(indices, extents, each.applied(self.stage.body))
            found.append(each)
        return host.statements, found

    def _choose(self, expansions: list[Expansion]) -> bool:
        """Says whether everything is sorted."""
        stage = self.stage
        self.sorts, self.fixed = {}, {}
        free = [store for store in _only_accumulated(stage) if not store.is_atomic]
        written = {store.buffer.root for store in stores(stage)}
        can_repeat = written.isdisjoint(load.buffer.root for load in loads(stage))
        everywhere = {site.access: site for site in sites(stage)}
        for buffer in dict.fromkeys(store.buffer for store in free):
            own, found = [store for store in free if store.buffer is buffer], {}
            for store in own:
                key = find_sort_key(self.facts, stage, everywhere[store], expansions)
                if key and (each := sort_and_reduce(stage, key)):
                    found[store] = each
            is_wide = any(index in s.collides for s in own for index in stage.indices)
            if len(found) == len(own):
                self.sorts |= found
            elif is_wide and can_repeat and own[0].combine is builtins.ADD:
                self.fixed[buffer] = FixedPoint.of(stage, own[0])
        return all(store in self.sorts for store in stores(stage) if store.collides)

    def _first_stage(self) -> list[ir.Statement]:
        """The stage itself, unless it would only repeat the checks of the sorts."""

        def instead(store: ir.Store) -> Iterable[ir.Statement]:
            if store.buffer in self.fixed:
                return [self.fixed[store.buffer].measuring(store)]
            return [] if store in self.sorts else [store]

        spills = [store for each in self.sorts.values() for store in each.spills]
        rest = replace_stores(self.stage, instead, spills)
        reported = {check for each in self.sorts.values() for check in each.reported}
        checks = {s for s in ir.within(self.stage) if isinstance(s, ir.Check)}
        if not stores(rest) and checks <= reported:
            return []
        owner_computes.remark_on_order(rest, is_slow=True)
        return drop_unused_axes(owner_computes.serialize_collisions(rest))

    def _second_stage(self) -> list[ir.Statement]:
        def instead(store: ir.Store) -> Iterable[ir.Statement]:
            found = self.fixed.get(store.buffer)
            return found.adding(store) if found else []

        if not self.fixed:
            return []
        adding = clone(
            eliminate_dead_code(ir.Block((replace_stores(self.stage, instead, []),)))
        )
        return [*adding.statements, *(each.finishing() for each in self.fixed.values())]
