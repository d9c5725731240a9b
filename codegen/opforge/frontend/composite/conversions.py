"""Converts values between types, and notes what that means for autograd."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from opforge.frontend.composite import ir, sharing, types
from opforge.frontend.composite.types import (
    BOOL,
    DESCRIBED,
    FLOAT,
    INT,
    NONE,
    POWER,
    SCALAR,
    SYMFLOAT,
    SYMINT,
    TENSOR,
    ListOf,
    Maybe,
    TupleOf,
    Type,
    describe,
)
from opforge.frontend.values import LoweringError

_CONSTRUCT, _CAST = "{T}({0})", "static_cast<{T}>({0})"
_CONCRETE = "of::py::concrete({0})"

# Each conversion is a spelling, or the type to go through.
_CONVERSIONS: dict[tuple[Type, Type], str | Type] = {
    (BOOL, INT): _CAST,
    (BOOL, SYMINT): INT,
    (BOOL, FLOAT): _CAST,
    (BOOL, SYMFLOAT): FLOAT,
    (INT, SYMINT): _CONSTRUCT,
    (INT, FLOAT): _CAST,
    (INT, SYMFLOAT): FLOAT,
    (SYMINT, INT): _CONCRETE,
    (SYMINT, FLOAT): SYMFLOAT,
    (SYMINT, SYMFLOAT): "{0}.operator c10::SymFloat()",
    (FLOAT, SYMFLOAT): _CONSTRUCT,
    (SYMFLOAT, FLOAT): _CONCRETE,
    (POWER, INT): SYMINT,
    (POWER, SYMINT): "of::py::exact_integer({op}, {0})",
    **{(number, FLOAT): SYMFLOAT for number in types.SCALARS},
    **{(number, SYMFLOAT): "of::py::real({0})" for number in types.SCALARS},
    **{(number, POWER): _CONSTRUCT for number in types.INTEGERS},
    **{(number, SCALAR): _CONSTRUCT for number in types.NUMBERS[:-1]},
    (DESCRIBED, TENSOR): "{0}.tensor()",
    (ListOf(INT), ListOf(SYMINT)): "of::py::symbolic({0})",
    (ListOf(SYMINT), ListOf(INT)): _CONCRETE,
    (ListOf(DESCRIBED), ListOf(TENSOR)): "of::tensors({0})",
}


def fits(given: Type, wanted: Type) -> bool:
    """Whether a value can be passed where another type is wanted."""
    match given, wanted:
        case _ if given == wanted or (given, wanted) in _CONVERSIONS:
            return True
        case (Maybe(inner), Maybe(other)) | (ListOf(inner), ListOf(other)):
            return fits(inner, other)
        case _, Maybe(inner):
            return given is NONE or fits(given, inner)
        case TupleOf(items), ListOf(item):
            return all(fits(each, item) for each in items)
        case TupleOf(items), TupleOf(others):
            return len(items) == len(others) and all(map(fits, items, others))
    return False


def mismatch(given: Type, wanted: str) -> LoweringError:
    hint = "; test it with 'is None' first" if isinstance(given, Maybe) else ""
    return LoweringError(f"expected {wanted}, not {describe(given)}{hint}")


@dataclass
class Converter:
    read: set[str] = field(default_factory=set)
    """The inputs of a formula whose data is read, and so must be saved."""

    def expect(self, value: ir.Expr, wanted: Type) -> ir.Expr:
        if not fits(value.type, wanted):
            raise mismatch(value.type, describe(wanted))
        return self.widen(value, wanted)

    def widen(self, value: ir.Expr, wanted: Type) -> ir.Expr:
        """Converts to a type that the value fits, or that is a join of its own."""
        if value.type == wanted:
            return value
        converted = self._converted(value, wanted)
        shared = ir.shares(converted) | sharing.joined([value], wanted)
        return ir.sharing(converted, shared)

    def _converted(self, value: ir.Expr, wanted: Type) -> ir.Expr:
        given = value.type
        if given in (DESCRIBED, ListOf(DESCRIBED)) and wanted in (
            TENSOR,
            ListOf(TENSOR),
        ):
            self.read |= ir.origins(value)
        match value, wanted:
            case ir.Const(int(number)), types.Base.INT | types.Base.FLOAT:
                return ir.constant(int(number) if wanted is INT else float(number))
        if step := _CONVERSIONS.get((given, wanted)):
            if isinstance(step, str):
                return ir.call(step, wanted, value)
            return self.widen(self.widen(value, step), wanted)
        block: ir.Block = []
        match given, wanted:
            case types.Base.NONE, _:
                return ir.call("{T}()", wanted)
            case Maybe(inner), Maybe():
                held = ir.let(block, "value", value)
                present = self.widen(ir.call("*{0}", inner, held), wanted)
                chosen = ir.call("{0} ? {1} : {T}()", wanted, held, present)
                return ir.inline(block, chosen)
            case _, Maybe(inner):
                return ir.call(_CONSTRUCT, wanted, self.widen(value, inner))
            case TupleOf(), ListOf(item):
                items = (self.widen(each, item) for each in unpacked(block, value))
                return ir.inline(block, ir.Pack(tuple(items), wanted))
            case TupleOf(), TupleOf(others):
                widened = map(self.widen, unpacked(block, value), others)
                return ir.inline(block, ir.pack(*widened))
            case ListOf(), ListOf(item):
                return mapped(value, lambda each: self.widen(each, item))
        assert wanted is TENSOR, (given, wanted)
        return ir.call("of::py::as_tensor({0})", TENSOR, self.widen(value, SCALAR))

    def tensor_or_number(self, value: ir.Expr) -> ir.Expr:
        if value.type not in types.TENSORS + types.NUMBERS:
            raise mismatch(value.type, "a tensor or a number")
        return self.widen(value, TENSOR) if value.type is DESCRIBED else value

    def as_list(self, value: ir.Expr, if_empty: Type = INT) -> tuple[ir.Expr, Type]:
        """A sequence as a list, and the type of its items."""
        if not isinstance(value.type, ListOf | TupleOf):
            raise mismatch(value.type, "a list")
        item = types.join_all(types.item_types(value.type) or [if_empty])
        return self.widen(value, ListOf(item)), item

    def truth(self, value: ir.Expr) -> ir.Expr:
        match value, value.type:
            case ir.Const(known), _:
                return ir.constant(bool(known))
            case _, TupleOf(items):
                return ir.constant(bool(items))
            case _, types.Base.BOOL:
                return value
            case _, ListOf() | types.Base.STR:
                return ir.call("!{0}.empty()", BOOL, value)
            case _, types.Base.TENSOR | types.Base.DESCRIBED:
                raise LoweringError(
                    "a condition cannot depend on a tensor's values here; "
                    "use torch.where, or a pointwise or kernel op"
                )
            case _, Maybe(inner) if inner not in types.TENSORS:
                present = self.truth(ir.call("*{0}", inner, value))
                return ir.call("{0} && {1}", BOOL, value, present)
        if value.type not in types.NUMBERS:
            raise mismatch(value.type, "a condition")
        number = self.widen(value, SYMFLOAT) if value.type in types.SCALARS else value
        return ir.call("{0} != 0", BOOL, number)


def unpacked(block: ir.Block, value: ir.Expr) -> tuple[ir.Expr, ...]:
    """The items of a value whose length is known."""
    assert isinstance(value.type, TupleOf)
    if isinstance(value, ir.Pack):
        return value.items
    held = ir.let(block, "results", value)
    return tuple(
        ir.call(f"std::get<{position}>({{0}})", item, held)
        for position, item in enumerate(value.type.items)
    )


def length(value: ir.Expr) -> ir.Expr:
    if isinstance(value.type, TupleOf):
        return ir.constant(len(value.type.items))
    return ir.call("of::py::len({0})", INT, value)


def element(held: ir.Expr, index: ir.Expr) -> ir.Expr:
    """An item of a list, at an index that is known to be in range."""
    assert isinstance(held.type, ListOf)
    spelling = "bool({0}[{1}])" if held.type.item is BOOL else "{0}[{1}]"
    return ir.call(spelling, held.type.item, held, index)


def append(items: ir.Var, value: ir.Expr) -> ir.Do:
    items.origins |= ir.origins(value)
    items.shares |= ir.shares(value)
    return ir.Do(ir.call(ir.APPEND, NONE, items, value))


def mapped(value: ir.Expr, function: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
    block: ir.Block = []
    held, index = ir.let(block, "list", value), ir.Var("i", INT)
    item = function(element(held, index))
    items = ir.Var("items", ListOf(item.type), is_mutable=True)
    block += [ir.Let(items, None), ir.Loop([append(items, item)], index, length(held))]
    return ir.inline(block, items)
