"""Interval analysis of a body's integers: while generating, and on the host."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import product
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from opforge import ir
from opforge.graphs import reachable
from opforge.ir import builtins, trip_counts
from opforge.ir.builtins import Builtin
from opforge.ir.intrinsics import UNLESS_SYMBOLIC
from opforge.ir.naming import describe
from opforge.spec.dtypes import DType

# What sizes and counters are taken to stay within while generating. The product of two
# then needs no check.
_SMALL = 2**31
# The same for an integer that is rounded from a float. Its neighbours need no check, so
# that an infinite coordinate can still be clamped, but its multiples do.
_COORDINATE = 2**62

_FMA = builtins.FUNCTIONS["fma"]
_End = TypeVar("_End")

Stepped: TypeAlias = dict[ir.Expr, tuple[ir.Expr, ir.Expr]]
"""For the index of a range with a step, the bounds that it lies between."""
Definitions: TypeAlias = Mapping[ir.Var, ir.Statement]


class Interval(NamedTuple, Generic[_End]):
    low: _End
    high: _End


class _Intervals(ABC, Generic[_End]):
    """The rules for each operation, whatever the ends of an interval are made of."""

    def __init__(self, definitions: Definitions, stepped: Stepped) -> None:
        self._definitions, self._stepped = definitions, stepped

    @abstractmethod
    def _number(self, value: int) -> _End: ...

    @abstractmethod
    def _apply(self, builtin: Builtin, *operands: _End) -> _End: ...

    def _hull(self, ends: Iterable[_End]) -> Interval[_End]:
        distinct = list(dict.fromkeys(ends))
        return Interval(
            reduce(lambda a, b: self._apply(builtins.MIN, a, b), distinct),
            reduce(lambda a, b: self._apply(builtins.MAX, a, b), distinct),
        )

    def _operation(
        self, builtin: Builtin, operands: list[Interval[_End]]
    ) -> Interval[_End] | None:
        apply, zero = self._apply, self._number(0)
        a, b = operands[0], operands[-1]
        match builtin:
            case builtins.ADD | builtins.MIN | builtins.MAX:
                return Interval(*(apply(builtin, *e) for e in zip(a, b, strict=True)))
            case builtins.SUBTRACT:
                ends = zip(a, reversed(b), strict=True)
                return Interval(*(apply(builtin, *e) for e in ends))
            case builtins.NEGATE:
                return Interval(apply(builtin, a.high), apply(builtin, a.low))
            case builtins.FLOOR_DIVIDE if b.low != b.high:  # It may be near zero.
                return self._hull([*a, *(apply(builtins.NEGATE, end) for end in a)])
            case (
                builtins.MULTIPLY
                | builtins.FLOOR_DIVIDE
                | builtins.SHIFT_LEFT
                | builtins.SHIFT_RIGHT
            ):
                return self._hull(apply(builtin, *ends) for ends in product(a, b))
            case builtins.MODULO:
                return self._hull([zero, *b])
            case builtins.ABS:
                return self._hull([zero, *(apply(builtin, end) for end in a)])
        return None


class Static(_Intervals[int]):
    """What is known while generating."""

    def __init__(
        self, definitions: Definitions, stepped: Stepped, sizes: Iterable[ir.Expr]
    ) -> None:
        super().__init__(definitions, stepped)
        self._known: dict[ir.Expr, Interval[int]] = {
            size: Interval(0, _SMALL) for size in sizes if isinstance(size, ir.Var)
        }

    def of(self, expr: ir.Expr) -> Interval[int]:
        """The values that an integer or a bool can have."""
        if expr not in self._known:
            found, values = self.exact(expr), expr.type.range
            fits = found.low in values and found.high in values
            self._known[expr] = found if fits else Interval(values[0], values[-1])
        return self._known[expr]

    def exact(self, expr: ir.Expr) -> Interval[int]:
        """Those that it would have if its own operation could not wrap."""
        anything = Interval(expr.type.range[0], expr.type.range[-1])
        if between := self._stepped.get(expr):
            return self._union(between)
        match expr:
            case ir.Const(value):
                return Interval(int(value), int(value))
            case ir.Undefined():
                return Interval(0, 0)
            case ir.Read(field=ir.Field.SIZE | ir.Field.LENGTH):
                return Interval(0, _SMALL)
            case ir.Var():
                return self._variable(expr) or anything
            case ir.Cast(operand) if operand.type.is_float:
                return Interval(-_COORDINATE, _COORDINATE)
            case ir.Cast(operand):
                return self.of(operand)
            case ir.Select(_, a, b):
                return self._union((a, b))
            case ir.Call(builtin, operands) if expr.type.is_int and not builtin.result:
                return self._call(builtin, list(map(self.of, operands))) or anything
        return anything

    def _call(
        self, builtin: Builtin, operands: list[Interval[int]]
    ) -> Interval[int] | None:
        a, b = operands[0], operands[-1]
        largest = max(abs(end) for each in operands for end in each)
        match builtin:
            case builtins.AND if max(a.low, b.low) >= 0:
                return Interval(0, min(x.high for x in operands if x.low >= 0))
            case builtins.OR | builtins.XOR if min(a.low, b.low) >= 0:
                return Interval(0, 2 * largest)
            case builtins.SHIFT_LEFT | builtins.POWER if b.high >= 64:
                return Interval(-(2**64), 2**64)
            case builtins.SHIFT_LEFT | builtins.SHIFT_RIGHT if b.low < 0:
                return self._operation(builtin, [a, Interval(0, 63)])
            case builtins.POWER:
                largest = max(*map(abs, a), 1) ** max(b.high, 0)
                return Interval(-largest, largest)
            case trip_counts.TRIP_COUNT:
                largest = max(a.high, operands[1].high) - min(a.low, operands[1].low)
                return Interval(-largest, largest)
        if builtin is _FMA:
            return Interval(-largest * (largest + 1), largest * (largest + 1))
        return self._operation(builtin, operands)

    def _variable(self, var: ir.Var) -> Interval[int] | None:
        match self._definitions.get(var):
            case ir.Let(_, value):
                return self.of(value)
            case ir.For(index, start, stop) if index is var:
                low = self.of(start).low
                return Interval(low, max(low, self.of(stop).high - 1))
            case ir.If() as branch:
                return self._union(ir.incoming(branch, var))
            case ir.Loop(over=(start, stop, _)) as loop if var is loop.carried[0]:
                return self._union((start, stop))
            case ir.Loop() | ir.For() as loop:
                # One iteration tells a counter from a value that takes in data.
                first, later = ir.incoming(loop, var)
                self._known[var] = self._hull([-_SMALL, _SMALL, *self.of(first)])
                return self._union((var, later))
        return None

    def _union(self, values: Iterable[ir.Expr]) -> Interval[int]:
        return self._hull(end for value in values for end in self.of(value))

    def _number(self, value: int) -> int:
        return value

    def _apply(self, builtin: Builtin, *operands: int) -> int:
        return int(builtin.reference(*operands))


class OnHost(_Intervals[ir.Expr]):
    """What the host can work out from a call's sizes and arguments, as code."""

    def __init__(
        self, definitions: Definitions, stepped: Stepped, given: set[ir.Var]
    ) -> None:
        """`given` are the variables that hold sizes and arguments."""
        super().__init__(definitions, stepped)
        self._given = given
        self._lets: dict[object, ir.Let] = {}
        self._defined: set[ir.Var] = set()
        self._numbers: dict[object, ir.Const] = {}
        self._values: dict[ir.Expr, ir.Expr | None] = {}
        self._known: dict[ir.Expr, Interval[ir.Expr] | None] = {}

    def definitions(self, values: Iterable[ir.Expr]) -> list[ir.Let]:
        """What must run before some values are read, and was not asked for before."""
        reads = {let.var: ir.variables(let.value) for let in self._lets.values()}
        live = (
            reachable(ir.variables(*values), lambda v: reads.get(v, ())) - self._defined
        )
        self._defined |= live
        return [let for let in self._lets.values() if let.var in live]

    def value(self, expr: ir.Expr) -> ir.Expr | None:
        """The value itself, if it is the same wherever the body has it."""
        if expr not in self._values:
            self._values[expr] = self._value(expr)
        return self._values[expr]

    def of(self, expr: ir.Expr) -> Interval[ir.Expr] | None:
        """None for a value that depends on data."""
        if expr not in self._known:
            same = self.value(expr)
            self._known[expr] = Interval(same, same) if same else self._varying(expr)
        return self._known[expr]

    def _value(self, expr: ir.Expr) -> ir.Expr | None:
        if isinstance(expr, ir.Const):
            return self._bound(expr)
        if isinstance(expr, ir.Read) or expr in self._given:
            is_symbolic = expr.type in (DType.i64, DType.bool)
            return self._apply(UNLESS_SYMBOLIC, expr) if is_symbolic else expr
        if isinstance(expr, ir.Var):
            match self._definitions.get(expr):
                case ir.Let(_, value):
                    return self.value(value)
                case ir.If(condition) as branch:
                    return self.value(ir.Select(condition, *ir.incoming(branch, expr)))
            return None
        if not all(map(self.value, ir.operands(expr))):
            return None
        return self._bound(ir.map_operands(expr, lambda e: self.value(e) or e))

    def _varying(self, expr: ir.Expr) -> Interval[ir.Expr] | None:
        if expr.type is not DType.i64:
            return None
        if between := self._stepped.get(expr):
            return self._union(between)
        match self._definitions.get(expr) if isinstance(expr, ir.Var) else expr:
            case ir.Let(_, value):
                return self.of(value)
            case ir.For(index, start, stop) if index is expr:
                return self._indices(self.of(start), self.of(stop))
            case ir.Loop(over=(start, stop, _)) as loop if expr is loop.carried[0]:
                return self._union((start, stop))
            case ir.If() as branch:
                return self._union(ir.incoming(branch, expr))
            case ir.Select(_, a, b):
                return self._union((a, b))
            case ir.Call(builtin, operands) if all(map(self.of, operands)):
                known = list(filter(None, map(self.of, operands)))
                match builtin, operands:
                    case builtins.AND, (_, ir.Const(mask)) if mask >= 0:
                        return Interval(self._number(0), known[1].high)
                return self._operation(builtin, known)
        return None

    def _indices(
        self, start: Interval[ir.Expr] | None, stop: Interval[ir.Expr] | None
    ) -> Interval[ir.Expr] | None:
        """A loop with no iterations counts as one at zero."""
        if not (start and stop):
            return None
        runs = self._apply(builtins.LESS, start.low, stop.high)
        ends = start.low, self._apply(builtins.SUBTRACT, stop.high, self._number(1))
        zero = self._number(0)
        return Interval(*(self._bound(ir.select(runs, end, zero)) for end in ends))

    def _union(self, values: Iterable[ir.Expr]) -> Interval[ir.Expr] | None:
        each = list(map(self.of, values))
        ends = (end for interval in filter(None, each) for end in interval)
        return self._hull(ends) if all(each) else None

    def _number(self, value: int) -> ir.Expr:
        return self._bound(ir.constant(value, DType.i64))

    def _apply(self, builtin: Builtin, *operands: ir.Expr) -> ir.Expr:
        match builtin, operands:
            case builtins.MULTIPLY, (ir.Const(0), _) | (_, ir.Const(0)):
                return self._number(0)
            case builtins.ADD, (ir.Const(0), other) | (other, ir.Const(0)):
                return other
        return self._bound(ir.call(builtin, *operands))

    def _bound(self, expr: ir.Expr) -> ir.Expr:
        """Equal expressions become one variable."""
        if isinstance(expr, ir.Const):
            return self._numbers.setdefault((repr(expr.value), expr.type), expr)
        if not (operands := ir.operands(expr)):
            return expr
        is_plain = isinstance(expr, ir.Call) and expr.builtin is UNLESS_SYMBOLIC
        name = f"plain_{describe(operands[0])}" if is_plain else describe(expr)
        let = ir.Let(ir.Var(name, expr.type), expr)
        return self._lets.setdefault(ir.structural_key(expr), let).var
