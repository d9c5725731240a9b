"""What a function takes, and how the arguments of a call are matched with that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from opforge.frontend import binding
from opforge.frontend.composite import ir, operators, types
from opforge.frontend.composite.conversions import Converter, fits, mismatch
from opforge.frontend.composite.types import ListOf, Maybe, Type
from opforge.frontend.values import LoweringError
from opforge.spec.schema import Default, Schema

_T = TypeVar("_T")


@dataclass(frozen=True)
class Slot:
    name: str
    type: Type
    default: ir.Expr | None = None
    keyword_only: bool = False
    repeats: int | None = None
    """For a list, how many items a single number stands for."""
    is_variadic: bool = False
    """Whether the list's items may be given one by one, as in `x.view(2, 3)`."""
    reads_data: bool = True
    takes_bool: bool = True
    """torch takes no bool for an int, and that is how it reads `x.var(False)`."""


@dataclass(frozen=True)
class Starred:
    """`*items`, for a list whose length is not known while generating."""

    items: ir.Expr


Argument = ir.Expr | Starred


class _WrongType(LoweringError):
    """Says more than a wrong number of arguments does, when no overload fits."""


def constant(value: Default) -> ir.Expr:
    if isinstance(value, tuple):
        return ir.pack(*map(ir.constant, value))
    return ir.constant(value)


def slots_of(schema: Schema) -> tuple[Slot, ...]:
    return tuple(
        Slot(
            p.name,
            types.of_parameter(p),
            constant(p.default) if p.has_default else None,
            p.keyword_only,
            p.length,
        )
        for p in schema.arguments
    )


def concatenated(converter: Converter, parts: Sequence[Argument]) -> ir.Expr:
    """The sequence `[a, *b, c]`."""
    for position, part in enumerate(parts):
        if isinstance(part, Starred):
            found = part.items
            if before := parts[:position]:
                head = concatenated(converter, before)
                found = operators.concatenate(converter, head, found)
            if after := parts[position + 1 :]:
                tail = concatenated(converter, after)
                found = operators.concatenate(converter, found, tail)
            return found
    return ir.pack(*plain(parts))


def plain(arguments: Iterable[Argument]) -> list[ir.Expr]:
    found = []
    for argument in arguments:
        if isinstance(argument, Starred):
            raise LoweringError(
                "the length of this list is not known, so '*' cannot spread it"
            )
        found.append(argument)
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
        values: list[ir.Expr] = []
        try:
            given = _match(converter, slots, arguments, keywords)
            for slot in slots:
                values.append(_checked(slot, given[slot.name]))
        except LoweringError as problem:
            problems.append(((isinstance(problem, _WrongType), len(values)), problem))
            continue
        return overload, [
            converter.widen(value, slot.type) if slot.reads_data else value
            for slot, value in zip(slots, values, strict=True)
        ]
    raise LoweringError(f"{name}(): {max(problems, key=lambda found: found[0])[1]}")


def _match(
    converter: Converter,
    slots: Sequence[Slot],
    arguments: Sequence[Argument],
    keywords: Mapping[str, ir.Expr],
) -> dict[str, ir.Expr]:
    """The value of each parameter, whatever its type."""
    positional = [slot for slot in slots if not slot.keyword_only]
    last = len(positional) - 1
    if positional and positional[last].is_variadic:
        rest = arguments[last:]
        if len(rest) > 1 or any(isinstance(each, Starred) for each in rest):
            arguments = [*arguments[:last], concatenated(converter, rest)]
    defaults = {slot.name: slot.default for slot in slots if slot.default}
    return binding.bind(slots, defaults, plain(arguments), keywords)


def _checked(slot: Slot, value: ir.Expr) -> ir.Expr:
    wanted = f"{types.describe(slot.type)} for '{slot.name}'"
    if value.type in (types.BOOL, Maybe(types.BOOL)) and not slot.takes_bool:
        raise _WrongType(
            f"expected {wanted}, not a bool; name the argument, or use int()"
        )
    if fits(value.type, slot.type):
        return value
    inner = slot.type.inner if isinstance(slot.type, Maybe) else slot.type
    if slot.repeats and isinstance(inner, ListOf):
        if fits(value.type, inner.item):
            return ir.pack(*[value] * slot.repeats)
        if isinstance(slot.type, Maybe) and fits(value.type, Maybe(inner.item)):
            assert isinstance(value.type, Maybe)
            item = ir.call("*{0}", value.type.inner, value)
            listed = ir.Pack((item,) * slot.repeats, ListOf(item.type))
            return ir.call("{0} ? {T}({1}) : {T}()", Maybe(listed.type), value, listed)
    raise _WrongType(str(mismatch(value.type, wanted)))
