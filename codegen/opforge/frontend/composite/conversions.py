"""Converts values between types, and notes what that means for autograd."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from opforge.frontend.composite import ir, sharing, types
from opforge.frontend.composite.types import BOOL, FLOAT, INT, ListOf, Maybe, Type
from opforge.frontend.values import LoweringError

_CONSTRUCT, _CAST = "{T}({0})", "static_cast<{T}>({0})"
_CONCRETE = "of::py::concrete({0})"

# These read the data of a formula's tensors.
_READS: dict[tuple[Type, Type], str] = {
    (types.DESCRIBED, types.TENSOR): "{0}.tensor()",
    (ListOf(types.DESCRIBED), ListOf(types.TENSOR)): "of::tensors({0})",
}
# Each conversion is a spelling, or the type to go through.
_CONVERSIONS: dict[tuple[Type, Type], str | Type] = {
    (BOOL, INT): _CAST,
    (BOOL, types.SYMINT): INT,
    (BOOL, FLOAT): _CAST,
    (BOOL, types.SYMFLOAT): FLOAT,
    (INT, types.SYMINT): _CONSTRUCT,
    (INT, FLOAT): _CAST,
    (INT, types.SYMFLOAT): FLOAT,
    (types.SYMINT, INT): _CONCRETE,
    (types.SYMINT, FLOAT): types.SYMFLOAT,
    (types.SYMINT, types.SYMFLOAT): "{0}.operator c10::SymFloat()",
    (FLOAT, types.SYMFLOAT): _CONSTRUCT,
    (types.SYMFLOAT, FLOAT): _CONCRETE,
    (types.POWER, INT): types.SYMINT,
    (types.POWER, types.SYMINT): "of::py::exact_integer({op}, {0})",
    **{(number, FLOAT): types.SYMFLOAT for number in types.SCALARS},
    **{(number, types.SYMFLOAT): "of::py::real({0})" for number in types.SCALARS},
    **{(number, types.POWER): _CONSTRUCT for number in types.INTEGERS},
    **{(number, types.SCALAR): _CONSTRUCT for number in types.NUMBERS[:-1]},
    (ListOf(INT), ListOf(types.SYMINT)): "of::py::symbolic({0})",
    (ListOf(types.SYMINT), ListOf(INT)): _CONCRETE,
    **_READS,
}


def fits(given: Type, wanted: Type) -> bool:
    """Whether a value can be passed where another type is wanted."""
    match given, wanted:
        case _ if given == wanted or (given, wanted) in _CONVERSIONS:
            return True
        case _, Maybe(inner):
            return given is types.NONE or fits(types.present(given), inner)
        case ListOf(items=items) | types.TupleOf(items), ListOf(item):
            return all(fits(each, item) for each in items)
        case types.TupleOf(items), types.TupleOf(others):
            return len(items) == len(others) and all(map(fits, items, others))
    return False


def mismatch(given: Type, wanted: str) -> LoweringError:
    hint = "; test it with 'is None' first" if isinstance(given, Maybe) else ""
    return LoweringError(f"expected {wanted}, not {types.describe(given)}{hint}")


@dataclass
class Converter:
    read: set[str] = field(default_factory=set)
    """The inputs of a formula whose data is read, and so must be saved."""

    def expect(self, value: ir.Expr, wanted: Type) -> ir.Expr:
        if not fits(value.type, wanted):
            raise mismatch(value.type, types.describe(wanted))
        return self.widen(value, wanted)

    def widen(self, value: ir.Expr, wanted: Type) -> ir.Expr:
        """Converts to a type that the value fits, or that is a join of its own."""
        if value.type == wanted:
            return value
        if (value.type, wanted) in _READS:
            self.read |= value.origins
        converted = self._converted(value, wanted)
        shared = converted.shares | sharing.of_either([value], wanted)
        return sharing.having(converted, shared)

    def _converted(self, value: ir.Expr, wanted: Type) -> ir.Expr:
        match value:
            case ir.Const(int(number)) if wanted in (INT, FLOAT):
                return ir.constant(int(number) if wanted is INT else float(number))
        if step := _CONVERSIONS.get((value.type, wanted)):
            if isinstance(step, str):
                return ir.call(step, wanted, value)
            return self.widen(self.widen(value, step), wanted)
        block: ir.Block = []
        match value.type, wanted:
            case types.NONE, _:
                return ir.call("{T}()", wanted)
            case Maybe(), Maybe():
                held = ir.let(block, "value", value)
                both = held, self.widen(ir.unwrap(held), wanted)
                return ir.inline(block, ir.call("{0} ? {1} : {T}()", wanted, *both))
            case _, Maybe(inner):
                return ir.call(_CONSTRUCT, wanted, self.widen(value, inner))
            case types.TupleOf(), ListOf(item):
                items = (self.widen(each, item) for each in unpacked(block, value))
                return ir.inline(block, ir.list_of(item, items))
            case types.TupleOf(), types.TupleOf(others):
                widened = map(self.widen, unpacked(block, value), others)
                return ir.inline(block, ir.pack(*widened))
            case ListOf(), ListOf(item):
                held = ir.let(block, "list", value)
                loop = ir.Loop([], ir.Var("i", type=INT), length(held))
                made = collect(loop.body, self.widen(element(held, loop.index), item))
                return ir.inline([*block, ir.Let(made, None), loop], made)
        assert wanted is types.TENSOR, (value.type, wanted)
        exact = self.widen(value, types.SCALAR)
        return ir.call("of::py::as_tensor({0})", wanted, exact)

    def call(self, spelling: str, kind: Type, *operands: ir.Expr) -> ir.Call:
        """A call whose operands are converted to the type of its result."""
        return ir.call(spelling, kind, *(self.widen(each, kind) for each in operands))

    def tensor_or_number(self, value: ir.Expr) -> ir.Expr:
        if value.type not in types.TENSORS + types.NUMBERS:
            raise mismatch(value.type, "a tensor or a number")
        return self.widen(value, types.TENSOR) if value.type in types.TENSORS else value

    def as_list(self, value: ir.Expr) -> ir.Expr:
        if not isinstance(value.type, types.Sequence):
            raise mismatch(value.type, "a list")
        return self.widen(value, ListOf(types.item_of(value.type)))

    def truth(self, value: ir.Expr) -> ir.Expr:
        match value, value.type:
            case (ir.Const(known), _) | (_, types.TupleOf(known)):
                return ir.constant(bool(known))
            case _, types.BOOL:
                return value
            case _, ListOf() | types.STR:
                return ir.call("!{0}.empty()", BOOL, value)
            case _, types.TENSOR | types.DESCRIBED:
                raise LoweringError(
                    "a condition cannot depend on a tensor's values here; "
                    "use torch.where, or a pointwise or kernel op"
                )
            case _, Maybe(inner) if inner not in types.TENSORS:
                return ir.call("{0} && {1}", BOOL, value, self.truth(ir.unwrap(value)))
            case _, types.POWER | types.SCALAR:
                return self.truth(self.widen(value, types.SYMFLOAT))
        if value.type not in types.NUMBERS:
            raise mismatch(value.type, "a condition")
        return ir.call("{0} != 0", BOOL, value)


def variable(name: str, values: Sequence[ir.Expr]) -> ir.Var:
    """A variable that can hold each of some values."""
    kind = types.join(*(value.type for value in values))
    shared = sharing.of_either(values, kind)
    return ir.Var(name, is_mutable=True, type=kind, shares=shared).absorb(*values)


def unpacked(block: ir.Block, value: ir.Expr) -> tuple[ir.Expr, ...]:
    """The items of a value whose length is known."""
    assert isinstance(value.type, types.TupleOf)
    if isinstance(value, ir.Pack):
        return value.items
    held, kinds = ir.let(block, "results", value), enumerate(value.type.items)
    return tuple(ir.call(f"std::get<{at}>({{0}})", kind, held) for at, kind in kinds)


def length(value: ir.Expr) -> ir.Expr:
    if isinstance(value.type, types.TupleOf):
        return ir.constant(len(value.type.items))
    return ir.call("of::py::len({0})", INT, value)


def element(held: ir.Expr, index: ir.Expr) -> ir.Expr:
    """An item of a list, at an index that is known to be in range."""
    kind = types.item_of(held.type)
    return ir.call("bool({0}[{1}])" if kind is BOOL else "{0}[{1}]", kind, held, index)


def collect(block: ir.Block, item: ir.Expr) -> ir.Var:
    """A list, still to be declared, to which a loop's body appends an item."""
    items = ir.Var("items", is_mutable=True, type=ListOf(item.type)).absorb(item)
    block.append(ir.call(ir.APPEND, types.NONE, items, item))
    return items
