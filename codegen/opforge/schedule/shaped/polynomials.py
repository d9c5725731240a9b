"""Polynomials with integer coefficients, over values that are not looked into."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

# Atoms are numbered so that each is above those that it is defined or bounded by.
Atom: TypeAlias = int
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[Monomial, int], ...] = ()

    @staticmethod
    def of(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
        sums: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums.get(monomial, 0) + coefficient
        return Polynomial(tuple(sorted(term for term in sums.items() if term[1])))

    @staticmethod
    def number(value: int) -> Polynomial:
        return Polynomial((((), value),) if value else ())

    @staticmethod
    def atom(atom: Atom) -> Polynomial:
        return Polynomial((((atom,), 1),))

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial.of(self.terms + _lifted(other).terms)

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + -_lifted(other)

    def __neg__(self) -> Polynomial:
        return Polynomial(tuple((monomial, -c) for monomial, c in self.terms))

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial.of(
            (tuple(sorted(a + b)), x * y)
            for a, x in self.terms
            for b, y in _lifted(other).terms
        )

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        return frozenset(atom for monomial, _ in self.terms for atom in monomial)

    @property
    def constant(self) -> int | None:
        return None if self.atoms else self.offset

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
    def degree(self) -> int:
        return max((len(monomial) for monomial, _ in self.terms), default=0)

    @property
    def is_never_zero(self) -> bool:
        """Whether no multiple of the coefficients' divisor can cancel the offset."""
        divisor = math.gcd(*(c for monomial, c in self.terms if monomial))
        return bool(self.offset % divisor if divisor else self.offset)

    def split(self, atom: Atom) -> tuple[Polynomial, Polynomial] | None:
        """The a and b of `a * atom + b`, if it is linear in the atom."""
        if any(monomial.count(atom) > 1 for monomial, _ in self.terms):
            return None
        slope = Polynomial.of(
            (tuple(other for other in monomial if other != atom), coefficient)
            for monomial, coefficient in self.terms
            if atom in monomial
        )
        return slope, Polynomial(tuple(t for t in self.terms if atom not in t[0]))

    def replaced(self, values: Mapping[Atom, Polynomial]) -> Polynomial:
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
