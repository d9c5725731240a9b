"""Short ranges whose bounds and steps lie at the edges of i64."""

from itertools import product

LOWEST, HIGHEST = -(2**63), 2**63 - 1

_BOUNDS = (LOWEST, LOWEST + 2, -(2**62), -3, 0, 2, 5, 2**62 + 1, HIGHEST - 2, HIGHEST)
_STEPS = (LOWEST, -HIGHEST, -(2**62), -3, -1, 1, 2, 2**62, HIGHEST)

SHORT_RANGES = [
    bounds for bounds in product(_BOUNDS, _BOUNDS, _STEPS) if not range(*bounds)[9:]
]


def wrapped(value):
    return (value - LOWEST) % 2**64 + LOWEST
