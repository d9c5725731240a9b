"""The typing rules: which type operands meet in, and what an operator gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from opforge.lang import builder as build
from opforge.lang import builtins, ir, limits
from opforge.lang.builder import Builder
from opforge.lang.builtins import Builtin, Domain
from opforge.lang.values import Literal, Misuse, Numeric, Value, Weak, describe, number
from opforge.spec.dtypes import DType, promote

ZERO_DIVISION = "ZeroDivisionError: integer division or modulo by zero"

# A weak value is rebuilt at each use, so a long chain of them would grow without bound.
_MAX_WEAK_COST = 200

_EXACT_ON_INTEGERS = {
    builtins.POWER: lambda a, b: a**b,
    builtins.SHIFT_LEFT: lambda a, b: a << b,
    builtins.SHIFT_RIGHT: lambda a, b: a >> b,
}


@dataclass(frozen=True)
class Arithmetic:
    builder: Builder
    dtype: DType
    """The op's dtype."""

    @property
    def real(self) -> DType:
        """The type of a float that meets no other."""
        return self.dtype.compute if self.dtype.is_float else DType.f32

    def default(self, value: Numeric) -> DType:
        """The type that a value has, or would take alone."""
        if isinstance(value, Literal):
            return self.real if isinstance(value.value, float) else DType.i64
        return value.default if isinstance(value, Weak) else value.type

    def common(self, values: Sequence[Numeric], *, wraps: bool = False) -> DType:
        """The type that values meet in.

        An integer literal that does not fit widens it, so that `x < 256` holds for a
        u8, unless the operation `wraps` to the same result either way.
        """
        typed = [value.type for value in values if isinstance(value, ir.Expr)]
        weak = [v.default for v in values if isinstance(v, Weak) and not v.integers]
        if not any(dtype.is_float for dtype in typed):
            typed += weak
            if any(self.default(value).is_float for value in values):
                return reduce(promote, typed, self.real)
        met = reduce(promote, typed, DType.bool)
        literals = [integer for value in values for integer in integers(value)]
        if met.is_float or not literals:
            return met
        if met.is_int and (wraps or all(integer in met.range for integer in literals)):
            return met
        if not wraps and any(integer not in DType.i64.range for integer in literals):
            raise Misuse(f"{max(literals, key=abs)} does not fit in i64")
        return DType.i64

    def coerce(self, value: Numeric, dtype: DType) -> ir.Expr:
        """A value as an expression of the given type."""
        self.builder.depends_on_half |= dtype is not dtype.compute
        if isinstance(value, Literal):
            return build.constant(value.value, dtype)
        if isinstance(value, Weak):
            adapts = dtype.is_float or (value.integers and dtype.is_int)
            built = value.build(dtype.compute if adapts else value.default)
            value = self.builder.bind(built, value.name) if value.name else built
        return build.cast(value, dtype)

    def settle(self, value: Numeric) -> ir.Expr:
        return self.coerce(value, self.common([value]))

    def truth(self, value: Value) -> ir.Expr:
        if isinstance(value, tuple | str | None):
            return ir.TRUE if value else ir.FALSE
        return self.coerce(number(value), DType.bool)

    def name(self, value: Value, name: str) -> Value:
        """The value, ready to be read any number of times under a name."""
        if isinstance(value, tuple):
            self.builder.step()
            limits.check_steps(len(value))
            return tuple(self.name(item, name) for item in value)
        if isinstance(value, Weak):
            built = value.build(value.default)
            if build.cost(built) <= _MAX_WEAK_COST:
                return replace(value, name=name) if ir.operands(built) else value
            value = built
        return self.builder.bind(value, name) if isinstance(value, ir.Expr) else value

    def apply(self, builtin: Builtin, *arguments: Value) -> Numeric:
        values = [number(argument) for argument in arguments]
        floats = [value for value in values if self.default(value).is_float]
        if floats and builtin.domain in (Domain.INTEGERS, Domain.BITS):
            kind = describe(floats[0])
            raise Misuse(f"'{builtin.name}' takes integers, not {kind}")
        if builtin in builtins.ROUNDINGS and not floats:
            return values[0]
        if literals := _literals(values):
            return self._fold(builtin, literals)
        if builtin is builtins.POWER and (product := self._small_power(*values)):
            return product

        dtype = self.common(values, wraps=builtin.wraps)
        if builtin.domain is Domain.FLOATS and not dtype.is_float:
            dtype = self.real
        elif dtype is DType.bool and builtin.domain not in (Domain.BITS, Domain.ANY):
            dtype = DType.i64
        if self._stays_weak(builtin, values, dtype):
            inner = [
                replace(v, name=None) if isinstance(v, Weak) else v for v in values
            ]
            return Weak(
                dtype,
                lambda t: build.call(builtin, *(self.coerce(v, t) for v in inner)),
            )
        operands = [self.coerce(value, dtype) for value in values]
        if dtype.is_int and (builtin.divides or builtin is builtins.POWER):
            operands = self._guard_division(builtin, *operands)
        return build.call(builtin, *operands)

    def _stays_weak(
        self, builtin: Builtin, values: list[Numeric], dtype: DType
    ) -> bool:
        if builtin.is_predicate or any(isinstance(v, ir.Expr) for v in values):
            return False
        from_scalar = any(isinstance(v, Weak) and not v.integers for v in values)
        ring = builtin.wraps and builtin.domain is Domain.NUMBERS
        return dtype.is_float or (from_scalar and ring)

    def _guard_division(
        self, builtin: Builtin, a: ir.Expr, b: ir.Expr
    ) -> list[ir.Expr]:
        zero = build.constant(0, b.type)
        b = self.builder.bind(b, "divisor" if builtin.divides else "exponent")
        if builtin.divides:
            valid = build.call(builtins.NOT_EQUAL, b, zero)
        else:
            a = self.builder.bind(a, "base")
            natural = build.call(builtins.GREATER_EQUAL, b, zero)
            nonzero = build.call(builtins.NOT_EQUAL, a, zero)
            valid = build.select(natural, ir.TRUE, nonzero)
        self.builder.check(valid, ZERO_DIVISION)
        return [a, b]

    def _fold(self, builtin: Builtin, values: list[int | float]) -> Numeric:
        """Arithmetic on literals is Python's own: in doubles, or exact for integers."""
        exact = builtin.domain is not Domain.FLOATS and float not in map(type, values)
        if exact and builtin in _EXACT_ON_INTEGERS:
            if 0 <= values[1] <= 4096 and abs(values[0]) < 1 << 4096:
                return _integer(_EXACT_ON_INTEGERS[builtin](*values))
            if builtin is not builtins.POWER:
                raise Misuse(f"cannot shift by {values[1]}")
            exact = False
        if exact and builtin.divides and values[1] == 0:
            raise Misuse("integer division by zero")
        if exact:
            result = builtin.reference(*values)
        else:
            doubles = [build.constant(value, DType.f64).value for value in values]
            result = builtin.evaluate(doubles, DType.f64)
        if builtin.is_predicate:
            return ir.TRUE if result else ir.FALSE
        return _integer(int(result)) if exact else Literal(float(result))

    def _small_power(self, base: Numeric, exponent: Numeric) -> Numeric | None:
        """A power with a small literal exponent, without `pow`."""
        if not isinstance(exponent, Literal):
            return None
        if exponent.value == 0.5:
            return self.apply(builtins.SQRT, base)
        is_real = isinstance(exponent.value, float) or exponent.value < 0
        if is_real and not self.default(base).is_float:
            return self.apply(builtins.POWER, self.coerce(base, self.real), exponent)
        if exponent.value not in (-2, -1, 1, 2, 3, 4):
            return None
        if exponent.value < 0:
            positive = self.apply(builtins.POWER, base, Literal(-exponent.value))
            return self.apply(builtins.DIVIDE, Literal(1), positive)
        if isinstance(base, ir.Expr):
            base = self.builder.bind(base, "base")
        factors = [base] * int(exponent.value)
        return reduce(lambda a, b: self.apply(builtins.MULTIPLY, a, b), factors)


def integers(value: Numeric) -> tuple[int, ...]:
    """The integer literals that a value may be."""
    if isinstance(value, Literal) and isinstance(value.value, int):
        return (value.value,)
    return (value.integers or ()) if isinstance(value, Weak) else ()


def _integer(value: int) -> Literal:
    if value.bit_length() > limits.MAX_LITERAL_BITS:
        raise Misuse(f"a constant has at most {limits.MAX_LITERAL_BITS:,} bits")
    return Literal(value)


def _literals(values: list[Numeric]) -> list[int | float] | None:
    found = [value.value for value in values if isinstance(value, Literal)]
    return found if len(found) == len(values) else None
