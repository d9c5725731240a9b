"""Joins what the two sides of a run-time branch have made of each value."""

from __future__ import annotations

from opforge import ir
from opforge.frontend.scalar.arithmetic import Arithmetic, integers, wholeness
from opforge.frontend.values import (
    Literal,
    Numeric,
    Unusable,
    Value,
    Weak,
    describe,
    parts,
)
from opforge.ir import builder as build
from opforge.spec.dtypes import DType

# Stands for a side that never reaches the code which reads the value.
UNREACHED = Unusable("is never assigned on this path")

_CONFINED = Unusable("is made under a run-time condition, and is good only there")

# Up to this cost, computing both sides of a branch is better than branching.
_SELECT_COST = 4


class Branch:
    """One `if`. Lower each side into its list, `join` the values, then `emit`."""

    def __init__(
        self,
        arithmetic: Arithmetic,
        condition: ir.Expr,
        then: list[ir.Statement],
        otherwise: list[ir.Statement],
    ) -> None:
        self._arithmetic = arithmetic
        self._condition = condition
        self._sides = (then, otherwise)
        self._local = {var for s in then + otherwise for var in ir.defined(s)}
        self._results: dict[tuple[ir.Expr, ...], ir.Var] = {}

    def join(self, a: Value, b: Value, name: str) -> Value:
        """The value after the branch, given its value on each side."""
        if same(a, b):
            return a
        for value, other in ((a, b), (b, a)):
            if other is UNREACHED and not isinstance(value, Numeric | tuple):
                return _CONFINED if self._is_local(value) else value
            if isinstance(value, Unusable) and value is not UNREACHED:
                return value
        if isinstance(a, tuple) or isinstance(b, tuple):
            return self._join_tuples(a, b, name)
        reached = [value for value in (a, b) if value is not UNREACHED]
        numbers = [value for value in reached if isinstance(value, Numeric)]
        if len(numbers) < len(reached):
            return _mismatch(a, b)
        if len(numbers) == 1 and not self._is_local(numbers[0]):
            return numbers[0]
        if len(numbers) == 2 and (chosen := self._choose(*numbers)):
            return chosen
        dtype = self._arithmetic.common(numbers)
        yields = tuple(
            self._yield(value, dtype, side)
            for value, side in zip((a, b), self._sides, strict=True)
        )
        return self._results.setdefault(yields, ir.Var(name.strip("<>"), dtype))

    def emit(self) -> None:
        then, otherwise = (
            ir.Block(tuple(side), tuple(yields[index] for yields in self._results))
            for index, side in enumerate(self._sides)
        )
        if self._results or any(self._sides):
            results = tuple(self._results.values())
            statement = ir.If(self._condition, then, otherwise, results)
            self._arithmetic.builder.emit(statement)

    def _join_tuples(self, a: Value, b: Value, name: str) -> Value:
        if a is UNREACHED and isinstance(b, tuple):
            a = (UNREACHED,) * len(b)
        if b is UNREACHED and isinstance(a, tuple):
            b = (UNREACHED,) * len(a)
        if not (isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b)):
            return _mismatch(a, b)
        items = tuple(self.join(x, y, name) for x, y in zip(a, b, strict=True))
        return next((item for item in items if isinstance(item, Unusable)), items)

    def _is_local(self, value: Value) -> bool:
        """Whether it reads a variable that only one of the sides has."""
        if not isinstance(value, ir.Expr | Weak):
            return any(map(self._is_local, parts(value)))
        expr = value.build(value.default) if isinstance(value, Weak) else value
        return not self._local.isdisjoint(ir.variables(expr))

    def _choose(self, a: Numeric, b: Numeric) -> Numeric | None:
        """The join as one expression, where it needs nothing that the sides define."""
        if self._is_local(a) or self._is_local(b):
            return None
        arithmetic, condition = self._arithmetic, self._condition
        dtype = arithmetic.common([a, b])

        def choice(wanted: DType) -> ir.Expr:
            then, otherwise = (arithmetic.part(v, wanted, dtype) for v in (a, b))
            return build.select(condition, then, otherwise)

        if dtype.is_int and wholeness([a, b]):
            x, y = (wholeness([value]) or ir.TRUE for value in (a, b))
            return Weak(dtype, choice, is_whole=build.select(condition, x, y))
        typed = [value for value in (a, b) if isinstance(value, ir.Expr)]
        if not typed:
            literals = (
                integers(a) + integers(b) if integers(a) and integers(b) else None
            )
            return Weak(dtype, choice, literals)
        # A float that is computed on one side stays in a branch, where the slope of
        # the side not taken cannot reach a derivative.
        if build.cost(*typed) <= (0 if dtype.is_float else _SELECT_COST):
            return choice(dtype)
        return None

    def _yield(self, value: Value, dtype: DType, side: list[ir.Statement]) -> ir.Expr:
        if not isinstance(value, Numeric):
            return ir.Undefined(dtype)
        with self._arithmetic.builder.block() as statements:
            expr = self._arithmetic.coerce(value, dtype)
        side += statements
        return expr


def same(a: Value, b: Value) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Literal | ir.Const):
        return repr(a) == repr(b)  # Tells 1 from 1.0 and 0.0 from -0.0.
    return a is b or a == b


def _mismatch(a: Value, b: Value) -> Unusable:
    first, second = describe(a), describe(b)
    if first == second:
        return Unusable(f"is {first} that depends on a run-time condition")
    return Unusable(f"is {first} on one path and {second} on another")
