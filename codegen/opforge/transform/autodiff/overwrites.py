"""Finds the stores that overwrite what a kernel has loaded or stored before."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache

from opforge import ir
from opforge.analysis.accesses import Site, sites
from opforge.analysis.dependence import candidate_pairs, may_meet, may_meet_later
from opforge.analysis.loop_nests import is_sequential, perfect_nest
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Active
from opforge.transform.autodiff.normalize import NormalForm


@dataclass(frozen=True)
class Copy:
    """A loop that copies an argument into a result, which later stores only update."""

    loop: ir.For
    source: ir.Buffer
    rereads: set[ir.Store]
    """The updates beside which the argument is read at the same element."""


class Overwrites:
    def __init__(self, code: NormalForm, active: Active) -> None:
        self._code, self._active, self._ints = code, active, code.ints()
        self._initialized = {b for b, s in code.declarations().items() if s.start}
        self.sites = {site.access: site for site in sites(*code.whole.statements)}
        self._positions = {access: at for at, access in enumerate(self.sites)}
        self._accesses: dict[ir.Buffer, list[ir.Access]] = defaultdict(list)
        for access in self.sites:
            self._accesses[access.buffer.root].append(access)
        self._rivals: dict[ir.Access, list[ir.Store]] = defaultdict(list)
        """For each access, the stores that a quick test cannot part from it."""
        for own in (o for root, o in self._accesses.items() if not root.is_read_only):
            for a, b in candidate_pairs(self._ints, [self.sites[each] for each in own]):
                for site, other in dict.fromkeys([(a, b), (b, a)]):
                    if isinstance(other.access, ir.Store):
                        self._rivals[site.access].append(other.access)
        self._may_follow = cache(self._find_if_follows)
        self._is_stored_twice = cache(self._find_second_store)

    def stores(self, root: ir.Buffer) -> list[ir.Store]:
        return ir.find(ir.Store, *self._accesses[root])

    def loads(self, root: ir.Buffer) -> list[ir.Load]:
        """The active loads from a buffer."""
        every = ir.find(ir.Load, *self._accesses[root])
        return [load for load in every if load.var in self._active]

    def clobbering_store(self, load: ir.Load) -> ir.Store | None:
        """A store that may overwrite what a load has read."""
        later = next((s for s in self._rivals[load] if self._may_follow(s, load)), None)
        return later if later and self._is_stored_twice(load.buffer.root) else None

    def is_overwritten(self, store: ir.Store) -> bool:
        return any(self._may_follow(other, store) for other in self._rivals[store])

    def killed_stores(self, store: ir.Store) -> Iterator[ir.Store]:
        """The stores of active values that this one may overwrite."""
        for earlier in () if store.combine else self._rivals[store]:
            is_active = not self._active.isdisjoint(rules.sources(earlier.value))
            if is_active and self._may_follow(store, earlier):
                yield earlier

    def _find_second_store(self, root: ir.Buffer) -> bool:
        """No load precedes an element's first value, so it takes two to clobber."""
        pairs = ((a, b) for a in self.stores(root) for b in self._rivals[a])
        return root in self._initialized or any(self._may_follow(*p) for p in pairs)

    def _find_if_follows(self, store: ir.Store, other: ir.Access) -> bool:
        # Iterations of a race-free grid touch only their own elements.
        a, b = self.sites[other], self.sites[store]
        repeats = any(is_sequential(loop) for loop in a.loops if loop in b.loops)
        is_later = self._positions[store] > self._positions[other]
        if not (is_later or repeats) or not may_meet(self._ints, a, b):
            return False
        return not repeats or may_meet_later(self._ints, a, b, is_later)

    def copy_into(self, result: ir.Buffer) -> Copy | None:
        """No two updates may alias, and each read of the argument must be beside one.

        Its gradient is then the result's, with the same elements updated.
        """
        first, *updates = self.stores(result)
        loop = self.sites[first].path[0].statement
        if not isinstance(loop, ir.For) or not (load := _copied_load(loop, first)):
            return None
        clashes = (s.combine or {*self.killed_stores(s)} - {first} for s in updates)
        if self.loads(result) or any(clashes):
            return None
        others = (each for each in self.loads(load.buffer) if each is not load)
        reads = {_place(self.sites[each]) for each in others}
        places = {_place(self.sites[store]): store for store in updates}
        if not reads <= places.keys():
            return None
        return Copy(loop, load.buffer, {places[place] for place in reads})


def _copied_load(outermost: ir.For, store: ir.Store) -> ir.Load | None:
    """The load in a nest that does nothing but copy the whole of an argument."""
    loops, result = perfect_nest(outermost), store.buffer.root
    is_whole = (
        all(loop.is_grid and ir.is_number(loop.start, 0) for loop in loops)
        and tuple(loop.index for loop in loops) == store.subscripts
        and tuple(loop.stop for loop in loops) == result.shape
    )
    match loops[-1].body.statements:
        case [ir.Load(store.value, source, at) as load, last] if last is store:
            is_alike = (source.shape, source.groups) == (result.shape, result.groups)
            is_plain = at == store.subscripts and not store.combine
            if is_whole and is_alike and is_plain and source.is_read_only:
                return load
    return None


def _place(site: Site) -> Hashable:
    """Equal for accesses that stand in one block, and reach the same element."""
    block = [(step.statement, step.side) for step in site.path[-2:-1]]
    subscripts = map(ir.structural_key, site.access.subscripts)
    return *block, site.access.buffer.groups, *subscripts
