"""Groups the plain stores that may overwrite one another, and finds their keys.

In `cache[slots[n], h, d] = ...`, every `n` writes the same *row* of elements, over `h`
and `d`. So one `n` wins the whole row, and only the *key*, `slots[n]`, is compared.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from opforge import ir
from opforge.analysis.accesses import Site, loaded_buffers, stored_buffers, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.dependence import candidate_pairs, may_meet
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.graphs import reachable
from opforge.lower.races import deciding


@dataclass(frozen=True)
class Rivals:
    sites: list[Site]
    """In the order of the source. Each path starts at the stage."""
    axes: list[int]
    """Those of the tensor that make up the key."""
    rows: frozenset[ir.Var]
    """The indices that run over a row. No key or condition depends on them."""
    sources: frozenset[ir.Var]
    """What the keys, and whether they are stored at all, are computed from."""

    @property
    def stores(self) -> list[ir.Store]:
        return stores(*(site.access for site in self.sites))

    @property
    def sizes(self) -> tuple[ir.Expr, ...]:
        return tuple(self.sites[0].access.buffer.shape[axis] for axis in self.axes)

    def key(self, site: Site) -> tuple[ir.Expr, ...]:
        return tuple(site.access.subscripts[axis] for axis in self.axes)

    def loops(self, site: Site) -> list[ir.Range]:
        """Those whose iterations compete."""
        return [loop for loop in site.ranges if loop.index not in self.rows]


def group_rivals(ints: SymbolicInts, own: Sequence[Site]) -> list[list[Site]]:
    """Divides the stores into one tensor, so that no two groups share an element."""
    meeting: dict[Site, list[Site]] = {site: [] for site in own}
    for a, b in candidate_pairs(ints, own):
        if a is not b and may_meet(ints, a, b):
            meeting[a].append(b)
            meeting[b].append(a)
    groups, left = [], list(own)
    while left:
        group = set(reachable(left[:1], meeting.__getitem__))
        groups.append([site for site in left if site in group])
        left = [site for site in left if site not in group]
    return groups


def find_keys(
    ints: SymbolicInts, stage: ir.Statement, own: list[Site], loose: Collection[ir.Var]
) -> Rivals | None:
    """None unless the keys can be computed before the stage runs.

    `loose` are the indices along which the stores collide.
    """
    flow, buffer = Dataflow(stage), own[0].access.buffer
    around = [statement for site in own for statement in site.around]
    if any(isinstance(s, ir.Loop) for s in around) or any(
        site.access.buffer is not buffer for site in own
    ):
        return None
    shapes = zip(*(_row_shapes(ints, flow, site, loose) for site in own), strict=True)
    axes = [n for n, each in enumerate(shapes) if None in each or len(set(each)) > 1]
    tests = [s.condition for s in around if isinstance(s, ir.If)]
    while True:
        parts = [(n, s) for site in own for n, s in enumerate(site.access.subscripts)]
        rows = flow.sources(*(s for n, s in parts if n not in axes))
        indices = [r.index for site in own for r in site.ranges if r.index not in rows]
        keys = (s for n, s in parts if n in axes)
        used = deciding(flow, *keys, *tests, *indices)
        lost = {n for n, s in parts if n not in axes and flow.sources(s) & used}
        if not lost:
            break
        axes = sorted({*axes, *lost})
    written = stored_buffers(stage)
    if any(
        written & loaded_buffers(flow.definitions[v]) for v in used - {*flow.ranges}
    ):
        return None
    return Rivals(own, axes, rows, used)


def _row_shapes(
    ints: SymbolicInts, flow: Dataflow, site: Site, loose: Collection[ir.Var]
) -> list[Hashable]:
    """For each axis that may be a row's, what is equal for the same elements."""
    subscripts = site.access.subscripts
    uses = Counter(var for subscript in subscripts for var in flow.sources(subscript))
    loops = [s for s in site.loops if isinstance(s, ir.For)]
    carrying = {loop.index for loop in loops if loop.carried}
    # A sequential loop may come back to an element, unless it is a subscript itself.
    repeating = {loop.index for loop in loops if not loop.is_grid} - set(subscripts)
    barred = carrying | repeating | set(loose)

    def shape(subscript: ir.Expr) -> Hashable:
        used = flow.sources(subscript)
        if used & barred or not all(map(flow.is_fixed, used)):
            return None
        if isinstance(subscript, ir.Var) and uses[subscript] == 1:
            loop = flow.ranges[subscript]
            return ints.value(loop.start), ints.value(loop.stop)
        return ints.value(subscript)

    return list(map(shape, subscripts))
