"""Fit the approximations behind digamma, trigamma and polygamma.

`python tools/fit_gamma.py` prints the constants as they stand in ops.yaml, and the
error of each fit on stderr. All arithmetic is mpmath's, so the output is the same on
every machine.
"""

import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from mpmath import mp  # type: ignore[import-untyped, unused-ignore]

Real: TypeAlias = Any  # An mpmath number; mpmath has no type stubs.

WORKING_DIGITS = 80
FIT_POINTS = 64
CHECK_POINTS = 257
REWEIGHTINGS = 5
DIGAMMA_FAR = 12
ZETA_TERMS = 8


@dataclass(frozen=True)
class Precision:
    """A float format, and the degrees that its accuracy needs."""

    suffix: str
    bits: int
    digamma_degree: int
    digamma_series_terms: int
    trigamma_degree: int
    cot_degree: int

    def round(self, value: Real) -> Real:
        with mp.workprec(self.bits):
            return +value

    def spell(self, value: Real) -> str:
        """The shortest literal that rounds to the same float as `value`."""
        rounded = self.round(value)
        literals = (float(f"{float(rounded):.{digits}e}") for digits in range(17))
        return repr(next(x for x in literals if self.round(mp.mpf(x)) == rounded))


SINGLE = Precision("F32", 24, 5, 2, 4, 5)
DOUBLE = Precision("F64", 53, 9, 6, 8, 13)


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


def digamma_root() -> Real:
    return mp.findroot(mp.digamma, 1.5)


def digamma_target(root: Real) -> Target:
    """R in digamma(x) = (x - root) / (x * (1/4 + R(x))), up to DIGAMMA_FAR."""

    def target(position: Real) -> Sample:
        x = (1 + DIGAMMA_FAR) ** position - 1
        whole = (x - root) / (x * mp.digamma(x))
        return Sample(x, whole - 0.25, 1 / whole)

    return target


def trigamma_target(position: Real) -> Sample:
    """R in trigamma(x) = 1 / x**2 + 1 / (x + 1/2 + R(x)), for every positive x."""
    x = 2 * position / (1 - position)
    rest = mp.psi(1, x + 1)
    # Small x keeps its weight although 1 / x**2 hides it, so that R has no poles there.
    return Sample(x, 1 / rest - x - 0.5, rest)


def cot_target(position: Real) -> Sample:
    """R in pi * cot(pi * r) = (1 - 4 * s) * (1 + s * R(s)) / r, where s = r**2."""
    s = position / 4
    angle = mp.pi * mp.sqrt(s)
    whole = angle * mp.cot(angle) / (1 - 4 * s)
    return Sample(s, (whole - 1) / s, s / whole)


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
    name: str, target: Target, top: int, bottom: int, precision: Precision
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


def tables(precision: Precision) -> Iterator[tuple[str, Sequence[Real]]]:
    """The constants that each precision has its own copy of."""
    degree = precision.digamma_degree
    digamma = fit("digamma", digamma_target(digamma_root()), degree, degree, precision)
    yield "DIGAMMA_P", digamma.numerator
    yield "DIGAMMA_Q", digamma.denominator
    orders = range(2 * precision.digamma_series_terms, 0, -2)
    yield "DIGAMMA_SERIES", [mp.bernoulli(k) / k for k in orders]

    degree = precision.trigamma_degree
    trigamma = fit("trigamma", trigamma_target, degree - 1, degree, precision)
    yield "TRIGAMMA_P", trigamma.numerator
    yield "TRIGAMMA_Q", trigamma.denominator

    yield "COT", fit("cot", cot_target, precision.cot_degree, 0, precision).numerator


def assignment(name: str, values: Sequence[Real], precision: Precision) -> str:
    literals = ", ".join(map(precision.spell, values))
    width = 86  # ops.yaml indents its helpers by two columns.
    if len(line := f"{name} = ({literals})") <= width:
        return line
    body = textwrap.wrap(f"{literals},", width - 4, break_on_hyphens=False)
    return "\n".join([f"{name} = (", *(f"    {row}" for row in body), ")"])


def root_assignment(precision: Precision) -> str:
    """The root as a sum of two floats.

    They are spelt in full, so that arithmetic on them is exact even where it is folded
    in double.
    """
    root = digamma_root()
    high = precision.round(root)
    parts = [high, precision.round(root - high)]
    return assignment(f"ROOT_{precision.suffix}", parts, DOUBLE)


def constants() -> str:
    """The block of ops.yaml's helpers that this script owns."""
    with mp.workdps(WORKING_DIGITS):
        blocks = [f"DIGAMMA_FAR = {DIGAMMA_FAR}"]
        for precision in (SINGLE, DOUBLE):
            lines = [root_assignment(precision)] + [
                assignment(f"{name}_{precision.suffix}", values, precision)
                for name, values in tables(precision)
            ]
            blocks.append("\n".join(lines))
        orders = range(2, 2 * ZETA_TERMS + 1, 2)
        series = [mp.bernoulli(k) / mp.factorial(k) for k in orders]
        blocks.append(assignment("ZETA_SERIES", series, DOUBLE))
    return "\n\n".join(blocks)


if __name__ == "__main__":
    print(textwrap.indent(constants(), "  "))
