"""Fit the two polynomials behind the CPU's f32 erf.

`python tools/fit_erf.py` prints them as they stand in the runtime's cpu/elementary.h,
and the error of each fit on stderr.
"""

from fitting import WORKING_DIGITS, Format, Real, Sample, fit
from mpmath import mp  # type: ignore[import-untyped, unused-ignore]

SINGLE = Format("F32", 24)
SATURATED = 4
"""From here on, erf rounds to 1."""


def near_target(position: Real) -> Sample:
    """P in erf(x) = x + x * P(x**2), up to 1."""
    whole = mp.erf(mp.sqrt(position)) / mp.sqrt(position)
    return Sample(position, whole - 1, 1 / whole)


def far_target(position: Real) -> Sample:
    """Q in erf(x) = 1 - Q(x - 1)**4, from 1 up."""
    past = (SATURATED - 1) * position
    root = mp.root(mp.erfc(1 + past), 4)
    return Sample(past, root, 4 * root**3)


def constants() -> str:
    lines = []
    for name, target, degree in (("Near", near_target, 6), ("Far", far_target, 8)):
        with mp.workdps(WORKING_DIGITS):
            fitted = fit(name, target, degree, 0, SINGLE).numerator
        literals = ", ".join(map(SINGLE.spell, fitted))
        lines.append(f"constexpr float kErf{name}[] = {{{literals}}};")
    return "\n".join(lines)


if __name__ == "__main__":
    print(constants())
