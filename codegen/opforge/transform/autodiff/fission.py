"""Loop fission: each gradient whose accumulations collide gets a nest of its own.

Its collisions then slow no other gradient, and it costs nothing when it is not wanted.
Column sums, as in a norm's backward, stay: the scheduler runs them with the rows.

The scheduler turns such a nest into a gather, in which each element recomputes its
terms. In a convolution, that would repeat the forward pass for every tap. So the first
nest spills the costly values that terms share to temporaries, and the later ones reload
them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, stored_buffers
from opforge.analysis.dependence import MayAlias
from opforge.analysis.loop_nests import (
    column_sums,
    perfect_nest,
    scattered_buffers,
    walk_with_nests,
)
from opforge.loops.fission import filter_stores
from opforge.opt.cse import simplify
from opforge.opt.dce import eliminate_dead_stores
from opforge.transform.autodiff.loop_builders import wrap_in_loops
from opforge.transform.autodiff.tape import Tapes

# From this cost, a value is cheaper to read back than to compute several times.
_COSTLY = 24


def distribute_loops(
    work: ir.Block, gradients: Collection[ir.Buffer], may_alias: MayAlias, tapes: Tapes
) -> ir.Block:
    statements: list[ir.Statement] = []
    for stage in work.statements:
        if isinstance(stage, ir.For) and stage.is_grid:
            known = len(tapes.declared)
            parts = _distribute(stage, gradients, may_alias, tapes)
            statements += [*tapes.declared[known:], *parts]
        else:
            statements.append(stage)
    return simplify(ir.Block(tuple(statements)))


def _distribute(
    stage: ir.For, gradients: Collection[ir.Buffer], may_alias: MayAlias, tapes: Tapes
) -> list[ir.Statement]:
    loops = perfect_nest(stage)
    body = loops[-1].body.statements
    if stored_buffers(stage) & loaded_buffers(stage) or not all(
        map(tapes.trip_count, loops)
    ):
        return [stage]
    columns = column_sums(loops[-1].body)
    later = [
        own
        for own in _colliding_stores(stage, gradients, may_alias)
        if own[0] not in columns
    ]
    moved = [store for own in later for store in own]
    scattered = scattered_buffers(stage)
    gathered = [store for store in moved if store.buffer.root not in scattered]

    def adding(stores: list[ir.Store]) -> tuple[ir.Statement, ...]:
        own = filter_stores(body, stores.__contains__)
        return eliminate_dead_stores(ir.Block(own), stored_buffers(*stores)).statements

    shared = _values_to_spill(adding(gathered))
    spills = {
        var: tape for var in shared if (tape := tapes.make(var, loops, is_data=True))
    }
    first = [
        *filter_stores(body, lambda store: store not in moved),
        *(tape.store(var) for var, tape in spills.items()),
    ]
    parts = [first]
    for own in later:
        parts.append([])
        reloaded = spills if own[0] in gathered else {}
        for statement in adding(own):
            known = (var for var in ir.defined(statement) if var in reloaded)
            parts[-1] += [statement, *(spills[var].load(var) for var in known)]
    return [wrap_in_loops(loops, part) for part in parts]


def _colliding_stores(
    stage: ir.For, gradients: Collection[ir.Buffer], may_alias: MayAlias
) -> Iterator[list[ir.Store]]:
    """The stores into each such gradient, but for a deeper one that is alone."""
    stores: dict[ir.Buffer, dict[ir.Store, int]] = defaultdict(dict)
    for store, nest in walk_with_nests(ir.Block((stage,))):
        if isinstance(store, ir.Store) and store.buffer.root in gradients:
            stores[store.buffer.root][store] = len(nest)
    for depths in stores.values():
        own = list(depths)
        if all(store.combine for store in own) and any(
            may_alias(a, b) for at, a in enumerate(own) for b in own[at:]
        ):
            deepest, *rest = sorted(own, key=lambda store: -depths[store])
            is_alone = rest and depths[rest[0]] < depths[deepest]
            yield rest if is_alone and not may_alias(deepest, deepest) else own


def _values_to_spill(statements: tuple[ir.Statement, ...]) -> list[ir.Var]:
    """The last costly values that more than one term depends on."""
    reads = {s: ir.free_variables(s) for s in statements}
    slices: dict[ir.Var, set[ir.Statement]] = defaultdict(set)
    for statement in statements:
        own = {statement}.union(*(slices[var] for var in reads[statement]))
        slices.update(dict.fromkeys(ir.defined(statement), own))

    found: list[ir.Var] = []
    terms: dict[ir.Var, set[tuple[ir.Statement, int]]] = defaultdict(set)
    for statement in reversed(statements):
        served: set[tuple[ir.Statement, int]] = {
            (store, run)
            for store, nest in walk_with_nests(ir.Block((statement,)))
            if isinstance(store, ir.Store)
            for run in range(2 if nest else 1)
        }
        for var in ir.defined(statement):
            if len(terms[var]) > 1 and sum(map(_cost, slices[var])) >= _COSTLY:
                found.append(var)
            else:
                served |= terms[var]
        for var in reads[statement]:
            terms[var] |= served
    return found


def _cost(statement: ir.Statement) -> int:
    if any(isinstance(s, ir.For | ir.Loop) for s in ir.within(statement)):
        return _COSTLY
    floats = (e for e in ir.all_expressions(ir.Block((statement,))) if e.type.is_float)
    return ir.cost(*floats) + sum(isinstance(s, ir.Load) for s in ir.within(statement))
