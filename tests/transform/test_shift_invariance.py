"""An extreme that cancels out gets no gradient, and any other keeps its own."""

import random

import pytest
import torch

from support.gradients import assert_differentiates, derived_ops
from support.kernels import as_arrays, kernel_op

SCHEMA = "f(Tensor x, float t) -> Tensor"
HEAD = "x: T[B, N]\nresult: T[B, N]\nfor b in grid(B):\n"
PEAK = "max(x[b, n] for n in range(N))"
MASS = "sum(exp(x[b, n] - peak) for n in range(N))"
SHARE = "exp(x[b, n] - peak) / mass"

# The peak, the mass, and an element of the result.
CANCELLING = {
    "softmax": (PEAK, MASS, SHARE),
    "with a default": ("max((x[b, n] for n in range(N)), default=0)", MASS, SHARE),
    "guarded": (f"{PEAK}; peak = 0 if isinf(peak) else peak", MASS, SHARE),
    "by a reciprocal": (PEAK, f"1 / {MASS}", "mass * exp(x[b, n] - peak)"),
    "log_softmax": (PEAK, MASS, "x[b, n] - peak - log(mass)"),
    "logsumexp": (PEAK, MASS, "peak + log(mass)"),
    "softmin": (
        "min(x[b, n] for n in range(N))",
        "sum(exp(-(x[b, n] - peak)) for n in range(N))",
        "exp(peak - x[b, n]) / mass",
    ),
    "with a temperature": (
        PEAK,
        "sum(exp((x[b, n] - peak) / t) for n in range(N))",
        "peak + t * log(mass) + exp((x[b, n] - peak) / t) / mass",
    ),
    "masked": (
        PEAK,
        "sum(exp(x[b, n] - peak) for n in range(N) if n != 1)",
        f"{SHARE} if n != 1 else 0",
    ),
    "with a sink": (f"max({PEAK}, t)", f"{MASS} + exp(t - peak)", SHARE),
    "in a loop": (PEAK, "0.0\n  for k in range(N): mass += exp(x[b, k] - peak)", SHARE),
}
LASTING = {
    "not normalised": (PEAK, MASS, "exp(x[b, n] - peak)"),
    "an epsilon": (PEAK, f"{MASS} + t", SHARE),
    "a sum from 1": (
        PEAK,
        "1.0\n  for k in range(N): mass += exp(x[b, k] - peak)",
        SHARE,
    ),
    "the wrong sign": (PEAK, MASS, "log(mass) - peak"),
    "two temperatures": (PEAK, MASS, "exp((x[b, n] - peak) / t) / mass"),
    "a factor of 2": (PEAK, MASS, "exp(2 * (x[b, n] - peak)) / mass"),
    "one for each term": (
        PEAK,
        "sum(exp(x[b, n] * (x[b, n] - peak)) for n in range(N))",
        "exp(x[b, n] * (x[b, n] - peak)) / mass",
    ),
    "a plain sum": (PEAK, "sum(x[b, n] - peak for n in range(N))", "mass + peak"),
    "a product": (PEAK, "prod(exp(x[b, n] - peak) for n in range(N))", SHARE),
    "on one side": (PEAK, MASS, f"{SHARE} if n != 1 else 1 / mass"),
}


@pytest.mark.parametrize("name", [*CANCELLING, *LASTING])
def test_only_an_extreme_that_matters_has_its_winner_sought(tmp_path, name):
    peak, mass, element = (CANCELLING | LASTING)[name]
    lines = f"peak = {peak}", f"mass = {mass}", "for n in grid(N):"
    body = "".join(f"  {line}\n" for line in (*lines, f"  result[b, n] = {element}"))
    ops = derived_ops(tmp_path, kernel_op(HEAD + body, SCHEMA, "{T: f64}"))
    arguments = as_arrays([torch.rand(2, 3).double(), 0.7])
    assert_differentiates(ops, arguments, random.Random(0))
    [program] = ops.backward.plans
    winners = [b for b in program.buffers if b.is_residual and b.type.is_int]
    assert len(winners) == (name in LASTING)
