"""Polynomials with integer coefficients, over values that are not looked into."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from operator import itemgetter
from typing import TypeAlias

# Atoms are numbered so that each is above those that it is defined or bounded by.
Atom: TypeAlias = int
Monomial: TypeAlias = tuple[Atom, ...]

_coefficient = itemgetter(1)


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[Monomial, int], ...] = ()

    @staticmethod
    def of(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
        sums: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums.get(monomial, 0) + coefficient
        return Polynomial(tuple(sorted(filter(_coefficient, sums.items()))))

    @staticmethod
    @cache
    def number(value: int) -> Polynomial:
        return Polynomial((((), value),) if value else ())

    @staticmethod
    @cache
    def atom(atom: Atom) -> Polynomial:
        return Polynomial((((atom,), 1),))

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial.of(self.terms + _lifted(other).terms)

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        negated = [(monomial, -c) for monomial, c in _lifted(other).terms]
        return Polynomial.of((*self.terms, *negated))

    def __neg__(self) -> Polynomial:
        return Polynomial(tuple([(monomial, -c) for monomial, c in self.terms]))

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        if isinstance(other, int):
            scaled = [(monomial, c * other) for monomial, c in self.terms if other]
            return Polynomial(tuple(scaled))
        return Polynomial.of(
            (tuple(sorted(a + b)), x * y) for a, x in self.terms for b, y in other.terms
        )

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        return frozenset(atom for monomial, _ in self.terms for atom in monomial)

    @property
    def constant(self) -> int | None:
        return None if self.terms and self.terms[-1][0] else self.offset

    @property
    def lone_atom(self) -> Atom | None:
        match self.terms:
            case [((atom,), 1)]:
                return atom
        return None

    @property
    def offset(self) -> int:
        return self.terms[0][1] if self.terms and not self.terms[0][0] else 0

    @property
    def varying(self) -> tuple[tuple[Monomial, int], ...]:
        """The terms other than the offset."""
        return self.terms[1:] if self.offset else self.terms

    @cached_property
    def degree(self) -> int:
        return max((len(monomial) for monomial, _ in self.terms), default=0)

    @property
    def is_never_zero(self) -> bool:
        """Whether no multiple of the coefficients' divisor can cancel the offset."""
        divisor = math.gcd(*(c for monomial, c in self.terms if monomial))
        return bool(self.offset % divisor if divisor else self.offset)

    def split(self, atom: Atom) -> tuple[Polynomial, Polynomial] | None:
        """The a and b of `a * atom + b`, if it is linear in the atom."""
        slope, rest = [], []
        for monomial, coefficient in self.terms:
            if atom not in monomial:
                rest.append((monomial, coefficient))
            elif monomial.count(atom) == 1:
                at = monomial.index(atom)
                slope.append((monomial[:at] + monomial[at + 1 :], coefficient))
            else:
                return None
        return Polynomial(tuple(sorted(slope))), Polynomial(tuple(rest))

    def replaced(self, values: Mapping[Atom, Polynomial]) -> Polynomial:
        if self.atoms.isdisjoint(values):
            return self
        total = Polynomial()
        for monomial, coefficient in self.terms:
            factors = (values.get(atom, Polynomial.atom(atom)) for atom in monomial)
            total += math.prod(factors, start=Polynomial.number(coefficient))
        return total

    def solved(self) -> dict[Atom, Polynomial]:
        """The highest atom's value at which it is zero, if that takes no division."""
        atom = max(self.atoms, default=0)
        parts = self.split(atom)
        if not parts or parts[0].constant not in (1, -1):
            return {}
        return {atom: -parts[0] * parts[1]}


def _lifted(value: Polynomial | int) -> Polynomial:
    return Polynomial.number(value) if isinstance(value, int) else value
