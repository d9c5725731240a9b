"""Loop fission: each of several copies of a loop keeps some of its stores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice

from opforge import ir
from opforge.analysis.accesses import has_loop, loads, stored_buffers
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.loop_nests import perfect_nest, walk_with_nests
from opforge.loops.materialize import WORTH_STORING, Table, follows_one_index
from opforge.opt.dce import eliminate_dead_stores


def filter_stores(
    statements: Iterable[ir.Statement], keep: Callable[[ir.Store], bool]
) -> tuple[ir.Statement, ...]:
    block = ir.Block.of(*statements)
    return ir.rewrite_each(ir.Store, block, lambda s: [s] if keep(s) else []).statements


def distribute(
    grid: ir.For,
    parts: Sequence[set[ir.Store]],
    reloading: set[ir.Store],
    make_table: Callable[[ir.Var], Table | None],
) -> list[ir.Statement]:
    """A nest with the stores that are in no part, and then one for each part.

    The first spills the costly values that the stores in `reloading` share, and their
    parts load those. The grid must read nothing that it writes.
    See Note [Passes may repeat a variable].
    """
    loops = perfect_nest(grid)
    body, moved = loops[-1].body.statements, set[ir.Store]().union(*parts)

    def sliced(stores: Collection[ir.Store]) -> tuple[ir.Statement, ...]:
        own = ir.Block(filter_stores(body, stores.__contains__))
        return eliminate_dead_stores(own, stored_buffers(*stores)).statements

    shared = _values_to_spill(sliced(reloading), Dataflow(grid))
    spills = {var: table for var in shared if (table := make_table(var))}
    kept = filter_stores(body, lambda store: store not in moved)
    bodies = [[*kept, *(table.store(var) for var, table in spills.items())]]
    for part in parts:
        bodies.append([])
        reloaded = spills if part <= reloading else {}
        for statement in sliced(part):
            known = (var for var in ir.defined(statement) if var in reloaded)
            bodies[-1] += [statement, *(spills[var].load(var) for var in known)]
    ranges = [loop.range for loop in loops]
    return [nest for each in bodies for nest in ir.nest(ranges, *each)]


def _values_to_spill(
    statements: Sequence[ir.Statement], flow: Dataflow
) -> list[ir.Var]:
    """The last costly values that more than one store, or one in a loop, depends on.

    Both sets only have to reach a threshold, so they are cut off there. What follows
    from one index counts as free, since a table along that axis can hold it.
    """
    reads = {s: ir.free_variables(s) for s in statements}
    costs = {s: 0 if follows_one_index(flow, s) else _cost(s) for s in statements}
    slices: dict[ir.Var, set[ir.Statement]] = defaultdict(set)
    for statement in statements:
        own = {statement}.union(*(slices[var] for var in reads[statement]))
        own = set(islice(filter(costs.get, own), WORTH_STORING))
        slices.update(dict.fromkeys(ir.defined(statement), own))

    found: list[ir.Var] = []
    uses: dict[ir.Var, set[object]] = defaultdict(set)
    for statement in reversed(statements):
        served: set[object] = {
            (store, iteration)
            for store, nest in walk_with_nests(ir.Block.of(statement))
            if isinstance(store, ir.Store)
            for iteration in range(2 if nest else 1)
        }
        for var in ir.defined(statement):
            is_costly = sum(costs[s] for s in slices[var]) >= WORTH_STORING
            if is_costly and len(uses[var]) > 1:
                found.append(var)
            else:
                served |= uses[var]
        for var in reads[statement]:
            uses[var] = set(islice(uses[var] | served, 2))
    return found


def _cost(statement: ir.Statement) -> int:
    if has_loop(statement):
        return WORTH_STORING
    floats = (e for e in ir.all_expressions(ir.Block.of(statement)) if e.type.is_float)
    return ir.cost(*floats) + len(loads(statement))
