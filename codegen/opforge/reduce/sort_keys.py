"""Works out what a store's element depends on, so that only that need be sorted.

The loops around the store are of three kinds. A *row* loop is itself a subscript, which
the others ignore. Those others make up the *key*. The loops that decide it, or whether
it is computed at all, are the key's. Any other loop is summed inside a term.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, sites, stored_buffers
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.prover import Facts
from opforge.reduce.expanded_indices import Expansion
from opforge.reduce.paths import Guard, Layer, condition, flatten


@dataclass(frozen=True)
class Axis:
    """One subscript, as the sum of its part of the key and a row loop's index."""

    key: ir.Expr
    size: ir.Expr
    """Above every value of `key`."""
    row: ir.Range | None = None


@dataclass(frozen=True)
class SortKey:
    axes: list[Axis]
    loops: list[ir.Range]
    """The key's. The host knows their bounds."""
    path: list[Layer]
    prefix: list[Layer]
    """The start of the path. It gives the key, and tests no other loop's index."""

    @property
    def rows(self) -> list[ir.Range]:
        return [axis.row for axis in self.axes if axis.row]

    @property
    def count(self) -> ir.Expr:
        return ir.product(map(ir.trip_count, self.loops))

    @property
    def elements(self) -> ir.Expr:
        return ir.product(axis.size for axis in self.axes)


def find_sort_key(
    facts: Facts, stage: ir.Stage, store: ir.Store, expanded: Mapping[ir.Var, Expansion]
) -> SortKey | None:
    """None if the keys cannot be listed ahead. `facts` are the host's."""
    site = next(site for site in sites(stage) if site.access is store)
    if any(isinstance(statement, ir.Loop) for statement in site.around):
        return None
    flow, path = Dataflow(stage), flatten(site.path)
    axes = list(_axes(facts, flow, store, expanded))
    while True:
        used, end = _needs(flow, path, [axis.key for axis in axes])
        lost = [n for n, axis in enumerate(axes) if axis.row and axis.row.index in used]
        if not lost:
            break
        for n in lost:
            axes[n] = Axis(store.subscripts[n], store.buffer.shape[n])

    # What the stage carries or overwrites exists only while it runs.
    written, unknown = stored_buffers(stage), set[ir.Var]()
    for statement in ir.walk(stage.body):
        if statement in site.around or written & loaded_buffers(statement):
            unknown.update(ir.defined(statement))
    loops = [loop for loop in site.ranges if loop.index in used]
    if used & unknown or not all(flow.is_fixed(loop.index) for loop in loops):
        return None
    unknown |= {loop.index for loop in site.ranges} - used
    while end < len(path) and unknown.isdisjoint(flow.sources(condition(path[end]))):
        end += 1
    return SortKey(axes, loops, path, path[:end])


def _axes(
    facts: Facts, flow: Dataflow, store: ir.Store, expanded: Mapping[ir.Var, Expansion]
) -> Iterator[Axis]:
    """With a row loop wherever one may be. Its index must need no check."""
    rows: dict[ir.Expr, tuple[ir.Range, Axis]] = {
        index: (loop, Axis(ir.ZERO, ir.ONE, loop))
        for index, loop in flow.ranges.items()
        if flow.is_fixed(index) and ir.is_number(loop.start, 0)
    }
    for index, each in expanded.items():
        rows[index] = each.whole, Axis(each.keys.index, each.keys.stop, each.row)
    shape, groups = store.buffer.shape, store.buffer.groups
    for subscript, size, group in zip(store.subscripts, shape, groups, strict=True):
        axis = Axis(subscript, size)
        if subscript in rows and store.subscripts.count(subscript) == 1:
            loop, row = rows[subscript]
            inside = facts.given(ir.in_range(subscript, loop.start, loop.stop))
            if group or inside.proves(ir.in_range(subscript, ir.ZERO, size)):
                axis = row
        yield axis


def _needs(
    flow: Dataflow, path: list[Layer], keys: list[ir.Expr]
) -> tuple[frozenset[ir.Var], int]:
    """What the keys are computed from, and how much of the path that takes.

    A load may be in range only thanks to the tests ahead of it, so those count too.
    """
    wanted, end = set(ir.variables(*keys)), 0
    for length, layer in enumerate(path, start=1):
        if not isinstance(layer, Guard):
            own = [layer.index] if isinstance(layer, ir.Range) else ir.defined(layer)
            end = end if wanted.isdisjoint(own) else length
    return flow.sources(*keys, *map(condition, path[:end])), end
