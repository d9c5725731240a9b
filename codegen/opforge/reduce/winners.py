"""Lets only the last of the stores that data aims at one element run, on a GPU.

Each store's iterations are numbered in loop order, and their keys are listed. The
runtime flags the highest number of each key. The stage then runs as it was written,
with each store under its flag. All of that grows with the number of keys, whatever the
size of the tensor.

A loop whose bounds are data is numbered as if it ran over all of an axis that its index
subscripts.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import pairwise

from opforge import ir
from opforge.analysis.accesses import Site, loaded_buffers, sites, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir.remarks import names, remark
from opforge.lower.segments import holding
from opforge.opt.dce import eliminate_dead_stores
from opforge.opt.slicing import clone
from opforge.reduce.in_turn import apply_in_turn
from opforge.reduce.paths import Guard, Layer, condition, flatten, follow
from opforge.reduce.rivals import Rivals, find_keys, group_rivals
from opforge.spec.dtypes import DType
from opforge.spec.limits import MAX_AXES

# The threads that list the keys of one loop whose bounds are data.
_SHARERS = 32

_Spans = dict[ir.Range, tuple[ir.Expr, ir.Expr]]
"""For each loop that competes, the number of an iteration, and a bound on those."""


def elect_winners(body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    """The stores whose keys cannot be listed ahead still collide afterwards."""
    if not any(map(_is_directed, stores(*body.statements))):
        return body
    ints = SymbolicInts.of(body, sizes, wraps=True)

    def change(stage: ir.Stage) -> list[ir.Statement]:
        elections: dict[Hashable, _Election] = {}
        guarded: dict[ir.Store, list[ir.Statement]] = {}
        for rivals, spans in _listable(ints, stage):
            own = _Election(stage, rivals, spans)
            own = elections.setdefault(own.signature(ints), own)
            for store, position in zip(rivals.stores, own.positions, strict=True):
                wins = ir.Load.of(own.wins, [position], "is_last")
                alone = replace(store, collides=frozenset())
                guarded[store] = [wins, *ir.when(wins.var, alone)]
        if not guarded:
            return [stage]
        buffers = names(store.buffer for store in guarded)
        remark(f"lists the keys of {buffers}, so that only the last store to each runs")
        inner = ir.rewrite_each(ir.Store, stage.body, lambda s: guarded.get(s, [s]))
        ahead = (s for election in elections.values() for s in election.launches())
        launches: list[ir.Statement] = [*ahead, replace(stage, body=inner)]
        if in_turn := apply_in_turn(host := ir.Builder(), stage):
            launches = [*host.statements, in_turn.or_else(*launches)]
        return ir.when(ir.has_iterations(ir.ranges(stage)), *launches)

    return ir.map_stages(body, change)


def _is_directed(access: ir.Access) -> bool:
    return isinstance(access, ir.Store) and bool(access.collides) and not access.combine


def _listable(ints: SymbolicInts, stage: ir.Stage) -> Iterator[tuple[Rivals, _Spans]]:
    flow, read = Dataflow(stage), loaded_buffers(stage)
    directed = [site for site in sites(stage) if _is_directed(site.access)]
    for root in dict.fromkeys(site.access.buffer.root for site in directed):
        # A point that reads the tensor may see its own store before that is replaced.
        own = [s for s in directed if s.access.buffer.root is root and root not in read]
        for group in group_rivals(ints, own):
            loose = {i for s in stores(*(g.access for g in group)) for i in s.collides}
            rivals = find_keys(ints, stage, group, loose)
            if not rivals or not all(_can_list(flow, rivals, site) for site in group):
                continue
            if (spans := _spans(ints, stage, rivals)) is not None:
                yield rivals, spans


def _can_list(flow: Dataflow, rivals: Rivals, site: Site) -> bool:
    """Whether each iteration can find its key alone."""
    return (
        rivals.sources.isdisjoint(var for loop in site.loops for var in loop.carried)
        and len(rivals.loops(site)) < MAX_AXES
        and _path(flow, rivals, site) is not None
    )


def _spans(ints: SymbolicInts, stage: ir.Stage, rivals: Rivals) -> _Spans | None:
    """None if the host cannot bound some loop."""
    flow, spans = Dataflow(stage), _Spans()
    for site in rivals.sites:
        passed = [*(s for step in site.path for s in step.before), site.access]
        for loop in rivals.loops(site):
            sizes = [
                each.buffer.shape[each.subscripts.index(loop.index)]
                for each in passed
                if isinstance(each, ir.Access) and loop.index in each.subscripts
            ]
            if flow.is_fixed(loop.index):
                spans[loop] = loop.index - loop.start, ir.trip_count(loop)
            elif not sizes:
                return None
            elif loop not in spans:
                spans[loop] = loop.index, sizes[0]
            elif spans[loop][1] not in sizes:
                return None
    # The items of segments come in order, so the segment adds nothing to their number.
    first, nests = rivals.sites[0], list(map(rivals.loops, rivals.sites))
    for outer, items in pairwise(nests[0]):
        is_shared = all((outer, items) in pairwise(nest) for nest in nests)
        found = holding(ints, stage, first, items.index)
        if is_shared and any(each.loops == (outer,) for each in found):
            spans[outer] = ir.ZERO, ir.ONE
    return spans


def _path(flow: Dataflow, rivals: Rivals, site: Site) -> list[Layer] | None:
    """What leads to a key, at the first element of its row.

    None if a check on the way, which a later load may rest on, needs the stage to run.
    """
    whole, wanted, end = flatten(site.path), set(ir.variables(*rivals.key(site))), 0
    for length, layer in enumerate(whole, start=1):
        if isinstance(layer, ir.Range):
            is_needed = layer.index in wanted or not flow.is_fixed(layer.index)
        else:
            is_needed = isinstance(layer, Guard) or bool(wanted & {*ir.defined(layer)})
        end = length if is_needed else end
    written = {store.buffer.root for store in stores(site.around[0])}
    for var in flow.sources(*map(condition, whole[:end])) - flow.ranges.keys():
        source = flow.definitions[var]
        if source in site.around or written & loaded_buffers(source):
            return None
    path: list[Layer] = []
    for layer in whole[:end]:
        if not isinstance(layer, ir.Range) or not flow.is_fixed(layer.index):
            path.append(layer)
        elif layer.index in rivals.rows:
            path += Guard(condition(layer)), ir.Let(layer.index, layer.start)
    return path


class _Election:
    def __init__(self, stage: ir.Stage, rivals: Rivals, spans: _Spans) -> None:
        self.flow, self.host = Dataflow(stage), ir.Builder()
        self.rivals, self.spans = rivals, spans
        count, self.positions = self._number(rivals.sites, 0)
        count = self.count = self.host.bind(count, "stores")
        self.elements = self.host.bind(ir.product(rivals.sizes), "elements")
        self.keys = ir.scratch("keys", DType.i64, [count], self.elements)
        self.wins = ir.scratch("wins", DType.bool, [count])

    def _number(self, own: list[Site], depth: int) -> tuple[ir.Expr, list[ir.Expr]]:
        """How often some stores run within their first loops, and each one's turn."""
        parts: dict[ir.Range | Site, list[Site]] = {}
        for site in own:
            inner = self.rivals.loops(site)[depth:]
            parts.setdefault(inner[0] if inner else site, []).append(site)
        total: ir.Expr = ir.ZERO
        positions: list[ir.Expr] = []
        for loop, inside in parts.items():
            if isinstance(loop, Site):
                positions.append(total)
                total += 1
                continue
            size, turns = self._number(inside, depth + 1)
            iteration, count = self.spans[loop]
            positions += (total + iteration * size + turn for turn in turns)
            total += count * size
        return total, positions

    def signature(self, ints: SymbolicInts) -> Hashable:
        """Equal for groups with the same winners, such as through one index tensor."""
        parts: list[Hashable] = [*map(ints.value, self.rivals.sizes)]
        for site, position in zip(self.rivals.sites, self.positions, strict=True):
            path = _path(self.flow, self.rivals, site) or []
            tests = (layer.condition for layer in path if isinstance(layer, Guard))
            parts += (
                ir.structural_key(position),
                tuple(self.rivals.loops(site)),
                tuple(map(ints.value, self.rivals.key(site))),
                frozenset(map(ints.value, tests)),
            )
        return tuple(parts)

    def launches(self) -> list[ir.Statement]:
        return [
            *self.host.statements,
            *map(ir.declare, (self.keys, self.wins)),
            *([] if self._is_dense() else [self._clear_keys()]),
            *map(self._list_keys, self.rivals.sites, self.positions),
            ir.Routine("flag_last", (self.keys, self.wins), (self.elements,)),
        ]

    def _is_dense(self) -> bool:
        """Whether every position belongs to an iteration."""
        return all(self.flow.is_fixed(loop.index) for loop in self.spans)

    def _blank(self, position: ir.Expr) -> list[ir.Statement]:
        """An iteration that never reaches the store has a key past the last element."""
        return [ir.Store(self.keys, (position,), self.elements)]

    def _clear_keys(self) -> ir.Stage:
        position = ir.index("position")
        body = ir.Block.of(*self._blank(position))
        return ir.Stage((position,), (self.count,), body, ir.Schedule())

    def _list_keys(self, site: Site, position: ir.Expr) -> ir.Stage:
        loops = [r for r in self.rivals.loops(site) if self.flow.is_fixed(r.index)]
        grid = [ir.Range(replace(r.index), ir.ZERO, ir.trip_count(r)) for r in loops]
        pairs = zip(loops, grid, strict=True)
        parts = [ir.cast(part, DType.i64) for part in self.rivals.key(site)]
        sizes = self.rivals.sizes
        inside = map(ir.in_range, parts, [ir.ZERO] * len(parts), sizes)
        keyed = ir.Store(self.keys, (position,), ir.linearize(parts, sizes))
        listing = ir.when(ir.every(inside), keyed)
        path, shared = _path(self.flow, self.rivals, site) or [], list[ir.Range]()
        for layer in reversed(path):
            if not isinstance(layer, ir.Range):
                listing = follow([layer], *listing)
                continue
            start = ir.maximum(layer.start, 0)
            stop = ir.maximum(ir.minimum(layer.stop, self.spans[layer][1]), start)
            loop = ir.Range(layer.index, start, stop)
            if not shared:
                shared = [ir.Range(ir.index("sharer"), ir.ZERO, ir.integer(_SHARERS))]
                count = ir.ceil_divide(stop - start - shared[0].index, shared[0].stop)
                loop = ir.Range(ir.index("step"), ir.ZERO, count)
                item = start + shared[0].index + loop.index * _SHARERS
                listing.insert(0, ir.Let(layer.index, item))
            listing = [loop.loop(*listing)]
        body = ir.Block.of(
            *(ir.Let(loop.index, loop.start + axis.index) for loop, axis in pairs),
            *(self._blank(position) if self._is_dense() else ()),
            *listing,
        )
        body = eliminate_dead_stores(body, [self.keys])
        return ir.Stage.over(
            [*grid, *shared], clone(body), ir.Schedule(is_listing=True)
        )
