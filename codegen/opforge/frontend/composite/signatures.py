"""What a function takes, and how the arguments of a call are matched with that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from opforge.frontend import binding
from opforge.frontend.composite import ir, objects, operators, types
from opforge.frontend.composite.conversions import Converter, fits, mismatch
from opforge.frontend.composite.types import ListOf, Maybe, Type
from opforge.frontend.values import LoweringError
from opforge.spec.schema import OBJECTS, Parameter

_T = TypeVar("_T")

# torch takes no bool for an int, and that is how it reads `x.var(False)`.
_REFUSE_BOOLS = ("int", "ints", "pair", "size", "sizes")


@dataclass(frozen=True)
class Slot:
    name: str
    type: Type
    default: ir.Expr | None
    keyword_only: bool
    repeats: int | None
    """For a list, how many items a single number stands for."""
    is_variadic: bool = False
    """Whether the list's items may be given one by one, as in `x.view(2, 3)`."""
    annotation: str = ""
    """In a torch function, its key in `records.TYPES`."""

    @staticmethod
    def of(p: Parameter) -> Slot:
        default = ir.literal(p.default) if p.has_default else None
        if p.kind in OBJECTS and isinstance(p.default, str):
            default = objects.named(p.default)
        return Slot(p.name, types.of_parameter(p), default, p.keyword_only, p.length)


@dataclass(frozen=True)
class Starred:
    """`*items`, for a list whose length is not known while generating."""

    items: ir.Expr


Argument = ir.Expr | Starred


def concatenated(converter: Converter, parts: Sequence[Argument]) -> ir.Expr:
    """The sequence `[a, *b, c]`."""
    for position, part in enumerate(parts):
        if isinstance(part, Starred):
            found = part.items
            if before := parts[:position]:
                found = operators.concatenate(converter, ir.pack(*plain(before)), found)
            if after := parts[position + 1 :]:
                tail = concatenated(converter, after)
                found = operators.concatenate(converter, found, tail)
            return found
    return ir.pack(*plain(parts))


def plain(arguments: Sequence[Argument]) -> list[ir.Expr]:
    found = [each for each in arguments if not isinstance(each, Starred)]
    if len(found) < len(arguments):
        message = "the length of this list is not known, so '*' cannot spread it"
        raise LoweringError(message)
    return found


def choose(
    converter: Converter,
    name: str,
    overloads: Iterable[tuple[_T, Sequence[Slot]]],
    arguments: Sequence[Argument],
    keywords: Mapping[str, ir.Expr],
) -> tuple[_T, list[ir.Expr]]:
    """The first overload that takes the arguments, and them in its order and types."""
    problems: list[tuple[tuple[bool, int], LoweringError]] = []
    for overload, slots in overloads:
        given: dict[str, ir.Expr] = {}
        values: list[ir.Expr] = []
        try:
            defaults = {slot.name: slot.default for slot in slots if slot.default}
            positional = _gathered(converter, slots, arguments)
            given = binding.bind(slots, defaults, positional, keywords)
            for slot in slots:
                values.append(_checked(slot, given[slot.name]))
        except LoweringError as problem:
            # The overload that came furthest says most, if none fits.
            problems.append(((bool(given), len(values)), problem))
            continue
        return overload, [
            value if slot.annotation == "Like" else converter.widen(value, slot.type)
            for slot, value in zip(slots, values, strict=True)
        ]
    raise LoweringError(f"{name}(): {max(problems, key=lambda found: found[0])[1]}")


def _gathered(
    converter: Converter, slots: Sequence[Slot], arguments: Sequence[Argument]
) -> list[ir.Expr]:
    """The arguments, with one list in place of those that a variadic slot takes."""
    for at in (at for at, slot in enumerate(slots) if slot.is_variadic):
        rest = arguments[at:]
        if len(rest) > 1 or any(isinstance(each, Starred) for each in rest):
            return plain([*arguments[:at], concatenated(converter, rest)])
    return plain(arguments)


def _checked(slot: Slot, value: ir.Expr) -> ir.Expr:
    wanted = f"{types.describe(slot.type)} for '{slot.name}'"
    given, inner = types.present(value.type), types.present(slot.type)
    if given is types.BOOL and slot.annotation in _REFUSE_BOOLS:
        advice = "name the argument, or use int()"
        raise LoweringError(f"expected {wanted}, not a bool; {advice}")
    if fits(value.type, slot.type):
        return value
    if slot.repeats and isinstance(inner, ListOf):
        if fits(value.type, inner.item):
            return ir.pack(*[value] * slot.repeats)
        if isinstance(slot.type, Maybe) and fits(value.type, Maybe(inner.item)):
            listed = ir.list_of(given, [ir.unwrap(value)] * slot.repeats)
            return ir.call("{0} ? {T}({1}) : {T}()", Maybe(listed.type), value, listed)
    raise mismatch(value.type, wanted)
