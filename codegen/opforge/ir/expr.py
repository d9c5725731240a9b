"""The IR's expressions, and the functions that build them with constants folded.

Expressions have Python's operators, so a pass writes `start + chunk * size < stop`. A
Python number there stands for a constant of the other operand's type. `==` remains
identity: `equal` builds the comparison, and `structural_key` compares two trees.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias, TypeVar, dataclass_transform

from opforge.ir import builtins, numbers
from opforge.ir.builtins import Builtin
from opforge.ir.numbers import Number
from opforge.spec.dtypes import DType

_Node = TypeVar("_Node")


@dataclass_transform(eq_default=False, frozen_default=True)
def node(cls: type[_Node]) -> type[_Node]:
    """mypy keeps nodes frozen. Freezing them at run time would triple their cost."""
    return dataclass(eq=False, slots=True)(cls)


def _operator(
    builtin: Builtin, *, is_reflected: bool = False
) -> Callable[[Any, Expr | Number], Expr]:
    def apply(a: Expr, other: Expr | Number) -> Expr:
        b = other if isinstance(other, _Operators) else constant(other, a.type)
        return _fold(builtin, b, a) if is_reflected else _fold(builtin, a, b)

    return apply


def _fold(builtin: Builtin, a: Expr, b: Expr) -> Expr:
    """Drops the zeros and ones that a pass's general formulas leave in a given case."""
    if a.type is DType.bool and builtin in (builtins.AND, builtins.OR):
        return select(a, b, FALSE) if builtin is builtins.AND else select(a, TRUE, b)
    match builtin, a, b:
        case _ if not a.type.is_int:
            pass
        case builtins.ADD, Const(0), _:
            return b
        case builtins.MULTIPLY, _, Const(0):
            return b
        case builtins.MULTIPLY, Const(0), _:
            return a
        case builtins.FLOOR_DIVIDE, _, Const(1):
            return a
        case builtins.ADD | builtins.SUBTRACT | builtins.SHIFT_LEFT, _, Const(0):
            return a
    return call(builtin, a, b)


class _Operators:
    __slots__ = ()

    __add__ = _operator(builtins.ADD)
    __sub__ = _operator(builtins.SUBTRACT)
    __mul__ = _operator(builtins.MULTIPLY)
    __truediv__ = _operator(builtins.DIVIDE)
    __floordiv__ = _operator(builtins.FLOOR_DIVIDE)
    __mod__ = _operator(builtins.MODULO)
    __lshift__ = _operator(builtins.SHIFT_LEFT)
    __rshift__ = _operator(builtins.SHIFT_RIGHT)
    __and__ = _operator(builtins.AND)
    __or__ = _operator(builtins.OR)
    __lt__ = _operator(builtins.LESS)
    __gt__ = _operator(builtins.LESS, is_reflected=True)
    __ge__ = _operator(builtins.GREATER_EQUAL)

    def __neg__(self: Any) -> Expr:
        return call(builtins.NEGATE, self)

    def __invert__(self: Any) -> Expr:
        return negation(self)


@node
class Var(_Operators):
    """Identified by the object. The name is the author's, and need not be unique."""

    name: str
    type: DType


@node
class Const(_Operators):
    value: Number
    type: DType


@node
class Undefined(_Operators):
    """Yielded where nothing will read it, such as by a branch that has returned."""

    type: DType


class Field(Enum):
    VALUE = auto()
    ITEM = auto()
    LENGTH = auto()
    EQUALS = auto()
    PRESENT = auto()
    SIZE = auto()
    """Of the declared axis `detail` of the tensor in slot `position`."""
    STRIDE = auto()
    WITHIN = auto()
    """Whether group `position` is nowhere longer than group `detail`."""
    OVERWRITTEN = auto()
    """Whether a result is being written straight into this argument."""
    NARROW = auto()
    """Whether a tensor's elements load as a wider type, as halves do."""
    SETTING = auto()
    """The flag of the call itself that the name gives. See runtime/core/call.h."""
    UNKNOWN = auto()
    """A result's length that depends on data. `position` numbers these."""


@node
class Read(_Operators):
    """A fact about an argument, other than a tensor's elements. Only the host has it.

    Reading a `Scalar` as an integer type that cannot hold it fails the call.
    """

    position: int
    name: str
    type: DType
    field: Field = Field.VALUE
    detail: int | str | None = None


@node
class Call(_Operators):
    builtin: Builtin
    operands: tuple[Expr, ...]

    @property
    def type(self) -> DType:
        if self.builtin.is_predicate:
            return DType.bool
        return self.builtin.result or self.operands[-1].type


@node
class Cast(_Operators):
    """To a half type, this rounds, and the value stays an f32."""

    operand: Expr
    to: DType

    @property
    def type(self) -> DType:
        return self.to.compute


@node
class Select(_Operators):
    """A choice between values that are cheap enough to compute both."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @property
    def type(self) -> DType:
        return self.then.type


Expr: TypeAlias = Var | Const | Undefined | Read | Call | Cast | Select

TRUE = Const(True, DType.bool)
FALSE = Const(False, DType.bool)
ZERO = Const(0, DType.i64)
ONE = Const(1, DType.i64)


equal = _operator(builtins.EQUAL)
minimum = _operator(builtins.MIN)
maximum = _operator(builtins.MAX)


def index(name: str) -> Var:
    return Var(name, DType.i64)


def integer(value: int) -> Const:
    return constant(value, DType.i64)


def is_number(value: Expr, wanted: int) -> bool:
    return isinstance(value, Const) and value.value == wanted


def operands(expr: Expr) -> tuple[Expr, ...]:
    # Every pass comes through here, and `match` takes several times as long.
    if type(expr) is Call:
        return expr.operands
    if type(expr) is Cast:
        return (expr.operand,)
    if type(expr) is Select:
        return (expr.condition, expr.then, expr.otherwise)
    return ()


def structural_key(expr: Expr) -> Hashable:
    """A key that is equal for expressions with the same operators and leaves."""
    if not (inner := operands(expr)):
        return expr if type(expr) is Var else repr(expr)
    operator = expr.builtin if type(expr) is Call else getattr(expr, "to", None)
    return operator, *map(structural_key, inner)


def known(condition: object) -> bool | None:
    """A condition's value, if it is a constant."""
    return bool(condition.value) if isinstance(condition, Const) else None


def implied(condition: Expr, holds: bool) -> Iterator[tuple[Expr, bool]]:
    """The simplest conditions that follow from one, each with whether it holds."""
    builtin = condition.builtin if isinstance(condition, Call) else None
    if builtin is builtins.INVERT or builtin is (
        builtins.AND if holds else builtins.OR
    ):
        for operand in operands(condition):
            yield from implied(operand, holds != (builtin is builtins.INVERT))
    else:
        yield condition, holds


def constant(value: Number, dtype: DType) -> Const:
    return Const(numbers.convert(value, dtype), dtype.compute)


def call(builtin: Builtin, *operands: Expr) -> Expr:
    expr = Call(builtin, operands)
    values = [operand.value for operand in operands if isinstance(operand, Const)]
    if len(values) == len(operands):
        return Const(builtin.evaluate(values, operands[0].type), expr.type)
    match operands:
        case [Const(b, dtype), a] | [a, Const(b, dtype)] if _is_neutral(
            builtin, b, dtype
        ):
            return a
        case [a, Const(int(b))] if b > 0 and b.bit_count() == 1:
            # No back end has vector division, and floor division is what bits do.
            if builtin is builtins.MODULO:
                return a & (b - 1)
            if builtin is builtins.FLOOR_DIVIDE:
                return a >> (b.bit_length() - 1)
    return expr


def _is_neutral(builtin: Builtin, value: Number, dtype: DType) -> bool:
    if dtype is DType.bool:
        return builtin is (builtins.AND if value else builtins.OR)
    return builtin is builtins.MULTIPLY and value == 1


def cast(value: Expr, to: DType) -> Expr:
    if value.type is to:
        return value
    if isinstance(value, Const):
        return constant(value.value, to)
    if to is DType.bool:
        return call(builtins.NOT_EQUAL, value, constant(0, value.type))
    if to is not to.compute:
        value = cast(value, to.compute)
    return Cast(value, to)


def negation(condition: Expr) -> Expr:
    if isinstance(condition, Call) and condition.builtin is builtins.INVERT:
        return condition.operands[0]
    return call(builtins.INVERT, condition)


def conjunction(a: Expr, b: Expr) -> Expr:
    return select(a, b, FALSE)


def every(conditions: Iterable[Expr]) -> Expr:
    both: Expr = TRUE
    for condition in conditions:
        both = select(both, condition, FALSE)
    return both


def disjunction(conditions: Iterable[Expr]) -> Expr:
    either: Expr = FALSE
    for condition in conditions:
        either = select(either, TRUE, condition)
    return either


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if (decided := known(condition)) is not None:
        return then if decided else otherwise
    if isinstance(then, Undefined) or _are_same(then, otherwise):
        return otherwise
    if isinstance(otherwise, Undefined):
        return then
    if then.type is not DType.bool:
        return Select(condition, then, otherwise)
    match known(then), known(otherwise):
        case (True, False):
            return condition
        case (False, True):
            return negation(condition)
        case (True, None):
            return call(builtins.OR, condition, otherwise)
        case (False, None):
            return call(builtins.AND, negation(condition), otherwise)
        case (None, True):
            return call(builtins.OR, negation(condition), then)
        case (None, False):
            return call(builtins.AND, condition, then)
    return Select(condition, then, otherwise)


def _are_same(a: Expr, b: Expr) -> bool:
    if isinstance(a, Const) and isinstance(b, Const):
        return repr(a.value) == repr(b.value)  # The zeros are equal, but differ.
    return a is b
