"""One sort serves the taps and channels of a position, and all sums through a key."""

import random

import pytest

from opforge import ir
from opforge.analysis.accesses import has_loop, stores
from opforge.ir.builtins import Target
from opforge.ir.kernel_interpreter import Array
from opforge.reduce import strategy
from support.gradients import derived_ops, random_like, run
from support.kernels import (
    DECLARATIONS,
    FAILED,
    assert_agrees,
    kernel_op,
    planned,
    random_arguments,
)
from support.projects import ops_of
from support.tap_kernels import random_sums

OPS = ops_of("resampling")


def sorts(plan):
    called = ir.find(ir.Routine, *plan.launches[Target.CUDA].host.statements)
    return sum(routine.name == "sort_runs" for routine in called)


@pytest.mark.parametrize("first", range(0, 12, 4))
def test_random_sums_keep_their_meaning(tmp_path, monkeypatch, first):
    # These calls are too small for fixed point to be chosen otherwise.
    monkeypatch.setattr(strategy, "_MANY_TERMS", 6)
    outcomes = []
    for seed in range(first, first + 4):
        program, plan, _ = planned(tmp_path / str(seed), random_sums(seed))
        draw = random.Random(seed)
        calls = (random_arguments(draw) for _ in range(8))
        outcomes += (assert_agrees(program, plan, call, draw) for call in calls)
    assert sum(outcome not in (None, FAILED) for outcome in outcomes) >= 10


@pytest.mark.parametrize(
    ("between", "key", "count"),
    [
        ("", "self[i]", 1),
        ("", "N - 1 - self[i]", 2),
        ("for i in grid(N):\n  keys[i] = N - 1 - self[i]\n", "keys[i]", 2),
    ],
)
def test_only_the_same_keys_share_a_sort(tmp_path, between, key, count):
    def summing(key):
        loops = f"for i in grid(N):\n  for j in grid(M):\n    result[{key}, j]"
        return f"{loops} += m[i, j]\n"

    head = "keys: i64[N] = self\nresult: f64[N, M] = 0\n"
    body = head + summing("keys[i]" if between else "self[i]") + between + summing(key)
    program, plan, _ = planned(tmp_path, kernel_op(DECLARATIONS + body))
    if count == 1:
        # The second sum lists the keys only in a call where the first has not.
        allocated = ir.find(ir.Allocate, *plan.launches[Target.CUDA].host.statements)
        assert sum(each.buffer.name == "order" for each in allocated) == 1
    else:
        assert sorts(plan) == count
    given = Array.of([3], [2, 0, 2]), Array.of([2], [0, 0]), Array.of([3, 2], range(6))
    for seed in range(6):
        outcome = assert_agrees(program, plan, [*given, 0, 0], random.Random(seed))
        assert outcome not in (None, FAILED)


def test_the_taps_of_a_splat_share_a_sort(tmp_path):
    assert sorts(planned(tmp_path, OPS["splat"])[1]) == 1


def test_so_do_samples_in_a_call_that_fixes_their_number(tmp_path):
    ops = derived_ops(tmp_path, OPS["spans"].replace("f32", "f64"))
    assert sorts(ops.backward.plans[ops.backward.kernel.variants[0].program]) >= 1
    draw, ends = random.Random(0), Array.of([2, 2], [0.25, 2.5, 1.75, 3.25])
    for ratio in 2, 0:
        arguments = [random_like(Array.of([2, 5], [0] * 10), draw), ends, ratio]
        [result] = run(ops.primal, arguments, draw)
        seed = random_like(result, draw)
        gradient, _ = run(ops.backward, [*arguments, seed, True, True], draw)
        pairs = (arguments[0], gradient), (result, seed)
        a, b = (sum(map(float.__mul__, u.flat(), v.flat())) for u, v in pairs)
        assert a == pytest.approx(b)


@pytest.mark.parametrize(("at", "is_one"), [("i", True), ("i // 2", False)])
def test_sums_over_one_axis_are_one_loop_if_points_cannot_meet(tmp_path, at, is_one):
    body = f"""result: f64[N, 2] = 0
for i, j in grid(N, M):
  if i % 2 == 0:
    result[{at}, 0] += m[i, j]
    result[{at}, 1] += m[i, j] * y[j]"""
    program, plan, _ = planned(tmp_path, kernel_op(DECLARATIONS + body))
    host = plan.launches[Target.CUDA].host.statements
    summing = filter(has_loop, ir.find(ir.Stage, *host))
    written = [[s.buffer.name for s in stores(stage)] for stage in summing]
    assert any(names.count("result") == 2 for names in written) == is_one
    draw = random.Random(0)
    given = Array.of([3], [0] * 3), Array.of([2], [2, 3]), Array.of([3, 2], range(6))
    assert assert_agrees(program, plan, [*given, 0, 0], draw) not in (None, FAILED)


def assert_agrees_often(program, plan):
    draw = random.Random(1)
    calls = (random_arguments(draw) for _ in range(16))
    outcomes = [assert_agrees(program, plan, call, draw) for call in calls]
    assert sum(outcome not in (None, FAILED) for outcome in outcomes) >= 6


def test_the_coordinates_of_picked_points_share_a_sort(tmp_path):
    body = """result: f64[N, 3] = 0
for i, j in grid(N, M):
  for at in (self[i], m[i, j]):
    for c in (2, 0, 1):
      result[at, c] += y[j] * c - at"""
    program, plan, _ = planned(tmp_path, kernel_op(DECLARATIONS + body))
    assert sorts(plan) == 1
    assert_agrees_often(program, plan)


def test_a_few_terms_within_a_point_need_no_sort(tmp_path):
    body = """result: f64[N, M] = 0
for i in grid(N):
  total = sum(m[i, j] for j in range(M))
  for j in grid(M):
    result[i, m[i, j]] += total - j
  for j in grid(M):
    result[i, j] += y[j]"""
    program, plan, _ = planned(tmp_path, kernel_op(DECLARATIONS + body))
    branches = ir.find(ir.If, *plan.launches[Target.CUDA].host.statements)
    [short] = (s for s in branches if getattr(s.condition, "name", "") == "is_short")
    assert len(ir.find(ir.Stage, *short.then.statements)) == 1
    assert not ir.contains(ir.Routine, *short.then.statements)
    assert_agrees_often(program, plan)
