"""Sums floats at any addresses as integers, whose order does not matter.

A first stage finds the largest term of each element. A second scales each term by that
element's power of two, rounds it, and adds it atomically. A term keeps 30 bits below
the largest in f32 and 60 in f64, and an element has room for 2**32 terms. Where the
largest is infinite, the integer counts the infinities of each sign instead.

Atomics are bound by the pieces of memory that they touch. So where the terms along an
axis, such as the channels, share their other subscripts, the tables have it last.
"""

from __future__ import annotations

import math
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.vector_axes import channel
from opforge.ir import builtins
from opforge.ir.intrinsics import BINADE, PEAK
from opforge.ir.remarks import Slowdown, names, remark
from opforge.opt.slicing import clone_stage
from opforge.reduce.replacement import Replacement, replace_stores
from opforge.spec.dtypes import DType

_WORD = 2.0**30
_NEGATIVE = 32
"""The bit at which the count of negative infinities starts."""
_ABS, _ROUND, _IS_INF = (builtins.FUNCTIONS[name] for name in ("abs", "round", "isinf"))
_RUNS_TWICE = Slowdown(
    "the elements of a sum cannot be listed ahead, so the body runs twice and every "
    "term is atomic",
    "give the loops around the '+=' bounds that do not depend on data, or allow "
    "'accumulate: atomic'",
)


def sum_in_fixed_point(
    stage: ir.Stage, sums: list[ir.Store], where: str = ""
) -> Replacement:
    """The stage must be safe to run twice. `where` says which calls prefer this."""
    choice = f"adds each term of {names(s.buffer for s in sums)} as a fixed-point"
    choice = f"{where}{choice} integer, scaled by its element's largest"
    remark(choice, None if where else _RUNS_TWICE)
    tables: dict[ir.Buffer, _Tables] = {}
    ahead: list[ir.Statement] = []
    for store in sums:
        if store.buffer not in tables:
            own = tables[store.buffer] = _Tables(stage, store)
            for table in own.peaks, *own.words:
                ahead += ir.declare(table), ir.Routine("clear", (table,))
    measuring = {store: [tables[store.buffer].measure(store)] for store in sums}
    adding = {s: tables[s.buffer].add(s) if s in sums else [] for s in stores(stage)}
    second = clone_stage(replace_stores(stage, Replacement(adding)))
    finishing = (own.finish() for own in tables.values())
    return Replacement(measuring, ahead, [second, *finishing])


class _Tables:
    def __init__(self, stage: ir.Stage, store: ir.Store) -> None:
        buffer, element = store.buffer, store.subscripts
        index = channel(Dataflow(stage), stage, element)
        self.buffer = buffer
        self.last = element.index(index) if index else len(element) - 1
        shape = self._permute(buffer.shape)
        parts = ("high", "low") if buffer.type is DType.f64 else ("sums",)
        self.words = [ir.scratch(f"{buffer.name}_{p}", DType.i64, shape) for p in parts]
        self.peaks = ir.scratch(f"{buffer.name}_peaks", buffer.type, shape)

    def _permute(self, values: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        """From the order of the buffer's axes to that of the tables'."""
        last = self.last
        return *values[:last], *values[last + 1 :], *values[last : last + 1]

    def _atomic(self, store: ir.Store, table: ir.Buffer, value: ir.Expr) -> ir.Store:
        entry = self._permute(store.subscripts)
        store = replace(store, collides=frozenset(), is_atomic=True)
        return replace(store, buffer=table, subscripts=entry, value=value)

    def measure(self, store: ir.Store) -> ir.Store:
        size = ir.call(_ABS, store.value)
        return replace(self._atomic(store, self.peaks, size), combine=PEAK)

    def add(self, store: ir.Store) -> list[ir.Statement]:
        point, peak = ir.Builder(), ir.Var("peak", self.buffer.type)
        point.emit(ir.Load(peak, self.peaks, self._permute(store.subscripts)))
        term = point.bind(store.value, "term")
        count = ir.select(ir.equal(term, -math.inf), ir.ONE << _NEGATIVE, ir.ZERO)
        count = ir.select(ir.equal(term, math.inf), ir.ONE, count)
        left, is_infinite = term / ir.Call(BINADE, (peak,)), ir.call(_IS_INF, peak)
        for word in self.words:
            scaled = point.bind(left * _WORD, "scaled")
            rounded = point.bind(ir.call(_ROUND, scaled), "rounded")
            value = ir.select(is_infinite, count, ir.cast(rounded, DType.i64))
            point.emit(self._atomic(store, word, value))
            left = scaled - rounded
        return point.statements

    def finish(self) -> ir.Stage:
        dtype, axes = self.buffer.type, ir.axes_over(self.buffer.shape)
        zero, infinity = ir.constant(0, dtype), ir.constant(math.inf, dtype)
        element = tuple(axis.index for axis in axes)
        peak = ir.Load.of(self.peaks, self._permute(element), "peak")
        words = [ir.Load.of(word, peak.subscripts) for word in reversed(self.words)]
        finite: ir.Expr = zero
        for word in words:
            finite = (finite + ir.cast(word.var, dtype)) * (1 / _WORD)
        finite *= ir.Call(BINADE, (peak.var,))
        counts = words[-1].var % (1 << _NEGATIVE), words[-1].var >> _NEGATIVE
        up, down = (ir.select(ir.equal(count, 0), zero, infinity) for count in counts)
        total = ir.select(ir.call(_IS_INF, peak.var), up - down, finite)
        update = ir.Store(self.buffer, element, total, builtins.ADD)
        is_touched = ir.call(builtins.NOT_EQUAL, peak.var, zero)
        body = ir.Block.of(peak, *ir.when(is_touched, *words, update))
        # Threads follow the buffer and lanes the tables, so both move whole pieces.
        lanes = element[self.last : self.last + 1]
        if 0 < self.last == len(element) - 1 and self.buffer.groups[self.last]:
            lanes += (element[self.last - 1],)  # The group may have no axes.
        return ir.Stage.over(axes, body, ir.Schedule(vector_axes=lanes))
