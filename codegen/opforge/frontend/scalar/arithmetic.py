"""The typing rules: which type operands meet in, and what an operator gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from opforge import ir
from opforge.frontend.scalar.body_builder import BodyBuilder
from opforge.frontend.scalar.overflows import OVERFLOWING
from opforge.frontend.scalar.widening import is_narrow
from opforge.frontend.values import (
    Literal,
    LoweringError,
    Numeric,
    Value,
    Weak,
    describe,
    number,
)
from opforge.ir import builtins
from opforge.ir.builtins import Builtin, Domain
from opforge.spec import limits
from opforge.spec.dtypes import DType, promote

ZERO_DIVISION = "ZeroDivisionError: integer division or modulo by zero"
NEGATIVE_EXPONENT = (
    "an integer is needed here, but the exponent is negative; make the base a float"
)

# A weak value is rebuilt at each use, so a long chain of them would grow without bound.
_MAX_WEAK_COST = 200

_BELOW_I64 = (DType.bool, *filter(is_narrow, DType))

_EXACT_ON_INTEGERS = {
    builtins.POWER: lambda a, b: a**b,
    builtins.SHIFT_LEFT: lambda a, b: a << b,
    builtins.SHIFT_RIGHT: lambda a, b: a >> b,
}


@dataclass(frozen=True)
class Arithmetic:
    builder: BodyBuilder
    dtype: DType
    """The op's dtype."""
    has_doubles: bool = False
    """Whether a kernel declares an f64 tensor."""

    @property
    def real(self) -> DType:
        """The type of a float that meets no other."""
        if self.has_doubles:
            return DType.f64
        return self.dtype.compute if self.dtype.is_float else DType.f32

    def default(self, value: Value) -> DType:
        """The type that a number has, or would take alone."""
        if isinstance(value := number(value), Literal):
            return self.real if isinstance(value.value, float) else DType.i64
        return value.default if isinstance(value, Weak) else value.type

    def is_float(self, value: Value) -> bool:
        return self.default(value).is_float

    def common(self, values: Sequence[Numeric], *, wraps: bool = False) -> DType:
        """The type that values meet in.

        An integer literal that does not fit widens it, so that `x < 256` holds for a
        u8, unless the operation `wraps` to the same result either way.
        """
        typed = [value.type for value in values if isinstance(value, ir.Expr)]
        weak = [v.default for v in values if isinstance(v, Weak) and not v.integers]
        if not any(dtype.is_float for dtype in typed):
            typed += weak
            if any(map(self.is_float, values)):
                return reduce(promote, typed, self.real)
        met = reduce(promote, typed, DType.bool)
        literals = [integer for value in values for integer in integers(value)]
        if met.is_float or not literals:
            return met
        if met.is_int and (wraps or all(integer in met.range for integer in literals)):
            return met
        if not wraps and any(integer not in DType.i64.range for integer in literals):
            raise LoweringError(f"{max(literals, key=abs)} does not fit in i64")
        return DType.i64

    def coerce(self, value: Value, dtype: DType) -> ir.Expr:
        """A number as an expression of the given type."""
        self.builder.depends_on_half |= dtype is not dtype.compute
        if isinstance(value := number(value), Literal):
            return self.builder.note_rounding(ir.constant(value.value, dtype), dtype)
        if isinstance(value, Weak):
            widens = dtype is DType.i64 and value.default.is_int and not value.is_whole
            adapts = dtype.is_float or widens or (value.integers and dtype.is_int)
            built = value.build(dtype.compute if adapts else value.default)
            if value.is_whole and dtype.is_float:
                built = _exact_if_whole(value, built)
            elif value.is_whole:
                self.builder.check(value.is_whole, NEGATIVE_EXPONENT)
            value = self.builder.bind(built, value.name) if value.name else built
        return self.builder.note_rounding(ir.cast(value, dtype), dtype)

    def yielded(self, value: Value, dtype: DType) -> ir.Expr:
        """As `coerce`, for a branch or a loop, which may have no number to hand on."""
        is_number = isinstance(value, Numeric)
        return self.coerce(value, dtype) if is_number else ir.Undefined(dtype)

    def part(self, value: Numeric, dtype: DType, whole: DType) -> ir.Expr:
        """As `coerce`, but with no statement, for a part of a weak value.

        That has the type `whole` by default. If it is an integer, it answers for the
        powers in its parts.
        """
        if isinstance(value, Weak):
            value = replace(value, name=None)
            if whole.is_int and value.is_whole:
                return value.build(dtype.compute)
        return self.coerce(value, dtype)

    def index(self, value: Value) -> ir.Expr:
        """A subscript, a bound or a size. See Note [Indices are computed in i64]."""
        for integer in integers(value):
            if integer not in DType.i64.range:
                raise LoweringError(f"{integer} does not fit in i64")
        if isinstance(value, Weak) and value.default.is_int:
            value = replace(value, default=DType.i64)
        self.builder.widening.indices.append(index := self.coerce(value, DType.i64))
        return index

    def term(self, value: Value) -> Value:
        """A value as a sum or a product takes it: an integer becomes an i64."""
        if isinstance(value, ir.Expr | Weak) and self.default(value) in _BELOW_I64:
            return self.coerce(value, DType.i64)
        return value

    def settle(self, value: Value) -> ir.Expr:
        return self.coerce(value, self.common([number(value)]))

    def truth(self, value: Value) -> ir.Expr:
        if isinstance(value, tuple | str | None):
            return ir.TRUE if value else ir.FALSE
        return self.coerce(value, DType.bool)

    def test(self, comparison: Builtin, a: Value, b: Value) -> ir.Expr:
        return self.truth(self.apply(comparison, a, b))

    def fold(self, combine: Builtin, terms: Sequence[Value]) -> Value:
        """The sum, the product or an extreme of one term or more."""
        if combine in builtins.EXTREMES:
            dtype = self.common(list(map(number, terms)))
            combine = builtins.reduction_step(combine, dtype)
        return reduce(lambda a, b: self.apply(combine, a, b), terms)

    def name(self, value: Value, name: str) -> Value:
        """The value, ready to be read any number of times under a name."""
        if isinstance(value, tuple):
            self.builder.step()
            limits.check_steps(len(value))
            return tuple(self.name(item, name) for item in value)
        if isinstance(value, Weak):
            built = value.build(value.default)
            if ir.cost(built) <= _MAX_WEAK_COST:
                return replace(value, name=name) if ir.operands(built) else value
            value = self.coerce(replace(value, name=None), value.default)
        if not isinstance(value, ir.Expr):
            return value
        dtype = self.builder.rounded.get(value, value.type)
        return self.builder.note_rounding(self.builder.bind(value, name), dtype)

    def apply(self, builtin: Builtin, *arguments: Value) -> Numeric:
        values = [number(argument) for argument in arguments]
        floats = list(filter(self.is_float, values))
        if floats and builtin.domain in (Domain.INTEGERS, Domain.BITS):
            kind = describe(floats[0])
            raise LoweringError(f"'{builtin.name}' takes integers, not {kind}")
        if builtin in builtins.ROUNDINGS and not floats:
            return self.settle(values[0]) if wholeness(values) else values[0]
        literals = [value.value for value in values if isinstance(value, Literal)]
        if len(literals) == len(values):
            return _evaluate(builtin, literals)
        if builtin is builtins.POWER:
            if product := self._small_power(*values):
                return product
            if isinstance(values[1], ir.Expr):  # `2.0 ** (e - 127)` suits a u8 too.
                self.builder.widening.indices.append(values[1])

        dtype = self.common(values, wraps=builtin.wraps)
        if builtin.domain is Domain.FLOATS and not dtype.is_float:
            dtype = self.real
        elif dtype is DType.bool and builtin.domain not in (Domain.BITS, Domain.ANY):
            dtype = DType.i64
        if builtin is builtins.POWER and dtype.is_int:
            return self._integer_power(values[0], values[1], dtype)
        if self._stays_weak(builtin, values, dtype):
            return self._weak(builtin, values, dtype)
        operands = [self.coerce(value, dtype) for value in values]
        if dtype.is_int and builtin.divides:
            operands[1] = self.builder.bind(operands[1], "divisor")
            self.builder.check(self.truth(operands[1]), ZERO_DIVISION)
        return self._call(builtin, values, operands)

    def _call(
        self, builtin: Builtin, values: Sequence[Numeric], operands: list[ir.Expr]
    ) -> ir.Expr:
        """The operation on `values`, which `operands` give in its type."""
        result = ir.call(builtin, *operands)
        if is_narrow(dtype := result.type):
            literals = (integer for value in values for integer in integers(value))
            if builtin in OVERFLOWING or any(n not in dtype.range for n in literals):
                self.builder.widening.wrapping.add(result)
        return result

    def _stays_weak(
        self, builtin: Builtin, values: list[Numeric], dtype: DType
    ) -> bool:
        ring = builtin.wraps and builtin.domain is Domain.NUMBERS
        if dtype.is_int and wholeness(values):
            return ring
        if builtin.is_predicate or any(isinstance(v, ir.Expr) for v in values):
            return False
        from_scalar = any(isinstance(v, Weak) and not v.integers for v in values)
        return dtype.is_float or (from_scalar and ring)

    def _weak(self, builtin: Builtin, values: Sequence[Numeric], dtype: DType) -> Weak:
        def built(wanted: DType) -> ir.Expr:
            operands = [self.part(value, wanted, dtype) for value in values]
            return self._call(builtin, values, operands)

        return Weak(dtype, built, is_whole=wholeness(values) if dtype.is_int else None)

    def _integer_power(self, base: Numeric, exponent: Numeric, dtype: DType) -> Numeric:
        """`2 ** -bits` is 0.125 where it meets a float, so its type stays open."""
        count = self.coerce(exponent, dtype)
        natural = self.test(builtins.GREATER_EQUAL, count, Literal(0))
        power = self._weak(builtins.POWER, [base, count], dtype)
        is_whole = natural & (power.is_whole or ir.TRUE)
        power = replace(power, is_whole=is_whole)
        if isinstance(exponent, Literal) and not wholeness([base]):
            return self.settle(power)
        estimate = power.build(DType.f64)
        if isinstance(estimate, ir.Const) and ir.known(is_whole):
            fits = dtype.range.start < estimate.value < dtype.range.stop
            return self.settle(power) if fits else power
        return power

    def _small_power(self, base: Numeric, exponent: Numeric) -> Numeric | None:
        """A power with a small literal exponent, without `pow`."""
        if not isinstance(exponent, Literal):
            return None
        if exponent.value == 0.5:
            return self.apply(builtins.SQRT, base)
        is_real = isinstance(exponent.value, float) or exponent.value < 0
        if is_real and not self.is_float(base):
            return self.apply(builtins.POWER, self.coerce(base, self.real), exponent)
        if exponent.value not in (-2, -1, 1, 2, 3, 4):
            return None
        if exponent.value < 0:
            positive = self.apply(builtins.POWER, base, Literal(-exponent.value))
            return self.apply(builtins.DIVIDE, Literal(1), positive)
        if isinstance(base, ir.Expr):
            base = self.builder.bind(base, "base")
        return number(self.fold(builtins.MULTIPLY, [base] * int(exponent.value)))


def integers(value: Value) -> tuple[int, ...]:
    """The integer literals that a value may be."""
    if isinstance(value, Literal) and isinstance(value.value, int):
        return (value.value,)
    return (value.integers or ()) if isinstance(value, Weak) else ()


def wholeness(values: Sequence[Numeric]) -> ir.Expr | None:
    """Whether the powers of integers in some values are whole, if there are any."""
    each = [v.is_whole for v in values if isinstance(v, Weak) and v.is_whole]
    return ir.every(each) if each else None


def _exact_if_whole(value: Weak, real: ir.Expr) -> ir.Expr:
    """`pow` may round even `10 ** 3` wrongly, so the i64 stands wherever it can."""
    assert value.is_whole
    fits = ir.call(builtins.FUNCTIONS["abs"], real) < 2**62
    exact = ir.cast(value.build(DType.i64), real.type)
    return ir.select(value.is_whole & fits, exact, real)


def _evaluate(builtin: Builtin, values: list[int | float]) -> Numeric:
    """Arithmetic on literals is Python's own: in doubles, or exact for integers."""
    exact = builtin.domain is not Domain.FLOATS and float not in map(type, values)
    if exact and builtin in _EXACT_ON_INTEGERS:
        if 0 <= values[1] <= 4096 and abs(values[0]) < 1 << 4096:
            return _integer(_EXACT_ON_INTEGERS[builtin](*values))
        if builtin is not builtins.POWER:
            raise LoweringError(f"cannot shift by {values[1]}")
        exact = False
    if exact and builtin.divides and values[1] == 0:
        raise LoweringError("integer division by zero")
    if exact:
        result = builtin.reference(*values)
    else:
        doubles = [ir.constant(value, DType.f64).value for value in values]
        result = builtin.evaluate(doubles, DType.f64)
    if builtin.is_predicate:
        return ir.TRUE if result else ir.FALSE
    return _integer(int(result)) if exact else Literal(float(result))


def _integer(value: int) -> Literal:
    if value.bit_length() > limits.MAX_LITERAL_BITS:
        raise LoweringError(f"a constant has at most {limits.MAX_LITERAL_BITS:,} bits")
    return Literal(value)
