"""Joins what the two sides of a run-time branch have made of each value."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from opforge import ir
from opforge.frontend import values
from opforge.frontend.scalar import lists
from opforge.frontend.scalar.arithmetic import Arithmetic, integers, wholeness
from opforge.frontend.values import Literal, Numeric, Unusable, Value, Weak, describe
from opforge.spec.dtypes import DType

# Stands for a side that never reaches the code which reads the value.
UNREACHED = Unusable("is never assigned on this path")

_CONFINED = Unusable("is made under a run-time condition, and is good only there")

# Up to this cost, computing both sides of a branch is better than branching.
_SELECT_COST = 4

_Result = TypeVar("_Result")


class Branch:
    """One `if`. Lower each `side`, `join` the values, then `emit`."""

    def __init__(self, arithmetic: Arithmetic, condition: ir.Expr) -> None:
        self._arithmetic, self._condition = arithmetic, condition
        self._sides: dict[bool, list[ir.Statement]] = {True: [], False: []}
        self._local: set[ir.Var] = set()
        self._results: dict[tuple[ir.Expr, ir.Expr], ir.Var] = {}

    def side(self, holds: bool, action: Callable[[], _Result]) -> _Result:
        builder = self._arithmetic.builder
        known = builder.presence | dict(ir.implied(self._condition, holds))
        with values.scoped(builder, presence=known), builder.block() as statements:
            result = action()
        self._sides[holds] = statements
        self._local.update(var for s in statements for var in ir.defined(s))
        return result

    def join(self, a: Value, b: Value, name: str) -> Value:
        """The value after the branch, given its value on each side."""
        if same(a, b):
            return a
        for value, other in ((a, b), (b, a)):
            if other is UNREACHED and isinstance(value, tuple):
                unreached = (UNREACHED,) * len(value)
                a, b = (unreached if each is UNREACHED else each for each in (a, b))
            elif other is UNREACHED and not self._is_local(value):
                return value
            elif other is UNREACHED and not isinstance(value, Numeric):
                return _CONFINED
            elif isinstance(value, Unusable) and value is not UNREACHED:
                return value
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            items = tuple(self.join(x, y, name) for x, y in zip(a, b, strict=True))
            unusable = (item for item in items if isinstance(item, Unusable))
            return next(unusable, lists.same_as(items, a, b))
        numbers = [value for value in (a, b) if isinstance(value, Numeric)]
        if len(numbers) < sum(value is not UNREACHED for value in (a, b)):
            first, second = describe(a), describe(b)
            if first == second:
                return Unusable(f"is {first} that depends on a run-time condition")
            return Unusable(f"is {first} on one path and {second} on another")
        if not self._is_local((a, b)) and (chosen := self._select(*numbers)):
            return chosen
        return self.result(a, b, name, self._arithmetic.common(numbers))

    def result(self, a: Value, b: Value, name: str, dtype: DType) -> ir.Var:
        """The variable that takes what each side yields."""
        yields = self._yield(a, dtype, True), self._yield(b, dtype, False)
        return self._results.setdefault(yields, ir.Var(name, dtype))

    def emit(self) -> None:
        then, otherwise = (
            ir.Block(tuple(side), tuple(yields[index] for yields in self._results))
            for index, side in enumerate(self._sides.values())
        )
        if self._results or any(self._sides.values()):
            results = tuple(self._results.values())
            statement = ir.If(self._condition, then, otherwise, results)
            self._arithmetic.builder.emit(statement)

    def _is_local(self, value: Value) -> bool:
        """Whether it reads a variable that only one of the sides has."""
        match value:
            case tuple(parts) | values.Grid(parts):
                return any(map(self._is_local, parts))
            case values.Range(start, stop, step):
                return self._is_local((start, stop, step))
            case values.Closure(defaults=defaults):
                return self._is_local(tuple(defaults.values()))
            case values.Method(receiver=receiver):
                return self._is_local(receiver)
            case Weak():
                return self._is_local(value.build(value.default))
        read = ir.variables(value) if isinstance(value, ir.Expr) else ()
        return not self._local.isdisjoint(read)

    def _select(self, a: Numeric, b: Numeric) -> Numeric | None:
        """The join as one expression, where it needs nothing that the sides define."""
        arithmetic, condition = self._arithmetic, self._condition
        dtype = arithmetic.common([a, b])

        def choice(wanted: DType) -> ir.Expr:
            then, otherwise = (arithmetic.part(v, wanted, dtype) for v in (a, b))
            return ir.select(condition, then, otherwise)

        if dtype.is_int and wholeness([a, b]):
            x, y = (wholeness([value]) or ir.TRUE for value in (a, b))
            return Weak(dtype, choice, is_whole=ir.select(condition, x, y))
        typed = [value for value in (a, b) if isinstance(value, ir.Expr)]
        if not typed:
            xs, ys = integers(a), integers(b)
            return Weak(dtype, choice, xs + ys if xs and ys else None)
        # A float that is computed on one side stays in a branch, where the slope of
        # the side not taken cannot reach a derivative.
        if ir.cost(*typed) <= (0 if dtype.is_float else _SELECT_COST):
            return choice(dtype)
        return None

    def _yield(self, value: Value, dtype: DType, holds: bool) -> ir.Expr:
        with self._arithmetic.builder.block() as statements:
            expr = self._arithmetic.yielded(value, dtype)
        self._sides[holds] += statements
        return expr


def same(a: Value, b: Value) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        is_one = getattr(a, "identities", None) == getattr(b, "identities", None)
        return is_one and len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Literal | ir.Const):
        return repr(a) == repr(b)  # Tells 1 from 1.0 and 0.0 from -0.0.
    return a is b or a == b
