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
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.vector_axes import channel
from opforge.ir import builtins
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
        index = channel(Dataflow(stage), stage, element)
        last = element.index(index) if index else len(element) - 1

        def table(part: str, dtype: DType) -> ir.Buffer:
            shape = _moved(buffer.shape, last)
            return ir.scratch(f"{buffer.name}_{part}", dtype, shape)

        parts = ("high", "low") if buffer.type is DType.f64 else ("sums",)
        words = tuple(table(part, DType.i64) for part in parts)
        return FixedPoint(buffer, table("peaks", buffer.type), words, last)

    def ahead(self) -> Iterator[ir.Statement]:
        for table in (self.peaks, *self.words):
            yield from (ir.declare(table), ir.Routine("clear", (table,)))

    def measuring(self, store: ir.Store) -> ir.Store:
        size, store = ir.call(_ABS, store.value), self._into_tables(store)
        return replace(store, buffer=self.peaks, value=size, combine=PEAK)

    def _into_tables(self, store: ir.Store) -> ir.Store:
        element = _moved(store.subscripts, self.last)
        return replace(store, subscripts=element, collides=frozenset(), is_atomic=True)

    def adding(self, store: ir.Store) -> list[ir.Statement]:
        builder, peak = ir.Builder(), ir.Var("peak", self.buffer.type)
        store = self._into_tables(store)
        builder.emit(ir.Load(peak, self.peaks, store.subscripts))
        term = builder.bind(store.value, "term")
        counted = ir.select(
            ir.equal(term, self._float(math.inf)),
            ir.ONE,
            ir.select(
                ir.equal(term, self._float(-math.inf)),
                ir.integer(1 << _NEGATIVE),
                ir.ZERO,
            ),
        )
        left = ir.call(builtins.DIVIDE, term, ir.Call(BINADE, (peak,)))
        for word in self.words:
            scaled = builder.bind(self._times(left, _WORD), "scaled")
            whole = builder.bind(ir.call(_ROUND, scaled), "whole")
            left = ir.call(builtins.SUBTRACT, scaled, whole)
            value = ir.select(
                ir.call(_IS_INF, peak), counted, ir.cast(whole, DType.i64)
            )
            builder.emit(replace(store, buffer=word, value=value))
        return builder.statements

    def finishing(self) -> ir.Stage:
        dtype, builder = self.buffer.type, ir.Builder()
        element = tuple(ir.index("cell") for _ in self.buffer.shape)
        entry = _moved(element, self.last)
        peak, sums = ir.Var("peak", dtype), [ir.index("sum") for _ in self.words]
        total: ir.Expr = self._float(0.0)
        for var, word in zip(reversed(sums), reversed(self.words), strict=True):
            builder.emit(ir.Load(var, word, entry))
            more = ir.call(builtins.ADD, total, ir.cast(var, dtype))
            total = self._times(more, 1 / _WORD)
        total = ir.call(builtins.MULTIPLY, total, ir.Call(BINADE, (peak,)))

        positives = ir.call(builtins.AND, sums[0], ir.integer((1 << _NEGATIVE) - 1))
        negatives = sums[0] >> _NEGATIVE
        up, down = (
            ir.select(ir.equal(count, ir.ZERO), self._float(0.0), self._float(math.inf))
            for count in (positives, negatives)
        )
        infinite = ir.call(builtins.SUBTRACT, up, down)
        total = ir.select(ir.call(_IS_INF, peak), infinite, total)
        builder.emit(ir.Store(self.buffer, element, total, builtins.ADD))
        is_touched = ir.call(builtins.NOT_EQUAL, peak, self._float(0.0))
        body = ir.Load(peak, self.peaks, entry), *ir.when(
            is_touched, *builder.statements
        )
        # Threads follow the buffer and lanes the tables, so both move whole pieces.
        loops = map(ir.Range, element, repeat(ir.ZERO), self.buffer.shape)
        return ir.Stage.over(
            list(loops),
            ir.Block.of(*body),
            ir.Schedule(vector_axes=(element[self.last],) if element else ()),
        )

    def _float(self, value: float) -> ir.Const:
        return ir.constant(value, self.buffer.type)

    def _times(self, value: ir.Expr, factor: float) -> ir.Expr:
        return ir.call(builtins.MULTIPLY, value, self._float(factor))


def _moved(values: tuple[ir.Expr, ...], axis: int) -> tuple[ir.Expr, ...]:
    return *values[:axis], *values[axis + 1 :], *values[axis : axis + 1]
