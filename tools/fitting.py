"""Fits rational functions whose coefficients are floats of a given format.

All arithmetic is mpmath's, so the results are the same on every machine.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from mpmath import mp  # type: ignore[import-untyped, unused-ignore]

Real: TypeAlias = Any  # An mpmath number; mpmath has no type stubs.

WORKING_DIGITS = 80
FIT_POINTS = 64
CHECK_POINTS = 257
REWEIGHTINGS = 5


@dataclass(frozen=True)
class Format:
    suffix: str
    bits: int

    def round(self, value: Real) -> Real:
        with mp.workprec(self.bits):
            return +value

    def spell(self, value: Real) -> str:
        """The shortest literal that rounds to the same float as `value`."""
        rounded = self.round(value)
        literals = (float(f"{float(rounded):.{digits}e}") for digits in range(17))
        return repr(next(x for x in literals if self.round(mp.mpf(x)) == rounded))


@dataclass(frozen=True)
class Sample:
    """A value to approximate, and what an error in it costs the final result."""

    x: Real
    value: Real
    weight: Real


Target: TypeAlias = Callable[[Real], Sample]
"""Maps (0, 1) onto a function's domain, spreading points as its fit needs."""


@dataclass(frozen=True)
class Rational:
    """Coefficients from the highest power down; the denominator starts with 1."""

    numerator: Sequence[Real]
    denominator: Sequence[Real]

    def error(self, sample: Sample) -> Real:
        top = mp.polyval(self.numerator, sample.x)
        bottom = mp.polyval(self.denominator, sample.x)
        return abs(top / bottom - sample.value) * sample.weight


def chebyshev_samples(target: Target, count: int) -> list[Sample]:
    angles = (mp.mpf(2 * k + 1) / (2 * count) for k in range(count))
    return [target((1 - mp.cospi(angle)) / 2) for angle in angles]


def least_squares(
    rows: Sequence[Sequence[Real]], rounding: Callable[[Real], Real]
) -> list[Real]:
    """Minimise the residual of `rows`, whose last column is the right-hand side.

    Each unknown is rounded as back substitution finds it, so that those found later
    make up for its rounding error.
    """
    columns = list(zip(*rows, strict=True))
    system = [[mp.fdot(a, b) for b in columns] for a in columns[:-1]]
    for i, pivot in enumerate(system):
        for row in system[i + 1 :]:
            factor = row[i] / pivot[i]
            row[:] = [a - factor * b for a, b in zip(row, pivot, strict=True)]
    solution: list[Real] = []
    for i, row in reversed(list(enumerate(system))):
        known = mp.fdot(row[i + 1 : -1], solution)
        solution.insert(0, rounding((row[-1] - known) / row[i]))
    return solution


def fit(
    name: str, target: Target, top: int, bottom: int, precision: Format
) -> Rational:
    """Fit P / Q of degrees `top` and `bottom`, with representable coefficients.

    P - value * Q is linear in the coefficients. Dividing it by the previous round's Q
    turns it into the true error as the rounds settle.
    """
    samples = chebyshev_samples(target, FIT_POINTS)
    denominator = [mp.binomial(bottom, k) for k in range(bottom + 1)]
    for _ in range(REWEIGHTINGS if bottom else 1):
        rows = []
        for sample in samples:
            weight = sample.weight / mp.polyval(denominator, sample.x)
            powers = [weight * sample.x**k for k in range(max(top, bottom) + 1)]
            rows.append(
                powers[top::-1]
                + [-sample.value * power for power in reversed(powers[:bottom])]
                + [sample.value * powers[bottom]]
            )
        solution = least_squares(rows, precision.round)
        denominator = [mp.one, *solution[top + 1 :]]
    result = Rational(solution[: top + 1], denominator)
    error = max(map(result.error, chebyshev_samples(target, CHECK_POINTS)))
    ulps = float(error * 2**precision.bits)
    print(f"{name}, {precision.suffix}: at most {ulps:.2f} ULP", file=sys.stderr)
    return result
