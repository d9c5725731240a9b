"""Finds the stores that overwrite what a kernel has loaded or stored before."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from opforge import ir
from opforge.analysis.dependence import MayAlias
from opforge.analysis.loop_nests import is_sequential, perfect_nest, walk_with_nests
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Location


class Overwrites:
    def __init__(
        self, work: ir.Block, active: frozenset[Location], may_alias: MayAlias
    ) -> None:
        self._work, self._active, self._may_alias = work, active, cache(may_alias)
        self.nests = {
            s: n for s, n in walk_with_nests(work) if isinstance(s, ir.Access)
        }
        self._positions = {access: at for at, access in enumerate(self.nests)}
        self._initialized = {
            s.buffer for s in work.statements if isinstance(s, ir.Declare) and s.start
        }

    def stores(self, root: ir.Buffer) -> list[ir.Store]:
        return [
            s for s in self.nests if isinstance(s, ir.Store) and s.buffer.root is root
        ]

    def loads(self, root: ir.Buffer) -> list[ir.Load]:
        """The active loads from a buffer."""
        every = (s for s in self.nests if isinstance(s, ir.Load))
        return [s for s in every if s.buffer.root is root and s.var in self._active]

    def clobbering_store(self, load: ir.Load) -> ir.Store | None:
        """A store that may overwrite what a load has read."""
        stores = self.stores(load.buffer.root)
        later = next((s for s in stores if self._may_follow(s, load)), None)
        if later and load.buffer.root not in self._initialized:
            # No load precedes an element's first store, so it takes two to clobber.
            pairs = ((a, b) for a in stores for b in stores)
            return later if any(self._may_follow(*pair) for pair in pairs) else None
        return later

    def killed_stores(self, store: ir.Store) -> Iterator[ir.Store]:
        """The stores of active values that this one may overwrite."""
        for earlier in () if store.combine else self.stores(store.buffer.root):
            is_active = not self._active.isdisjoint(rules.sources(earlier.value))
            if is_active and self._may_follow(store, earlier):
                yield earlier

    def _may_follow(self, store: ir.Store, other: ir.Access) -> bool:
        # Iterations of a race-free grid touch only their own elements.
        shared = (loop for loop in self.nests[store] if loop in self.nests[other])
        is_later = self._positions[store] > self._positions[other]
        return (is_later or any(map(is_sequential, shared))) and self._may_alias(
            other, store
        )

    def copy_into(self, result: ir.Buffer) -> tuple[ir.Load, ir.Store] | None:
        """The copy of an argument that starts a result, if later stores only update it.

        No two of those may alias, and the argument must be read only at the elements
        that they store. Its gradient is then the result's, with the same elements
        updated.
        """
        stores = self.stores(result)
        if not stores or stores[0].combine or self.loads(result):
            return None
        first, *updates = stores
        blocks = [b for s in ir.walk(self._work) for b in ir.blocks(s)]
        siblings = {s: block.statements for block in blocks for s in block.statements}
        match siblings.get(first):
            case [ir.Load(var, source, subscripts) as load, _] if (
                var is first.value
                and source.is_read_only
                and source.groups == result.groups
                and subscripts == first.subscripts
                and self._covers_buffer(first)
                and all(a is b for a, b in zip(source.shape, result.shape, strict=True))
            ):
                pass
            case _:
                return None
        if any(
            store.combine or set(self.killed_stores(store)) - {first}
            for store in updates
        ):
            return None
        for read in self.loads(source):
            stores_nearby = (s for s in siblings.get(read, ()) if s in updates)
            if read is not load and not any(
                is_same_element(read, s) for s in stores_nearby
            ):
                return None
        return load, first

    def _covers_buffer(self, store: ir.Store) -> bool:
        outermost = self.nests[store][0] if self.nests[store] else None
        if not isinstance(outermost, ir.For) or outermost not in self._work.statements:
            return False
        loops = perfect_nest(outermost)
        return (
            store in loops[-1].body.statements
            and all(loop.is_grid and loop.start is ir.ZERO for loop in loops)
            and tuple(loop.index for loop in loops) == store.subscripts
            and tuple(loop.stop for loop in loops) == store.buffer.root.shape
        )


def is_same_element(a: ir.Statement, b: ir.Statement) -> bool:
    """Whether two accesses, to buffers of one shape, have the same subscripts."""
    return (
        isinstance(a, ir.Access)
        and isinstance(b, ir.Access)
        and a.buffer.groups == b.buffer.groups
        and a.subscripts == b.subscripts
    )
