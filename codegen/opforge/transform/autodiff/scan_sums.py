"""Takes the sums that tie points or iterations together out of a reverse scan.

Gathering such a sum would run the loop again for each element, and mostly in order.

  - Every row adds to a parameter's `grad_decay[d]`. A point keeps its own total, and
    another nest adds up the points'.
  - Rows share `grad_gate[t]`, or iterations meet in `grad_v[b, t + 1]`. A scan leaves
    each iteration's term in a table, for a nest in which `t` is a grid.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Site, loaded_buffers, sites
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.dependence import never_meet
from opforge.analysis.loop_nests import is_sequential, perfect_nest
from opforge.analysis.steps import Steps
from opforge.analysis.substitution import from_outside, inline_lets
from opforge.ir.builtins import ADD
from opforge.loops.accumulations import accumulated, carry_accumulations, take_terms
from opforge.opt.cse import simplify
from opforge.transform.autodiff.normalize import NormalForm

# Each of a gradient's stores takes a table as large as the scan's own tensors.
_MAX_TABLES = 4


def recurrences(grid: ir.For) -> list[ir.For]:
    """The loops that carry values, directly in the innermost grid of a nest."""
    body = perfect_nest(grid)[-1].body.statements if grid.is_grid else ()
    return [s for s in body if isinstance(s, ir.For) and is_sequential(s) and s.carried]


def separate_scan_sums(work: ir.Block, code: NormalForm) -> ir.Block | None:
    changed: list[ir.Statement] = []
    for each in work.statements:
        has_loops = isinstance(each, ir.For) and recurrences(each)
        changed += _Sums(replace(code, work=work), each).run() if has_loops else [each]
    return simplify(ir.Block.of(*changed)) if changed != [*work.statements] else None


class _Sums:
    def __init__(self, code: NormalForm, stage: ir.Statement) -> None:
        assert isinstance(stage, ir.For)
        self._code, self._ints, self._tapes = code, code.ints(), code.tapes()
        self._stage, self._nest = stage, perfect_nest(stage)
        self._inner, self._read = ir.definitions(stage), loaded_buffers(stage)
        self._after: list[ir.Statement] = []

    def run(self) -> list[ir.Statement]:
        if not all(map(self._tapes.trip_count, self._nest)):
            return [self._stage]
        body, loops = ir.Builder(), recurrences(self._stage)
        for each in self._nest[-1].body.statements:
            if isinstance(each, ir.For) and each in loops:
                loop, totals = carry_accumulations(self._without_meeting_terms(each))
                body.statements += [loop, *totals]
            else:
                body.emit(each)
        point = replace(self._nest[-1], body=ir.Block.of(*body.statements))
        point = self._tabulate(point, self._shared_totals(point), self._nest)
        own = ir.nest([grid.range for grid in self._nest], *point.body.statements)
        return (
            [*self._tapes.declared, *own, *self._after]
            if self._after
            else [self._stage]
        )

    def _without_meeting_terms(self, loop: ir.For) -> ir.For:
        if not loop.is_scan or not self._tapes.trip_count(loop):
            return loop
        whole = {site.access: site for site in sites(*self._code.host, self._stage)}
        chosen = [
            site
            for own in accumulated(loop)
            if len(own) <= _MAX_TABLES and self._can_move(own, loop.index)
            if not self._can_move(own)
            if not never_meet(self._ints, [whole[site.access] for site in own])
            for site in own
        ]
        start, stop = (inline_lets(end, self._inner) for end in (loop.start, loop.stop))
        return self._tabulate(
            loop, chosen, (*self._nest, replace(loop, start=start, stop=stop))
        )

    def _shared_totals(self, point: ir.For) -> list[Site]:
        """The additions that several points make to one element, after their loops."""
        flow, indices = Dataflow(point), {grid.index for grid in self._nest}
        carried = {var for loop in recurrences(point) for var in loop.carried}

        def is_shared(site: Site) -> bool:
            read = flow.sources(*ir.expressions(site.access))
            return not read.isdisjoint(carried) and not indices <= {
                *site.access.subscripts
            }

        movable = (own for own in accumulated(point) if self._can_move(own))
        return [site for own in movable for site in own if is_shared(site)]

    def _can_move(self, found: Sequence[Site], *indices: ir.Var) -> bool:
        """Whether they add to a gradient, where these indices and the point's say."""
        known = *indices, *(grid.index for grid in self._nest)
        return all(
            store.combine is ADD
            and not (store.buffer.base or store.buffer in self._read)
            and all(from_outside(at, self._inner, *known) for at in store.subscripts)
            for store in ir.find(ir.Store, *(site.access for site in found))
        )

    def _tabulate(
        self, loop: ir.For, chosen: Iterable[Site], loops: tuple[ir.For, ...]
    ) -> ir.For:
        """Each of `loops` gives the tables an axis. The last of them is `loop`."""
        body, terms = take_terms(loop.body, {site.access for site in chosen})
        kept = []
        for store, term in terms.items():
            var = ir.Var(store.buffer.name, store.buffer.type)
            table = self._tapes.make(var, loops, is_data=loop.is_grid)
            assert table
            kept.append(table.store(term))
            element = tuple(inline_lets(at, self._inner) for at in store.subscripts)
            # Where the element does not exist, there has been no term for it.
            axes = zip(element, store.buffer.shape, strict=True)
            exists = ir.every(ir.in_range(at, ir.ZERO, size) for at, size in axes)
            added = table.load(var), replace(store, subscripts=element, value=var)
            self._after += _rising(loops, ir.when(exists, *added))
        return replace(
            loop, body=ir.Block.of(*body.statements, *kept, yields=body.yields)
        )


def _rising(
    loops: Sequence[ir.For], body: list[ir.Statement]
) -> tuple[ir.Statement, ...]:
    """A nest of grids, of which the last walks up its tensors, as vectors do."""
    *outer, last = (loop.range for loop in loops)
    if Steps(last.loop(*body)).direction() < 0:
        index = ir.index(last.index.name.removesuffix("_back"))
        body = [ir.Let(last.index, last.start + (last.stop - 1 - index)), *body]
        last = replace(last, index=index)
    return ir.nest([*outer, last], *body)
