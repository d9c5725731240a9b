"""Proves inequalities between integers, by eliminating one atom after another.

It is sound and incomplete: what it cannot prove is checked at run time, or refused.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice

from opforge import ir
from opforge.analysis.polynomials import Atom, Polynomial
from opforge.analysis.symbolic_int import Meaning, SymbolicInts
from opforge.ir import builtins

# The eliminations that one question may try.
_PATIENCE = 300

_OPPOSITES = {
    builtins.LESS: builtins.GREATER_EQUAL,
    builtins.LESS_EQUAL: builtins.GREATER,
    builtins.EQUAL: builtins.NOT_EQUAL,
}
_OPPOSITES |= {opposite: builtin for builtin, opposite in _OPPOSITES.items()}


@dataclass(frozen=True)
class Facts:
    """What holds at some place in a body."""

    ints: SymbolicInts
    natural: tuple[Polynomial, ...] = ()
    """None of these is negative."""
    decided: frozenset[tuple[Polynomial, bool]] = frozenset()
    """Conditions, and whether each holds."""

    def __or__(self, other: Facts) -> Facts:
        natural = tuple(dict.fromkeys(self.natural + other.natural))
        return Facts(self.ints, natural, self.decided | other.decided)

    @property
    def is_contradictory(self) -> bool:
        return any((value, not holds) in self.decided for value, holds in self.decided)

    @cached_property
    def _about(self) -> dict[Atom, list[Polynomial]]:
        """The facts by their highest atom, the latest first."""
        found: dict[Atom, list[Polynomial]] = {}
        for fact in reversed(self.natural):
            found.setdefault(max(fact.atoms, default=0), []).append(fact)
        return found

    def given(self, *conditions: ir.Expr) -> Facts:
        natural, decided = list(self.natural), set(self.decided)
        for whole in conditions:
            for condition, holds in conjuncts(self.ints, whole, True):
                decided.add((self.ints.value(condition), holds))
                match _comparison(self.ints, condition, holds):
                    case builtins.NOT_EQUAL, gaps:
                        sides = (gap for gap in gaps if self.is_natural(gap))
                        natural += [gap - 1 for gap in sides]
                    case _, gaps:
                        natural += gaps
        return Facts(self.ints, tuple(dict.fromkeys(natural)), frozenset(decided))

    def proves(self, condition: ir.Expr, holds: bool = True) -> bool:
        return all(
            self._proves(*part) for part in conjuncts(self.ints, condition, holds)
        )

    def _proves(self, condition: ir.Expr, holds: bool) -> bool:
        if isinstance(condition, ir.Const):
            return condition.value == holds
        if (self.ints.value(condition), holds) in self.decided:
            return True
        if getattr(condition, "builtin", None) in (builtins.AND, builtins.OR):
            return any(self.proves(part, holds) for part in ir.operands(condition))
        match _comparison(self.ints, condition, holds):
            case builtins.NOT_EQUAL, gaps:
                return any(self.is_natural(gap - 1) for gap in gaps)
            case _, gaps:
                return bool(gaps) and all(map(self.is_natural, gaps))

    def is_natural(self, goal: Polynomial) -> bool:
        return self._natural(goal, islice(count(1), _PATIENCE))

    def _natural(self, goal: Polynomial, patience: Iterator[int]) -> bool:
        if not goal.atoms or self._is_evident(goal):
            return goal.offset >= 0
        atom = max(goal.atoms)
        for fact in self._about.get(atom, ()):
            if fact.varying == goal.varying and fact.offset <= goal.offset:
                return True
        if not next(patience, 0) or not (parts := goal.split(atom)):
            return False
        slope, rest = parts
        signs = (sign for sign in (1, -1) if self._natural(slope * sign, patience))
        if sign := next(signs, 0):
            for fact in self._bounds(atom, patience):
                split = fact.split(atom)
                scale = (split[0].constant or 0) * sign if split else 0
                eliminated = goal * scale - fact * slope * sign if scale > 0 else None
                if eliminated and self._natural(eliminated, patience):
                    return True
        return self._by_definition(self.ints.meanings[atom], slope, rest, patience)

    def _is_evident(self, goal: Polynomial) -> bool:
        meanings = self.ints.meanings
        return all(coefficient > 0 for _, coefficient in goal.terms) and all(
            meanings[atom].low is not None for atom in goal.atoms
        )

    def _bounds(self, atom: Atom, patience: Iterator[int]) -> Iterator[Polynomial]:
        meaning, value = self.ints.meanings[atom], Polynomial.atom(atom)
        yield from self._about.get(atom, ())
        if meaning.low is not None:
            yield value - meaning.low
        if meaning.high is not None:
            yield meaning.high - value
        match meaning.operation, meaning.operands:
            case builtins.MIN, operands:
                yield from (operand - value for operand in operands)
            case builtins.MAX, operands:
                yield from (value - operand for operand in operands)
            case builtins.MODULO, (_, divisor) if self._natural(divisor - 1, patience):
                yield from (value, divisor - 1 - value)

    def _by_definition(
        self,
        atom: Meaning,
        slope: Polynomial,
        rest: Polynomial,
        patience: Iterator[int],
    ) -> bool:
        """Whether `slope * atom + rest` is natural, from what the atom is made of."""
        if atom.condition:
            ints, condition = atom.condition
            tests = condition, ~condition
            sides = [self | Facts(ints).given(test) for test in tests]
        elif atom.operation in builtins.EXTREMES:
            a, b = atom.operands
            gap = a - b if atom.operation is builtins.MAX else b - a
            sides = [self | Facts(self.ints, (fact,)) for fact in (gap, -gap)]
        elif atom.operation is builtins.FLOOR_DIVIDE and (scale := slope.constant):
            dividend, divisor = atom.operands
            scaled = dividend * scale + rest * divisor
            # An integer above -1 is natural. Rounding down costs only a positive slope.
            slack = (divisor - 1) * (1 - max(scale, 0))
            return all(
                self._natural(g, patience) for g in (divisor - 1, scaled + slack)
            )
        else:
            return False
        return all(
            side.is_contradictory or side._natural(slope * operand + rest, patience)
            for side, operand in zip(sides, atom.operands, strict=True)
        )


def conjuncts(
    ints: SymbolicInts, condition: ir.Expr, holds: bool
) -> Iterator[tuple[ir.Expr, bool]]:
    """Conditions that together say the same as one."""
    condition = ints.resolved(condition)
    if isinstance(condition, ir.Select):
        condition = ir.select(*ir.operands(condition))
    for part, is_true in ir.implied(condition, holds):
        if part is condition:
            yield part, is_true
        else:
            yield from conjuncts(ints, part, is_true)


def _comparison(
    ints: SymbolicInts, condition: ir.Expr, holds: bool
) -> tuple[builtins.Builtin | None, tuple[Polynomial, ...]]:
    """A comparison of integers as values that are natural, or for `!=`, not zero."""
    match condition:
        case ir.Call(builtin, (a, b)) if builtin in _OPPOSITES and a.type.is_int:
            builtin = builtin if holds else _OPPOSITES[builtin]
            gap = ints.value(a) - ints.value(b)
        case _:
            return None, ()
    if builtin in (builtins.EQUAL, builtins.NOT_EQUAL):
        return builtin, (gap, -gap)
    gap = gap if builtin in (builtins.GREATER, builtins.GREATER_EQUAL) else -gap
    return builtin, (gap - int(builtin in (builtins.LESS, builtins.GREATER)),)
