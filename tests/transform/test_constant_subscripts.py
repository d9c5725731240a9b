"""Bodies that are written out, with a store for each constant subscript."""

import cProfile
import pstats
import random

import pytest
import torch

from opforge.analysis.accesses import stores
from support.gradients import assert_differentiates, derived_ops
from support.kernels import as_arrays, kernel_op
from support.lowered import lowered
from support.projects import write_project

# The result's initializer, and the statement for each k. j is the k before it.
BODIES = {
    "one shared factor": ("", "result[n, {k}] = x[n, {k}] * y[n, 0]"),
    "updates of a copy": (" = x", "result[n, {k}] = sin(x[n, {k}]) * y[n, {k}]"),
    "a recurrence": (" = y", "result[n, {k}] = sin(result[n, {j}]) * x[n, {k}]"),
    "a loop for each": (
        "",
        "result[n, {k}] = x[n, {k}] * sum(sin(x[n, i] + y[n, {k}]) for i in range(K))",
    ),
}


def written_out(name, count):
    start, line = BODIES[name]
    head = f"x: T[N, K]\ny: T[N, K]\nresult: T[N, {count}]"
    if start:
        head = head.replace(f"N, {count}", "N, K") + start
    lines = (f"  {line.format(k=k, j=max(k - 1, 0))}\n" for k in range(count))
    body = f"{head}\nfor n in grid(N):\n{''.join(lines)}"
    return kernel_op(body, "f(Tensor x, Tensor y) -> Tensor", "{T: f64}")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        *((name, 3) for name in BODIES),
        ("one shared factor", 40),
        ("a loop for each", 9),
    ],
)
def test_the_derivatives_are_those_of_the_body(tmp_path, name, count):
    ops = derived_ops(tmp_path, written_out(name, count))
    arguments = as_arrays([torch.rand(2, count + 1).double() for _ in "xy"])
    assert_differentiates(ops, arguments, random.Random(0))


def test_the_gradient_of_an_updated_copy_is_an_updated_copy(tmp_path):
    ops = derived_ops(tmp_path, written_out("updates of a copy", 3))
    [program] = ops.backward.plans
    own = [s for s in stores(*program.body.statements) if s.buffer.name == "grad_x"]
    assert [store.combine for store in own] == [None] * 3


@pytest.mark.parametrize("name", BODIES)
def test_differentiating_takes_a_linear_number_of_calls(tmp_path, name):
    def calls(count):
        folder = write_project(tmp_path, written_out(name, count))
        with cProfile.Profile() as profile:
            lowered(folder)
        return pstats.Stats(profile).total_calls

    assert calls(48) < 4.4 * calls(12)
