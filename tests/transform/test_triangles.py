"""A loop whose bounds move with an outer index gets a tape all the same."""

import random

import pytest
import torch

from opforge.ir.kernel_interpreter import ShapedMachine
from support.gradients import assert_differentiates, derived_ops
from support.kernels import as_arrays, kernel_op

SCHEMA = "f(Tensor a, Tensor x, int width) -> Tensor"
HEAD = "a: T[N, N]\nx: T[N]\nresult: T[N] = x\n"
UPDATE = "result[i] -= a[i, j] * sin(result[j])"
BODIES = {
    "below": f"for i in range(N):\n  for j in range(i):\n    {UPDATE}",
    "above": f"for i in reversed(range(N)):\n  for j in range(i + 1, N):\n    {UPDATE}",
    "recursive filter": """\
for i in range(N):
  result[i] += sum(x[k] * result[i - 1 - k] for k in range(min(i, width)))""",
    "chosen": f"""\
for i in range(N):
  for j in range(i if width > 1 else N - i):
    {UPDATE}""",
    "twice inside": f"""\
for k in range(N):
  for i in range(k + 1):
    for j in range(i):
      {UPDATE}""",
    "window": """\
for i in range(N):
  for j in range(max(i - width, 0), i):
    result[j] = sin(result[j] * a[i, i])""",
    "scan": """\
for i in grid(N):
  state = x[i]
  for k in range(i + 1):
    state = sin(state * a[i, i - k])
  result[i] = state""",
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize(("size", "width"), [(0, 2), (1, 0), (4, 1), (4, 2)])
def test_its_derivatives_are_those_of_the_body(tmp_path, name, size, width):
    ops = derived_ops(tmp_path, kernel_op(HEAD + BODIES[name], SCHEMA, "{T: f64}"))
    a, x = torch.rand(size, size).double(), torch.rand(size).double()
    assert_differentiates(ops, as_arrays([a, x, width]), random.Random(0))


def test_a_window_gets_a_tape_no_wider_than_itself(tmp_path):
    ops = derived_ops(tmp_path, kernel_op(HEAD + BODIES["window"], SCHEMA, "{T: f64}"))
    [variant], ones = ops.backward.kernel.variants, torch.ones(9, 9).double()
    machine = ShapedMachine(as_arrays([ones, ones[0], 2, ones[0], True, True]))
    machine.block(variant.program.body)
    tapes = [a for b, a in machine._arrays.items() if b.name.endswith("_tape")]
    assert [tape.shape for tape in tapes] == [(9, 2)]
