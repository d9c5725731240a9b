"""Sweeps and scans in chunks give what Python does, and run where they should."""

import os
import random

import pytest

from opforge import ir
from opforge.ir.builtins import Target
from opforge.ir.printer import to_text
from support.as_python import as_python
from support.gradients import assert_differentiates, derived_ops
from support.kernels import FAILED, planned
from support.scan_kernels import arguments_from, compare_with_python, op_of
from support.sequence_kernels import assert_gradients, floats, random_sequence, tensors

COUNT = int(os.environ.get("OPFORGE_TEST_KERNELS", "16"))
ROWS = "x: T[B, L]\nresult: T[B, L]\nfor b in grid(B):\n  h = 0.0\n"


def test_random_sequences_give_what_python_does(tmp_path):
    bodies = map(random_sequence, range(COUNT))
    computed = [compare_with_python(tmp_path, body, calls=4) for body in bodies]
    assert sum(computed) >= 2 * COUNT


@pytest.mark.parametrize("seed", range(COUNT // 8))
def test_a_random_sequence_has_the_derivatives_of_its_values(tmp_path, seed):
    body, draw = random_sequence(seed), random.Random(seed)
    calls = (arguments_from(draw, lambda: draw.uniform(-1, 1), [5]) for _ in range(20))
    arguments = next(call for call in calls if as_python(body, call) != FAILED)
    assert_differentiates(derived_ops(tmp_path, op_of(body)), arguments, draw)


def handovers(plan, target):
    """For each stage, the ways in which its lanes get their values."""
    stages = ir.find(ir.Stage, *plan.launches[target].host.statements)
    bodies = (
        [s for v in stage.versions for s in v.body.statements] for stage in stages
    )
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


SHARED = {
    "a parameter": (
        "x: T[B, D, L]\nw: T[D]\nresult: T[B, D, L]\nfor b, d in grid(B, D):\n"
        "  h = 0.0\n  for t in scan(L):\n"
        "    if x[b, d, t] > 0: h += w[d] * (x[b, d, t] - h)\n    result[b, d, t] = h",
        [(2, 2, 5), (2,)],
    ),
    "a gate for all rows, and two elements of each": (
        "x: T[B, L + 1]\nw: T[L]\nresult: T[B, L]\nfor b in grid(B):\n"
        "  h = 0.0\n  for t in reversed(scan(L)):\n"
        "    h = w[t] * h + x[b, t + 1] - (x[b, t - 1] if t else 0)\n"
        "    result[b, t] = h",
        [(2, 6), (5,)],
    ),
    "a value from the top": (
        "x: T[B, D, L]\nw: T[()]\nresult: T[B, D, L]\nrate = sigmoid(w[()])\n"
        "for b, d in grid(B, D):\n  h = 0.0\n  for t in scan(L):\n"
        "    h = rate * h + x[b, d, t]\n    result[b, d, t] = h",
        [(2, 2, 5), ()],
    ),
    "a row's own length": (
        "x: T[B, L]\nw: T[()]\nresult: T[B, L] = 0\nfor b in grid(B):\n"
        "  h = 0.0\n  for t in scan(5 - i64(x[b, 0] > 0)):\n"
        "    h = w[()] * h + x[b, t]\n    result[b, t] = h",
        [(3, 5), ()],
    ),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_reverse_scan_stays_parallel_where_gradients_are_shared(tmp_path, name):
    (body, shapes), draw = SHARED[name], random.Random(0)
    ops = derived_ops(tmp_path, tensors(body, "x", "w"))
    assert_gradients(ops, floats(draw, *shapes), draw)
    [plan] = ops.backward.plans.values()
    for stage in ir.find(ir.Stage, *plan.launches[Target.CUDA].host.statements):
        scans = {s.index for s in ir.find(ir.For, stage) if s.is_scan and s.carried}
        assert scans <= stage.schedule.row_loops, to_text(stage.body)
