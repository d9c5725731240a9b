"""Restates the stores that overwrite one another, so that only a winner has a gradient.

    for n, d in grid(N, D):             for n in grid(N):
        y[index[n], d] = x[n, d]            last_n[index[n]] = n
                                        for n, d in grid(N, D):
                                            y[index[n], d] = -0.0
                                        for n, d in grid(N, D):
                                            if last_n[index[n]] == n:
                                                y[index[n], d] += x[n, d]

The constant cuts off the gradient of what was there, and the sum has one term. Where
the grid uses the tensor in other ways too, the loops that collide run in order instead.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Site, sites, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.substitution import from_outside
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.lower import races
from opforge.opt.dce import eliminate_dead_stores
from opforge.opt.slicing import clone
from opforge.reduce.rivals import Rivals, find_keys, group_rivals
from opforge.spec.dtypes import DType
from opforge.transform.autodiff.activity import Active

_Instead = Mapping[ir.Store, Sequence[ir.Statement]]


_TOO_LONG = "a loop of {} stores that may overwrite others is too long to differentiate"


def clear_and_add(work: ir.Block, active: Active, ints: SymbolicInts) -> ir.Block:
    """The checks that it adds, at the top level, read only the host's values."""
    declared: list[ir.Statement] = []
    inner = ir.definitions(*work.statements)

    def restated(each: ir.Statement) -> list[ir.Statement]:
        if isinstance(each, ir.For) and each.is_grid:
            return _Grid(ints, each, declared, inner).restate(active)
        return [ir.map_blocks(each, inside)]

    def inside(block: ir.Block) -> ir.Block:
        new = (new for each in block.statements for new in restated(each))
        return ir.Block(tuple(new), block.yields)

    statements: list[ir.Statement] = []
    for statement in work.statements:
        new = restated(statement) if stores(statement) else [statement]
        statements += declared + new
        declared.clear()
    return ir.Block(tuple(statements), work.yields)


class _Grid:
    def __init__(
        self,
        ints: SymbolicInts,
        grid: ir.For,
        declared: list[ir.Statement],
        inner: Mapping[ir.Var, ir.Statement],
    ) -> None:
        """Its tables are added to `declared`. The host defines none of `inner`."""
        self._inner = inner
        self._ints, self._grid, self._declared = ints, grid, declared
        self._flow = Dataflow(grid)
        self._ahead: list[ir.Statement] = []
        self._instead: dict[ir.Statement, Sequence[ir.Statement]] = {}

    def restate(self, active: Active) -> list[ir.Statement]:
        grid, serial = self._grid, set[ir.Var]()
        everywhere = list(sites(grid))
        suspects = (s.access.buffer.root for s in everywhere if self._may_collide(s))
        for root in (root for root in dict.fromkeys(suspects) if root in active):
            own = [site for site in everywhere if site.access.buffer.root is root]
            found = list(races.collisions(self._ints, grid, own))
            found, _ = races.outside_segments(self._ints, grid, found)
            found = [collision for collision in found if collision.overwrites]
            loose = {index for collision in found for index in collision.indices}
            if found and not self._split(own, {c.store for c in found}, loose):
                serial |= loose
        if not self._instead and not serial:
            return [grid]

        def change(each: ir.Statement) -> Sequence[ir.Statement]:
            if isinstance(each, ir.For) and each.index in serial:
                return [replace(each, order=ir.Order.SEQUENTIAL)]
            return self._instead.get(each, [each])

        return [*self._ahead, *ir.rewrite(ir.Block.of(grid), change).statements]

    def _may_collide(self, site: Site) -> bool:
        """Any other plain store that did would have been refused as a race."""
        store, flow = site.access, self._flow
        if not isinstance(store, ir.Store) or store.combine:
            return False
        is_directed = not races.deciding(flow, *store.subscripts) <= flow.ranges.keys()
        return is_directed or not flow.is_data(store.value)

    def _split(self, own: list[Site], colliding: set[Site], loose: set[ir.Var]) -> bool:
        """Given every access to one tensor. False if it cannot be done."""
        plain = [s for s in stores(*(site.access for site in own)) if not s.combine]
        if len(plain) < len(own) or any(store.buffer.base for store in plain):
            return False
        groups = [g for g in group_rivals(self._ints, own) if colliding & set(g)]
        found = [find_keys(self._ints, self._grid, group, loose) for group in groups]
        if None in found:
            return False
        for rivals in filter(None, found):
            if races.is_one_constant(self._ints, self._flow, rivals.stores):
                self._copy_grid({store: [store] for store in rivals.stores})
                self._instead |= dict.fromkeys(rivals.stores, ())
                continue
            self._elect(rivals)
            # Adding to a negative zero changes no number.
            blank = ir.constant(-0.0, plain[0].buffer.type)
            self._copy_grid({s: [replace(s, value=blank)] for s in rivals.stores})
        return True

    def _elect(self, rivals: Rivals) -> None:
        """Notes at each key which store came last, and in which iteration."""
        target = rivals.stores[0].buffer
        groups = tuple(target.groups[axis] for axis in rivals.axes)
        tables: dict[str | ir.Var, ir.Buffer] = {}
        noting: dict[ir.Store, list[ir.Statement]] = {}
        for number, site in enumerate(rivals.sites):
            store, key = rivals.stores[number], rivals.key(site)
            loops = (loop for loop in rivals.loops(site) if loop.index not in key)
            marks: dict[str | ir.Var, ir.Expr] = {r.index: self._mark(r) for r in loops}
            if len(rivals.sites) > 1:
                marks["store"] = ir.constant(number, DType.i32)
            for label in (label for label in marks if label not in tables):
                name = f"{target.name}_last_{getattr(label, 'name', label)}"
                role, dtype = ir.Role.TEMPORARY, marks[label].type
                table = ir.Buffer(name, role, dtype, dtype, rivals.sizes, groups)
                tables[label] = table
                self._declared.append(ir.declare(table))
            noting[store] = [
                ir.Store(tables[label], key, mark, span=store.span)
                for label, mark in marks.items()
            ]
            loads = [ir.Load.of(tables[label], key, "last") for label in marks]
            wins = ir.every(map(ir.equal, (each.var for each in loads), marks.values()))
            adding = replace(store, combine=builtins.ADD)
            self._instead[store] = [*loads, *ir.when(wins, adding)]
        self._copy_grid(noting, rivals.rows)

    def _mark(self, loop: ir.Range) -> ir.Expr:
        """What tells iterations apart. In 32 bits it halves the table's traffic."""
        if not (length := from_outside(ir.trip_count(loop), self._inner)):
            return loop.index
        self._declared.append(ir.Check(length < 2**32, _TOO_LONG, (length,)))
        return ir.cast(loop.index, DType.i32)

    def _copy_grid(self, kept: _Instead, rows: frozenset[ir.Var] = frozenset()) -> None:
        """Runs ahead, with only some stores, and one iteration of the row loops."""

        def change(each: ir.Statement) -> Sequence[ir.Statement]:
            if isinstance(each, ir.For) and each.index in rows:
                first = ir.Let(each.index, each.start), *each.body.statements
                return ir.when(each.start < each.stop, *first)
            return kept.get(each, ()) if isinstance(each, ir.Store) else [each]

        written = [store.buffer for new in kept.values() for store in stores(*new)]
        copy = ir.rewrite(ir.Block.of(self._grid), change)
        self._ahead += clone(eliminate_dead_stores(copy, written)).statements
