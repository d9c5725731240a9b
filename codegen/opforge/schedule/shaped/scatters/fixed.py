"""Sums floats at any addresses as integers, whose order does not matter.

A first pass finds the largest term of each cell. A second scales each term by that
cell's power of two, rounds it, and adds it atomically. A term keeps 30 bits below the
largest in f32 and 60 in f64, and a cell has room for 2**32 terms. Where the largest is
infinite, the integer counts the infinities of each sign instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opforge.lang import builder as build
from opforge.lang import builtins, ir
from opforge.schedule.intrinsics import BINADE
from opforge.schedule.shaped import indices as at
from opforge.schedule.shaped.indices import ONE, ZERO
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

    @staticmethod
    def of(buffer: ir.Buffer) -> FixedPoint:
        def table(part: str, dtype: DType) -> ir.Buffer:
            return at.scratch(f"{buffer.name}_{part}", dtype, buffer.shape).buffer

        parts = ("high", "low") if buffer.type is DType.f64 else ("sums",)
        words = tuple(table(part, DType.i64) for part in parts)
        return FixedPoint(buffer, table("peaks", buffer.type), words)

    def ahead(self) -> Iterator[ir.Statement]:
        for table in (self.peaks, *self.words):
            yield from (at.declared(table), ir.Routine("clear", (table,)))

    def measuring(self, store: ir.Store) -> ir.Store:
        size = build.call(_ABS, store.value)
        return replace(
            store, buffer=self.peaks, value=size, combine=builtins.MAX, is_atomic=True
        )

    def adding(self, store: ir.Store) -> list[ir.Statement]:
        builder, peak = build.Builder(), ir.Var("peak", self.buffer.type)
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
            builder.emit(replace(store, buffer=word, value=value, is_atomic=True))
        return builder.statements

    def finishing(self) -> ir.Stage:
        dtype, builder = self.buffer.type, build.Builder()
        cell = tuple(ir.Var("cell", DType.i64) for _ in self.buffer.shape)
        peak, sums = ir.Var("peak", dtype), [
            ir.Var("sum", DType.i64) for _ in self.words
        ]
        total: ir.Expr = self._float(0.0)
        for var, word in zip(reversed(sums), reversed(self.words), strict=True):
            builder.emit(ir.Load(var, word, cell))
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
        builder.emit(ir.Store(self.buffer, cell, total, builtins.ADD))
        is_touched = build.call(builtins.NOT_EQUAL, peak, self._float(0.0))
        body = ir.Load(peak, self.peaks, cell), *at.when(
            is_touched, *builder.statements
        )
        return ir.Stage(cell, self.buffer.shape, ir.Block(body))

    def _float(self, value: float) -> ir.Const:
        return build.constant(value, self.buffer.type)

    def _times(self, value: ir.Expr, factor: float) -> ir.Expr:
        return build.call(builtins.MULTIPLY, value, self._float(factor))
