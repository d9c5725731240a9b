"""A GPU's thread has lanes only where they keep together. Each version is right."""

import random

import pytest
import torch

from opforge import ir
from opforge.ir.builtins import Target
from support.kernels import FAILED, as_arrays, assert_agrees, kernel_op, planned

IMAGES = """
x: T[N, C, H, W]
y: T[N, H, W]
result: T[N, C, H, W]
for n, c, i, j in grid(N, C, H, W):
"""
# For each body, the last stage's versions along axes, and whether one has no lanes.
BODIES = {
    "elements": ("result[n, c, i, j] = x[n, c, i, j] * y[n, i, j]", ["j"], False),
    "taps of a row": (
        "result[n, c, i, j] = sum(x[n, c, i, j - k] for k in range(3) if j >= k)",
        ["j"],
        False,
    ),
    "sampled positions": (
        "at = i64(floor(y[n, i, j] * W))\n"
        "result[n, c, i, j] = sum(x[n, c, i, at + k] * exp(y[n, i, j] * k)"
        " for k in range(2) if 0 <= at + k < W)",
        ["c"],
        True,
    ),
    "trip counts from each element": (
        "left, total = abs(x[n, c, i, j]), 0.0\n"
        "while left > 0.1:\n  left, total = left / 2, total + y[n, i, j]\n"
        "result[n, c, i, j] = total",
        [],
        True,
    ),
    "many carried values": (
        "h = tuple(x[n, c, i, j] + k for k in range(9))\n"
        "for t in range(N):\n"
        "  h = tuple(h[k] / 2 + h[(k + 1) % 9] * y[t, i, j] for k in range(9))\n"
        "result[n, c, i, j] = sum(h)",
        [],
        True,
    ),
}


def plan_of(tmp_path, body):
    indented = "".join(f"  {line}\n" for line in body.splitlines())
    ops = kernel_op(IMAGES + indented, "f(Tensor x, Tensor y) -> Tensor", "{T: f64}")
    return planned(tmp_path, ops)[:2]


@pytest.mark.parametrize("name", BODIES)
def test_the_versions_and_their_values(tmp_path, name):
    body, axes, has_points = BODIES[name]
    program, plan = plan_of(tmp_path, body)
    stage = plan.launches[Target.CUDA].stages[-1]
    plain = [version for version in stage.versions if not version.is_tile]
    assert [stage.indices[v.axis].name for v in plain if v.axis is not None] == axes
    assert any(v.kind is ir.VersionKind.POINTS for v in plain) == has_points
    for seed in range(4):
        given = as_arrays([torch.randn(2, 3, 2, 5), torch.rand(2, 2, 5)])
        outcome = assert_agrees(program, plan, given, random.Random(seed))
        assert outcome not in (None, FAILED)


def test_a_window_does_not_sweep(tmp_path):
    search = (
        "best = -inf\nfor k in range(j * W // 7, min((j + 1) * W // 7 + 1, W)):\n"
        "  if x[n, c, i, k] > best + 1:\n    best = x[n, c, i, k]\n"
        "result[n, c, i, j] = best"
    )
    _, plan = plan_of(tmp_path, search)
    assert not any(s.schedule.sweeps for s in plan.launches[Target.CUDA].stages)
