"""Fit the approximations behind digamma, trigamma and polygamma.

`python tools/fit_gamma.py` prints the constants as they stand in ops.yaml, and the
error of each fit on stderr.
"""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fitting import WORKING_DIGITS, Format, Real, Sample, Target, fit
from mpmath import mp  # type: ignore[import-untyped, unused-ignore]

DIGAMMA_FAR = 12
ZETA_TERMS = 8


@dataclass(frozen=True)
class Precision(Format):
    """A float format, and the degrees that its accuracy needs."""

    digamma_degree: int
    digamma_series_terms: int
    trigamma_degree: int
    cot_degree: int


SINGLE = Precision("F32", 24, 5, 2, 4, 5)
DOUBLE = Precision("F64", 53, 9, 6, 8, 13)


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
