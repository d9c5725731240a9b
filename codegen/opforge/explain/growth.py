"""Formulas that say how a count grows with the sizes of a call."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from fractions import Fraction
from itertools import product
from typing import NamedTuple, TypeAlias


class Kind(IntEnum):
    SIZE = auto()
    """The length of some tensor's axis."""
    ARGUMENT = auto()
    """Any other number that the caller decides."""
    LENGTH = auto()
    """A trip count that data decides."""
    CHOICE = auto()
    """What a launcher chooses, such as a number of chunks."""
    INDEX = auto()
    DATA = auto()


GIVEN = (Kind.SIZE, Kind.ARGUMENT, Kind.LENGTH)
"""What the caller decides."""


class Symbol(NamedTuple):
    kind: Kind
    name: str
    number: int = 0
    """Tells apart the indices and the data that share a name."""


Powers: TypeAlias = tuple[tuple[Symbol, int], ...]


@dataclass(frozen=True)
class Formula:
    """A sum of products of symbols, whose exponents may be negative."""

    terms: tuple[tuple[Powers, Fraction], ...]

    @staticmethod
    def of(value: Symbol | int) -> Formula:
        if isinstance(value, Symbol):
            return _collect([([(value, 1)], Fraction(1))])
        return _collect([((), Fraction(value))])

    def __add__(self, other: Formula) -> Formula:
        return _collect(self.terms + other.terms)

    def __sub__(self, other: Formula) -> Formula:
        return self + other * Formula.of(-1)

    def __mul__(self, other: Formula) -> Formula:
        pairs = product(self.terms, other.terms)
        return _collect((a + b, x * y) for (a, x), (b, y) in pairs)

    def __truediv__(self, other: Formula) -> Formula:
        """By a single term."""
        [(powers, factor)] = other.terms
        return self * _collect([([(s, -n) for s, n in powers], 1 / factor)])

    def symbols(self, *kinds: Kind) -> list[Symbol]:
        """Those of some kinds, or all."""
        every = {symbol for powers, _ in self.terms for symbol, _ in powers}
        return sorted(each for each in every if not kinds or each.kind in kinds)

    def exponent(self, symbol: Symbol) -> int:
        return max((dict(powers).get(symbol, 0) for powers, _ in self.terms), default=0)

    def degree(self, *kinds: Kind) -> int:
        counted = set(self.symbols(*kinds))
        each = (sum(n for s, n in own if s in counted) for own, _ in self.terms)
        return max(each, default=0)

    def parts(self) -> list[Formula]:
        return [Formula((term,)) for term in self.terms]

    def at_most(self, symbol: Symbol, low: Formula, high: Formula) -> Formula:
        """A bound, where the symbol lies in a range."""
        total = ZERO
        for part in self.parts():
            for _ in range(abs(exponent := part.exponent(symbol))):
                end = high if (part.terms[:1] or ONE.terms)[0][1] > 0 else low
                if exponent > 0:
                    part = part / Formula.of(symbol) * end
                else:
                    part *= Formula.of(symbol)
            total += part
        return total

    def is_within(self, other: Formula, *kinds: Kind) -> bool:
        """Whether it grows no faster than the other, with any symbol of some kinds."""
        symbols = self.symbols(*kinds)
        return all(
            any(
                all(own.exponent(s) <= max(rival.exponent(s), 0) for s in symbols)
                for rival in other.parts()
            )
            for own in self.parts()
        )

    def leading(self) -> Formula:
        """The terms that no other outgrows: `N * D` of `N * D + 2 * N - 1`."""
        kept = ZERO
        for part in sorted(self.parts(), key=Formula._rank, reverse=True):
            if part.terms[0][1] > 0 and not part.is_within(kept):
                kept += part
        return kept

    def brief(self) -> Formula:
        """A long one, such as a product of sums, keeps its terms of highest degree."""
        top = (part for part in self.parts() if part.degree() == self.degree())
        return sum(top, ZERO) if len(self.terms) > 2 else self

    def _rank(self) -> tuple[int, int]:
        return sum(max(self.exponent(s), 0) for s in self.symbols()), self.degree()

    def __str__(self) -> str:
        return " + ".join(_spell(*term) for term in self.terms) or "0"


def _collect(terms: Iterable[tuple[Iterable[tuple[Symbol, int]], Fraction]]) -> Formula:
    factors: dict[Powers, Fraction] = defaultdict(Fraction)
    for powers, factor in terms:
        exponents = Counter[Symbol]()
        for symbol, exponent in powers:
            exponents[symbol] += exponent
        factors[tuple(sorted(each for each in exponents.items() if each[1]))] += factor
    return Formula(tuple(sorted(each for each in factors.items() if each[1])))


def _spell(powers: Powers, factor: Fraction) -> str:
    def side(number: int, sign: int) -> list[str]:
        own = ((s.name, n * sign) for s, n in powers if n * sign > 0)
        words = [name if n == 1 else f"{name}**{n}" for name, n in own]
        return [str(number)] * (number != 1) + words

    above = " * ".join(side(factor.numerator, 1)) or "1"
    return " / ".join([above, *side(factor.denominator, -1)])


ZERO, ONE = Formula.of(0), Formula.of(1)
