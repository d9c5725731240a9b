"""The operators and built-in functions, one record each.

A record says what the built-in takes, what it means (a Python reference, which the
interpreter and constant folding run), and how each back end spells it for each kind
of operand. Float spellings name their precision, so an f32 never reaches a double
function. In a spelling, `{0}` is an operand and `{T}` is the operands' scalar type.

A record also has a slope for each operand: `d` times the derivative by that operand, in
Python's syntax, over the operands `a`, `b` and `c` and the result `y`. Whatever `d` is
multiplied or divided by may be infinite: see Note [Strong zeros].
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from fractions import Fraction
from functools import partial
from typing import Any

from opforge.ir import numbers
from opforge.ir.numbers import Number
from opforge.spec.dtypes import FLOAT8S, DType


class Target(Enum):
    HOST = auto()
    CUDA = auto()
    SIMD = auto()
    TENSOR = auto()


class Domain(Enum):
    """The operands that a built-in takes."""

    FLOATS = auto()  # Integers and bools become floats.
    NUMBERS = auto()  # Bools become integers.
    INTEGERS = auto()  # Bools become integers; floats are a type error.
    BITS = auto()  # Floats are a type error.
    ANY = auto()


@dataclass(frozen=True)
class Spelling:
    f32: str
    f64: str
    integer: str
    boolean: str
    floats: str
    """For a template that has both precisions."""

    def of(self, dtype: DType, is_generic: bool = False) -> str:
        if dtype.is_float and is_generic:
            return self.floats
        if dtype.is_float:
            return self.f64 if dtype is DType.f64 else self.f32
        return self.integer if dtype.is_int else self.boolean


@dataclass(frozen=True, eq=False)
class Builtin:
    name: str
    arity: int
    domain: Domain
    reference: Callable[..., Number | Fraction]
    spellings: Mapping[Target, Spelling]
    cost: int = 1
    """Roughly, instructions. Schedules weigh skipping a block against testing it."""
    is_predicate: bool = False
    result: DType | None = None
    """For a bitcast. Any other has its operands' type, unless it is a predicate."""
    wraps: bool = False
    """Whether wrapping an integer operand first gives the same wrapped result."""
    divides: bool = False
    """Whether an integer zero as the second operand is an error."""
    is_approximate: bool = False
    """Whether a back end's float may differ from the reference in its last bits."""
    cancels: bool = False
    """Whether that error is absolute near its roots, in every library."""
    slopes: tuple[str | None, ...] = ()
    """None, or no slopes at all, where a small change of a float changes nothing."""

    def with_slopes(self, *slopes: str | None) -> Builtin:
        return replace(self, slopes=slopes)

    def __repr__(self) -> str:
        return self.name

    def spelling(self, target: Target, dtype: DType, is_generic: bool = False) -> str:
        if target is Target.TENSOR and self.is_dispatched(dtype):
            return f'call.builtin("{self.name}", {_operands(self.arity)})'
        return self.spellings[target].of(dtype, is_generic)

    def is_dispatched(self, dtype: DType) -> bool:
        """Whether tensors get it from a private op. See `builtin_op`."""
        is_linear = self.name in ("+", "-")
        return dtype.is_float and not (is_linear or self.is_predicate or self.result)

    def evaluate(self, values: list[Number], dtype: DType) -> Number:
        """The result for operands of one type. A reference's overflow is +inf."""
        try:
            result = self.reference(*values)
        except ValueError:
            result = math.nan
        except OverflowError:
            result = math.inf
        dtype = DType.bool if self.is_predicate else self.result or dtype
        return numbers.convert(result, dtype)


def _spell(text: str, *, integer: str = "", boolean: str = "") -> Spelling:
    return Spelling(text, text, integer or text, boolean or integer or text, text)


def _from_c(name: str, operands: str) -> Spelling:
    generic = _spell(f"OF_LIBM({name}, {operands})")
    return replace(generic, f32=f"::{name}f({operands})", f64=f"::{name}({operands})")


def _targets(
    scalar: str | Spelling,
    simd: str | Spelling | None = None,
    tensor: str | Spelling | None = None,
    cuda: str | Spelling | None = None,
) -> dict[Target, Spelling]:
    """A back end that is not given spells it as scalar code does."""
    given = {
        Target.HOST: scalar,
        Target.SIMD: simd,
        Target.TENSOR: tensor,
        Target.CUDA: cuda,
    }
    chosen = {target: text or scalar for target, text in given.items()}
    return {t: _spell(s) if isinstance(s, str) else s for t, s in chosen.items()}


def _operands(arity: int) -> str:
    return ", ".join(f"{{{position}}}" for position in range(arity))


def spelt(text: str, cuda: str | None = None) -> dict[Target, Spelling]:
    """One spelling for every type."""
    return _targets(text, cuda=cuda)


def runtime_function(name: str, arity: int) -> dict[Target, Spelling]:
    """A function that the runtime defines for every back end and type."""
    return _targets(f"of::{name}({_operands(arity)})")


def _libm(
    name: str, arity: int = 1, *, vec: str = "", libm: str = ""
) -> dict[Target, Spelling]:
    """A function of C's maths library that `at::vec` has as a method.

    `vec` names the runtime's replacement where the method of `at::vec` will not do.
    """
    operands, simd = _operands(arity), vec or f"vectorized<&of::AtenVec<{{T}}>::{name}>"
    return _targets(_from_c(libm or name, operands), simd=f"of::{simd}({operands})")


def _arithmetic(symbol: str, name: str, reference: Callable[..., Any]) -> Builtin:
    # Scalar C++ widens small integers, and CUDA has no -fwrapv.
    infix = f"{{0}} {symbol} {{1}}"
    scalar = _spell(infix, integer=f"of::{name}({{0}}, {{1}})")
    spellings = _targets(scalar, infix, infix)
    return Builtin(symbol, 2, Domain.NUMBERS, reference, spellings, wraps=True)


def _bitwise(symbol: str, logical: str, reference: Callable[..., Any]) -> Builtin:
    infix = f"{{0}} {symbol} {{1}}"
    scalar = _spell(f"{{T}}({infix})", boolean=f"{{0}} {logical} {{1}}")
    spellings = _targets(scalar, infix, infix)
    return Builtin(symbol, 2, Domain.BITS, reference, spellings, wraps=True)


def _comparison(symbol: str, reference: Callable[..., Any]) -> Builtin:
    spellings = _targets(f"{{0}} {symbol} {{1}}")
    return Builtin(symbol, 2, Domain.NUMBERS, reference, spellings, is_predicate=True)


def _division(name: str, runtime: str, reference: Callable[..., Any]) -> Builtin:
    spellings = runtime_function(runtime, 2)
    return Builtin(name, 2, Domain.NUMBERS, reference, spellings, 30, divides=True)


def _rounding(name: str, reference: Callable[[float], int], libm: str = "") -> Builtin:
    def rounded(x: float) -> float:
        return math.copysign(reference(x), x) if math.isfinite(x) else x

    return Builtin(name, 1, Domain.FLOATS, rounded, _libm(name, libm=libm))


def _maths(
    name: str,
    reference: Callable[..., Any],
    *slopes: str,
    spellings: Mapping[Target, Spelling] | None = None,
    vec: str = "",
    cost: int = 30,
) -> Builtin:
    """A function of floats, one for each slope. By default it is the C library's."""
    spellings = spellings or _libm(name, len(slopes), vec=vec)
    builtin = Builtin(name, len(slopes), Domain.FLOATS, reference, spellings, cost)
    return replace(builtin, is_approximate=True, slopes=slopes)


def in_runtime(
    name: str, arity: int, domain: Domain, reference: Callable[..., Any], cpp: str = ""
) -> Builtin:
    """One that the runtime defines for every back end, under this name or `cpp`."""
    return Builtin(name, arity, domain, reference, runtime_function(cpp or name, arity))


def _test(name: str, reference: Callable[[float], bool], cpp: str) -> Builtin:
    return replace(
        in_runtime(name, 1, Domain.FLOATS, reference, cpp), is_predicate=True
    )


def _of_half_turns(name: str, reference: Callable[..., Any], slope: str) -> Builtin:
    spellings = _targets(f"of::{name}({{0}})", cuda=_from_c(name, "{0}"))
    return _maths(name, reference, slope, spellings=spellings, cost=40)


def _formula(name: str, reference: Callable[..., Any], *slopes: str) -> Builtin:
    """A function of floats that runtime/core/formulas.h makes of others."""
    spellings = runtime_function(name, len(slopes))
    return _maths(name, reference, *slopes, spellings=spellings, cost=60)


def _odd(reference: Callable[[float], float], pole: float) -> Callable[[float], float]:
    """An odd function, which is infinite at `pole` and where it overflows."""

    def extended(x: float) -> float:
        try:
            return x * math.inf if abs(x) == pole else reference(x)
        except OverflowError:
            return x * math.inf

    return extended


def _logaddexp(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(0 if a == b else -abs(a - b)))


def _bitcast(source: DType, to: DType, cpp: str, aten: str) -> Builtin:
    spellings = _targets(
        f"of::bitcast<{cpp}>({{0}})", tensor=f"{{0}}.detach().view(at::k{aten})"
    )
    reference = partial(numbers.reinterpret, source=source, to=to)
    return Builtin(f"bitcast_{to}", 1, Domain.ANY, reference, spellings, result=to)


def _rounding_to(dtype: DType) -> Builtin:
    reference = partial(numbers.convert, dtype=dtype)
    spellings = _targets(f"of::round_to_float8<of::{dtype}>({{0}})")
    return Builtin(dtype.name, 1, Domain.FLOATS, reference, spellings, slopes=("d",))


def _pole(reference: Callable[[float], float], at: float) -> Callable[[float], float]:
    return lambda x: -math.inf if x == at else reference(x)


def _lgamma(x: float) -> float:
    return math.inf if x <= 0 and x % 1 == 0 else math.lgamma(x)


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x)) if x > 0 else math.exp(x) / (1 + math.exp(x))


def _extreme(name: str, beats: str, reference: Callable[..., Number]) -> Builtin:
    """`min` or `max`. A tie is split evenly, and a NaN wins."""
    second = f"b {beats} a or isnan(b)"
    slopes = (
        f"0 if {second} else 0.5 * d if a == b else d",
        f"d if {second} else 0.5 * d if a == b else 0",
    )
    return in_runtime(name, 2, Domain.ANY, reference).with_slopes(*slopes)


def _first_wins(extreme: Builtin, beats: str) -> Builtin:
    second = f"b {beats} a or isnan(b)"
    slopes = (f"0 if {second} else d", f"d if {second} else 0")
    return replace(extreme, name=f"first_{extreme.name}", slopes=slopes)


# Digamma: reflect, step up by ten, and sum the asymptotic series there. Each side of
# the reflection gets a harmless operand where it is not taken.
_LGAMMA_SLOPE = f"""
x = 1 - a if a < 0.5 else a
steps = {" + ".join(f"1 / (x + {step})" for step in range(10))}
z = x + 10
w = 1 / (z * z)
tail = 1 / 240 - w * (1 / 132 - w * (691 / 32760 - w / 12))
series = w * (1 / 12 - w * (1 / 120 - w * (1 / 252 - w * tail)))
turn = a if a < 0.5 else 0.5
d * (log(z) - 0.5 / z - series - steps - pi * cospi(turn) / sinpi(turn))
"""
_GAUSSIAN = f"({2 / math.sqrt(math.pi)} * exp(-a * a))"
# 1 - y * y would lose every digit as y nears 1.
_TANH_SLOPE = """
rise = 1 + abs(y)
d * (1 - y * y if abs(a) < 0.5 else exp(-2 * abs(a)) * rise * rise)
"""
# Scaled, so that the squares neither overflow nor vanish. At the origin it is 0.
_ATAN2_SLOPE = """
size = grad_as(max(abs(a), abs(b)), 0)
u = a / size
v = b / size
d * (0 if size == 0 or isinf(size) else {} / (u * u + v * v) / size)
"""
_HYPOT_SLOPE = "d * (0 if y == 0 else copysign(1, {0}) if isinf({0}) else {0} / y)"
# Equal infinities are a tie like any other.
_LOGADDEXP_SLOPE = "d * sigmoid(0 if a == b and isinf(a) else {})"

ADD = _arithmetic("+", "add", operator.add).with_slopes("d", "d")
SUBTRACT = _arithmetic("-", "subtract", operator.sub).with_slopes("d", "-d")
MULTIPLY = _arithmetic("*", "multiply", operator.mul).with_slopes("d * b", "d * a")
DIVIDE = Builtin(
    "/", 2, Domain.FLOATS, numbers.divide, spelt("{0} / {1}"), cost=8
).with_slopes("d / b", "-(d / b) * y")
FLOOR_DIVIDE = _division("//", "floor_divide", numbers.floor_divide)
MODULO = _division("%", "floor_modulo", numbers.floor_modulo).with_slopes(
    "d", "-d * (a // b)"
)
POWER = Builtin(
    "**",
    2,
    Domain.NUMBERS,
    numbers.power,
    {
        target: replace(floats, integer="of::power({0}, {1})")
        for target, floats in _libm("pow", 2).items()
    },
    cost=80,
    is_approximate=True,
    slopes=("d * b * a ** (b - 1)", "d * y * log(1 if a == 0 and b >= 0 else a)"),
)
NEGATE = Builtin(
    "-",
    1,
    Domain.NUMBERS,
    operator.neg,
    _targets(_spell("-{0}", integer="of::negate({0})"), "-{0}", "-{0}"),
    wraps=True,
    slopes=("-d",),
)

AND = _bitwise("&", "&&", operator.and_)
OR = _bitwise("|", "||", operator.or_)
XOR = _bitwise("^", "!=", operator.xor)
INVERT = Builtin(
    "~",
    1,
    Domain.BITS,
    lambda x: not x if isinstance(x, bool) else ~x,
    _targets(_spell("{T}(~{0})", boolean="!{0}"), "~{0}", "~{0}"),
    wraps=True,
)
SHIFT_LEFT = in_runtime("<<", 2, Domain.INTEGERS, numbers.shift_left, "shift_left")
SHIFT_RIGHT = in_runtime(">>", 2, Domain.INTEGERS, numbers.shift_right, "shift_right")

EQUAL = _comparison("==", operator.eq)
NOT_EQUAL = _comparison("!=", operator.ne)
LESS = _comparison("<", operator.lt)
LESS_EQUAL = _comparison("<=", operator.le)
GREATER = _comparison(">", operator.gt)
GREATER_EQUAL = _comparison(">=", operator.ge)

SQRT = Builtin(
    "sqrt", 1, Domain.FLOATS, math.sqrt, _libm("sqrt"), cost=8, slopes=("d / (2 * y)",)
)
MIN = _extreme("min", "<", lambda a, b: b if b < a or b != b else a)
MAX = _extreme("max", ">", lambda a, b: b if b > a or b != b else a)
_FIRST = {MAX: _first_wins(MAX, ">"), MIN: _first_wins(MIN, "<")}
EXTREMES = (MAX, MIN, *_FIRST.values())
GRAD_AS = in_runtime("grad_as", 2, Domain.FLOATS, lambda a, _: a).with_slopes(None, "d")
ABS = in_runtime("abs", 1, Domain.NUMBERS, abs).with_slopes(
    "d if a > 0 else -d if a < 0 else 0"
)
IS_NAN = _test("isnan", math.isnan, "is_nan")
IS_INF = _test("isinf", math.isinf, "is_inf")
ROUNDINGS = (
    _rounding("round", round, libm="rint"),
    _rounding("floor", math.floor),
    _rounding("ceil", math.ceil),
    _rounding("trunc", math.trunc),
)
LOGADDEXP = replace(
    _formula(
        "logaddexp", _logaddexp, *map(_LOGADDEXP_SLOPE.format, ("a - b", "b - a"))
    ),
    cancels=True,
)
# By the float's type.
TO_BITS = {
    DType.f32: _bitcast(DType.f32, DType.i32, "int32_t", "Int"),
    DType.f64: _bitcast(DType.f64, DType.i64, "int64_t", "Long"),
}
FROM_BITS = {
    DType.f32: _bitcast(DType.i32, DType.f32, "float", "Float"),
    DType.f64: _bitcast(DType.i64, DType.f64, "double", "Double"),
}
# How these casts are printed. torch's own would round a derivative too.
FLOAT8_CASTS = {dtype: _rounding_to(dtype) for dtype in FLOAT8S}

# In scalar code, each of these hides an op of its name. None may be added.
RESERVED = (
    MIN,
    MAX,
    SQRT,
    *ROUNDINGS,
    ABS,
    _maths(
        "rsqrt",
        lambda x: numbers.divide(1.0, math.sqrt(x)),
        "-0.5 * d * y * y * y",
        spellings=_libm("rsqrt") | {Target.HOST: _spell("of::rsqrt({0})")},
        cost=12,
    ),
    _maths("exp", math.exp, "d * y", vec="exponential"),
    _maths("expm1", math.expm1, "d * exp(a)"),
    _maths("log", _pole(math.log, 0), "d / a"),
    _maths("log1p", _pole(math.log1p, -1), "d * (1 / (1 + a))", vec="log_one_plus"),
    _maths("log2", _pole(math.log2, 0), f"d / (a * {math.log(2)})", vec="log2"),
    _maths("sin", math.sin, "d * cos(a)", vec="sin"),
    _maths("cos", math.cos, "-d * sin(a)", vec="cos"),
    _maths("tan", math.tan, "d * (1 + y * y)", vec="tan"),
    _maths("tanh", math.tanh, _TANH_SLOPE, vec="hyperbolic_tangent"),
    _maths("erf", math.erf, f"d * {_GAUSSIAN}", vec="error_function"),
    _maths("erfc", math.erfc, f"-d * {_GAUSSIAN}"),
    replace(_maths("lgamma", _lgamma, _LGAMMA_SLOPE), cancels=True),
    _maths("atan2", math.atan2, *map(_ATAN2_SLOPE.format, ("v", "-u")), cost=50),
    _of_half_turns("sinpi", numbers.sinpi, "d * pi * cospi(a)"),
    _of_half_turns("cospi", numbers.cospi, "-d * pi * sinpi(a)"),
    _maths(
        "sigmoid",
        _sigmoid,
        "d * sigmoid_slope(a, y)",
        spellings=_targets("of::sigmoid({0})"),
        cost=40,
    ),
    _division("fmod", "fmod", numbers.truncated_modulo).with_slopes(
        "d", "-d * copysign(abs(a) // abs(b), a * b)"
    ),
    in_runtime("fma", 3, Domain.NUMBERS, numbers.fused_multiply_add).with_slopes(
        "d * b", "d * a", "d"
    ),
    Builtin(
        "copysign",
        2,
        Domain.FLOATS,
        math.copysign,
        _libm("copysign", 2, vec="copysign"),
    ).with_slopes("0 if a == 0 else d if y == a else -d", None),
    IS_NAN,
    IS_INF,
    GRAD_AS,
)
_FUNCTIONS = (
    *RESERVED,
    _maths("acos", math.acos, "-d / sqrt((1 - a) * (1 + a))"),
    _maths("asin", math.asin, "d / sqrt((1 - a) * (1 + a))"),
    _maths("atan", math.atan, "d / (1 + a * a)"),
    _maths("sinh", _odd(math.sinh, math.inf), "d * cosh(a)", vec="sinh"),
    _maths("cosh", math.cosh, "d * sinh(a)", vec="cosh"),
    _maths("asinh", math.asinh, "d / hypot(a, 1)", vec="asinh"),
    _maths("acosh", math.acosh, "d / (sqrt(a - 1) * sqrt(a + 1))", vec="acosh"),
    _maths("atanh", _odd(math.atanh, 1), "d / ((1 - a) * (1 + a))", vec="atanh"),
    _maths("exp2", math.exp2, f"d * (y * {math.log(2)})"),
    _maths("log10", _pole(math.log10, 0), f"d * {1 / math.log(10)} / a"),
    _maths("hypot", math.hypot, *map(_HYPOT_SLOPE.format, "ab")),
    _maths(
        "erfinv",
        _odd(numbers.erfinv, 1),
        f"d * ({math.sqrt(math.pi) / 2} * exp(y * y))",
        spellings=_targets("of::erfinv({0})", cuda=_from_c("erfinv", "{0}")),
        cost=150,
    ),
    LOGADDEXP,
)


def reduction_step(combine: Builtin, dtype: DType) -> Builtin:
    """One step of a reduction, in which the first winner takes the whole derivative."""
    return _FIRST.get(combine, combine) if dtype.is_float else combine


def identity(combine: Builtin, dtype: DType) -> Number:
    """The value that a reduction starts from."""
    if combine not in EXTREMES:
        return int(combine is MULTIPLY)
    if dtype.is_int:
        return dtype.range[-1 if combine is MIN else 0]
    if dtype is DType.bool:
        return combine is MIN
    return math.inf if combine is MIN else -math.inf


FUNCTIONS = {builtin.name: builtin for builtin in _FUNCTIONS}
# It is cheap beside its second operand, the sigmoid, whose exponential it shares.
_SIGMOID_SLOPE = replace(
    in_runtime("sigmoid_slope", 2, Domain.FLOATS, lambda a, y: y * _sigmoid(-a)),
    cost=4,
    is_approximate=True,
    slopes=("-d * (y * tanh(0.5 * a))", None),
)
RULE_FUNCTIONS = {_SIGMOID_SLOPE.name: _SIGMOID_SLOPE, **FUNCTIONS}
CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
