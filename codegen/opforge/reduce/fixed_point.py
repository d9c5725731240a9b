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
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import repeat

from opforge import ir
from opforge.analysis.accesses import Dependence, Range
from opforge.analysis.vector_axes import channel, scheduled_stage
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir import index_math as at
from opforge.ir.index_math import ONE, ZERO
from opforge.ir.intrinsics import BINADE, PEAK
from opforge.spec.dtypes import DType

_WORD = 2.0**30
_NEGATIVE = 32
"""The bit at which the count of negative infinities starts."""

_ABS, _ROUND, _IS_INF = (builtins.FUNCTIONS[name] for name in ("abs", "round", "isinf"))


@dataclass(frozen=True)
class FixedPoint:
    buffer: ir.Buffer
    peaks: ir.Buffer
    words: tuple[ir.Buffer, ...]
    last: int
    """The buffer's axis that the tables have last."""

    @staticmethod
    def of(stage: ir.Stage, store: ir.Store) -> FixedPoint:
        buffer, element = store.buffer, store.subscripts
        index = channel(Dependence(stage), stage, element)
        last = element.index(index) if index else len(element) - 1

        def table(part: str, dtype: DType) -> ir.Buffer:
            shape = _moved(buffer.shape, last)
            return at.scratch(f"{buffer.name}_{part}", dtype, shape).buffer

        parts = ("high", "low") if buffer.type is DType.f64 else ("sums",)
        words = tuple(table(part, DType.i64) for part in parts)
        return FixedPoint(buffer, table("peaks", buffer.type), words, last)

    def ahead(self) -> Iterator[ir.Statement]:
        for table in (self.peaks, *self.words):
            yield from (at.declared(table), ir.Routine("clear", (table,)))

    def measuring(self, store: ir.Store) -> ir.Store:
        size, store = build.call(_ABS, store.value), self._into_tables(store)
        return replace(store, buffer=self.peaks, value=size, combine=PEAK)

    def _into_tables(self, store: ir.Store) -> ir.Store:
        element = _moved(store.subscripts, self.last)
        return replace(store, subscripts=element, collides=frozenset(), is_atomic=True)

    def adding(self, store: ir.Store) -> list[ir.Statement]:
        builder, peak = build.Builder(), ir.Var("peak", self.buffer.type)
        store = self._into_tables(store)
        builder.emit(ir.Load(peak, self.peaks, store.subscripts))
        term = builder.bind(store.value, "term")
        counted = build.select(
            at.equal(term, self._float(math.inf)),
            ONE,
            build.select(
                at.equal(term, self._float(-math.inf)), at.integer(1 << _NEGATIVE), ZERO
            ),
        )
        left = build.call(builtins.DIVIDE, term, ir.Call(BINADE, (peak,)))
        for word in self.words:
            scaled = builder.bind(self._times(left, _WORD), "scaled")
            whole = builder.bind(build.call(_ROUND, scaled), "whole")
            left = build.call(builtins.SUBTRACT, scaled, whole)
            value = build.select(
                build.call(_IS_INF, peak), counted, build.cast(whole, DType.i64)
            )
            builder.emit(replace(store, buffer=word, value=value))
        return builder.statements

    def finishing(self) -> ir.Stage:
        dtype, builder = self.buffer.type, build.Builder()
        element = tuple(ir.Var("cell", DType.i64) for _ in self.buffer.shape)
        entry = _moved(element, self.last)
        peak, sums = ir.Var("peak", dtype), [
            ir.Var("sum", DType.i64) for _ in self.words
        ]
        total: ir.Expr = self._float(0.0)
        for var, word in zip(reversed(sums), reversed(self.words), strict=True):
            builder.emit(ir.Load(var, word, entry))
            more = build.call(builtins.ADD, total, build.cast(var, dtype))
            total = self._times(more, 1 / _WORD)
        total = build.call(builtins.MULTIPLY, total, ir.Call(BINADE, (peak,)))

        positives = build.call(builtins.AND, sums[0], at.integer((1 << _NEGATIVE) - 1))
        negatives = at.halved(sums[0], _NEGATIVE)
        up, down = (
            build.select(at.equal(count, ZERO), self._float(0.0), self._float(math.inf))
            for count in (positives, negatives)
        )
        infinite = build.call(builtins.SUBTRACT, up, down)
        total = build.select(build.call(_IS_INF, peak), infinite, total)
        builder.emit(ir.Store(self.buffer, element, total, builtins.ADD))
        is_touched = build.call(builtins.NOT_EQUAL, peak, self._float(0.0))
        body = ir.Load(peak, self.peaks, entry), *at.when(
            is_touched, *builder.statements
        )
        # Threads follow the buffer and lanes the tables, so both move whole pieces.
        loops = map(Range, element, repeat(ZERO), self.buffer.shape)
        return scheduled_stage(
            list(loops),
            body,
            ir.Schedule(vector_axes=(element[self.last],) if element else ()),
        )

    def _float(self, value: float) -> ir.Const:
        return build.constant(value, self.buffer.type)

    def _times(self, value: ir.Expr, factor: float) -> ir.Expr:
        return build.call(builtins.MULTIPLY, value, self._float(factor))


def _moved(values: tuple[ir.Expr, ...], axis: int) -> tuple[ir.Expr, ...]:
    return *values[:axis], *values[axis + 1 :], *values[axis : axis + 1]
