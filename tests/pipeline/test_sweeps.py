"""Sweeps and scans in chunks give what Python does, and run where they should."""

import os
import random

import pytest

from opforge import ir
from opforge.ir.builtins import Target
from support.as_python import as_python
from support.gradients import derived_ops
from support.kernels import FAILED, planned
from support.scan_kernels import arguments_from, compare_with_python, op_of
from support.sequence_kernels import assert_gradients, random_sequence, tensors

COUNT = int(os.environ.get("OPFORGE_TEST_KERNELS", "16"))
ROWS = "x: T[B, L]\nresult: T[B, L]\nfor b in grid(B):\n  h = 0.0\n"


def test_random_sequences_give_what_python_does(tmp_path):
    bodies = map(random_sequence, range(COUNT))
    computed = [compare_with_python(tmp_path, body, calls=4) for body in bodies]
    assert sum(computed) >= 2 * COUNT


@pytest.mark.parametrize("seed", range(COUNT // 4))
def test_a_random_sequence_has_the_gradients_of_its_values(tmp_path, seed):
    body, draw = random_sequence(seed), random.Random(seed)
    calls = (arguments_from(draw, lambda: draw.uniform(-1, 1), [5]) for _ in range(20))
    arguments = next(call for call in calls if as_python(body, call) != FAILED)
    text = op_of(body).replace("  kernel:", "  grad_order: 1\n  kernel:")
    assert_gradients(derived_ops(tmp_path, text), arguments, draw)


def handovers(plan, target):
    """For each stage, the ways in which its lanes get their values."""
    stages = ir.find(ir.Stage, *plan.launches[target].host.statements)
    bodies = ([s for v in stage.versions for s in v.body.statements] for stage in stages)
    return [{type(s) for s in ir.find(ir.Handover, *body)} for body in bodies]


@pytest.mark.parametrize(
    ("loop", "step", "on_cpu", "on_cuda"),
    [
        ("scan", "h = h / 2 + x[b, t]", [{ir.Prefix}] * 2, [{ir.Prefix}] * 2),
        ("scan", "h += x[b, t]", [set(), {ir.Prefix}], [set(), {ir.Prefix}]),
        ("range", "h += x[b, t]", [set()], [{ir.Relay}]),
        ("range", "h = x[b, t] if h > 0 else x[b, 0]", [set()], [set()]),
        ("range", "h += result[b, t - 1] if t else x[b, 0]", [set()], [set()]),
    ],
)
def test_only_a_scan_is_regrouped(tmp_path, loop, step, on_cpu, on_cuda):
    body = f"{ROWS}  for t in {loop}(L):\n    {step}\n    result[b, t] = h\n"
    _, plan, _ = planned(tmp_path, tensors(body, "x"))
    assert handovers(plan, Target.SIMD) == on_cpu
    assert handovers(plan, Target.CUDA) == on_cuda


def test_a_backward_scans_in_chunks_and_has_its_tape_along_the_rows(tmp_path):
    step = "h = h * x[b, t] + 1\n    result[b, t] = 2 * h"
    ops = derived_ops(tmp_path, tensors(f"{ROWS}  for t in scan(L):\n    {step}", "x"))
    [plan] = ops.backward.plans.values()
    for target in Target.SIMD, Target.CUDA:
        assert handovers(plan, target) == [{ir.Prefix}] * 4
        made = ir.find(ir.Allocate, *plan.launches[target].host.statements)
        [tape] = (each for each in made if each.buffer.name == "h_tape")
        assert [size.name for size in tape.sizes] == ["B", "L"]
