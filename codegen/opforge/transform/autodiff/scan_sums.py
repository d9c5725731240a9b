"""Takes the sums that would tie its points or its iterations together out of a reverse scan.

Gathering such a sum would run the loop again for each element, and mostly in order.

  - Every row adds to a parameter's `grad_decay[d]`. A point keeps its own total, and
    another nest adds up the points'.
  - Rows share `grad_gate[t]`, or iterations meet in `grad_v[b, t + 1]`. A scan leaves
    each iteration's term in a table, for a nest in which `t` is a grid.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, sites
from opforge.analysis.dependence import never_meet, shared_indices
from opforge.analysis.loop_nests import is_sequential, perfect_nest
from opforge.analysis.substitution import from_outside
from opforge.ir.builtins import ADD
from opforge.loops.accumulations import accumulated, carry_totals, take_terms
from opforge.loops.materialize import Table
from opforge.opt.cse import simplify
from opforge.transform.autodiff.normalize import NormalForm

# Each of a gradient's stores takes a table as large as the scan's own tensors.
_MAX_TABLES = 4


def separate_scan_sums(work: ir.Block, code: NormalForm) -> ir.Block | None:
    sums = _Sums(replace(code, work=work))
    changed = [new for statement in work.statements for new in sums.in_stage(statement)]
    return simplify(ir.Block.of(*changed)) if sums.tapes.declared else None


class _Sums:
    def __init__(self, code: NormalForm) -> None:
        self._code, self._ints, self.tapes = code, code.ints(), code.tapes()

    def in_stage(self, stage: ir.Statement) -> list[ir.Statement]:
        nest = perfect_nest(stage) if isinstance(stage, ir.For) and stage.is_grid else ()
        if not nest or not all(map(self.tapes.trip_count, nest)):
            return [stage]
        known, body, after = len(self.tapes.declared), ir.Builder(), list[ir.Statement]()
        for each in nest[-1].body.statements:
            if isinstance(each, ir.For) and is_sequential(each) and each.carried:
                after += self._in_loop(nest, each, body)
            else:
                body.emit(each)
        own = ir.nest([loop.range for loop in nest], *body.statements)
        return [*self.tapes.declared[known:], *own, *after] if after else [stage]

    def _in_loop(
        self, nest: tuple[ir.For, ...], loop: ir.For, body: ir.Builder
    ) -> list[ir.Statement]:
        """Emits the loop, and gives the nests that follow the stage."""
        fixed, moving = self._choose(nest, loop)
        tables = {store: self._table(store, nest) for store in fixed}
        tables |= {store: self._table(store, (*nest, loop)) for store in moving}
        after = [
            added
            for loops, own in ((nest, fixed), ((*nest, loop), moving))
            for store, element in own.items()
            for added in _add_up(tables[store], loops, replace(store, subscripts=element))
        ]
        block, terms = take_terms(loop.body, moving)
        kept = (tables[store].store(term) for store, term in terms.items())
        block = ir.Block.of(*block.statements, *kept, yields=block.yields)
        loop, totals = carry_totals(replace(loop, body=block), list(fixed))
        body.statements += loop, *(tables[store].store(totals[store]) for store in fixed)
        return after

    def _table(self, store: ir.Store, loops: tuple[ir.For, ...]) -> Table:
        term = ir.Var(store.buffer.name, store.buffer.type)
        table = self.tapes.make(term, loops, is_data=not is_sequential(loops[-1]))
        assert table
        return table

    def _choose(
        self, nest: tuple[ir.For, ...], loop: ir.For
    ) -> list[dict[ir.Store, tuple[ir.Expr, ...]]]:
        """The stores whose element is fixed and those whose moves, each with that."""
        fixed, moving = dict[ir.Store, tuple[ir.Expr, ...]](), dict[ir.Store, tuple[ir.Expr, ...]]()
        inner, points = ir.definitions(nest[0]), [grid.index for grid in nest]
        outer = {site.access: site for site in sites(*self._code.host, nest[0])}
        for found in accumulated(loop):
            stores = ir.find(ir.Store, *(site.access for site in found))
            own, gradient = [outer[store] for store in stores], stores[0].buffer
            if gradient.root in loaded_buffers(nest[0]) or stores[0].combine is not ADD:
                continue
            elements = {
                s: [from_outside(at, inner, loop.index, *points) for at in s.subscripts]
                for s in stores
            }
            if any(None in at or store.buffer.base for store, at in elements.items()):
                continue
            known = {store: tuple(filter(None, at)) for store, at in elements.items()}
            if not any(loop.index in ir.variables(*at) for at in known.values()):
                same = (shared_indices(self._ints, site, site, nest) for site in own)
                if any(each is not None and not each >= set(points) for each in same):
                    fixed |= known
            elif loop.is_scan and self.tapes.trip_count(loop):
                if len(stores) <= _MAX_TABLES and not never_meet(self._ints, own):
                    moving |= known
        return [fixed, moving]


def _add_up(table: Table, loops: tuple[ir.For, ...], store: ir.Store) -> tuple[ir.Statement, ...]:
    """Where the element does not exist, no iteration has had a term for it."""
    load = ir.Load.of(table.buffer, table.subscripts, "term")
    axes = zip(store.subscripts, store.buffer.shape, strict=True)
    exists = ir.every(ir.in_range(subscript, ir.ZERO, size) for subscript, size in axes)
    added = ir.when(exists, load, replace(store, value=load.var))
    return ir.nest([loop.range for loop in loops], *added)
