"""The passes that spare a kernel a walk over its data, or a costly call."""

import math
import random
from dataclasses import replace

import pytest

from opforge import ir, project
from opforge.analysis.accesses import loads
from opforge.ir import interpreter
from opforge.ir.builtins import Target
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array
from opforge.ir.printer import to_text
from support.gradients import assert_differentiates, derived_ops
from support.kernels import assert_agrees, kernel_op, planned
from support.passes import verifying
from support.plan_machine import PlanMachine
from support.projects import write_project

NORM = """
x: T[B, S, D]
w: T[D]
result: T[B, S, D]
for b, s in grid(B, S):
    r = rsqrt(sum(x[b, s, d] ** 2 for d in range(D)))
    for d in grid(D):
        result[b, s, d] = x[b, s, d] * r * w[d] + w[d] ** 2
"""
LEADING = """
x: T[N]
picks: i64[M]
check(M <= N, "too many")
result: T[N] = x
for m in grid(M):
    result[m] = 10 * x[picks[m]]
"""


def noise(draw, *shape):
    return Array.of(shape, (draw.uniform(-1, 1) for _ in range(math.prod(shape))))


def test_a_norm_gets_both_gradients_from_one_pass(tmp_path):
    text = kernel_op(NORM, "f(Tensor x, Tensor w) -> Tensor", "{T: f64}")
    ops, draw = derived_ops(tmp_path, text), random.Random(0)
    [plan] = ops.backward.plans.values()
    for launches in plan.launches.values():
        stages = (s for s in ir.walk(launches.host) if isinstance(s, ir.Stage))
        read = [{load.buffer.name for load in loads(stage)} for stage in stages]
        assert sum("x" in names for names in read) == 1
    assert_differentiates(ops, [noise(draw, 2, 3, 2), noise(draw, 2)], draw)


def test_a_norms_backward_takes_both_row_sums_in_one_loop(tmp_path):
    body = NORM.replace("    r =", "    m = sum(x[b, s, d] for d in range(D))\n    r =")
    body = body.replace("x[b, s, d] * r", "(x[b, s, d] - m) * r")
    text = kernel_op(body, "f(Tensor x, Tensor w) -> Tensor", "{T: f64}")
    [plan] = derived_ops(tmp_path, text).backward.plans.values()
    rows, _ = plan.launches[Target.CUDA].stages[0].versions
    loops = (s for s in ir.walk(rows.body) if isinstance(s, ir.For))
    assert [len(loop.carried) for loop in loops if loop.carried] == [2]
    allocation, speculation = rows.body.statements
    assert allocation.buffer.space is ir.MemorySpace.SHARED
    assert isinstance(speculation, ir.Speculate)


def test_a_team_prefetches_the_next_row_of_each_matrix_once(tmp_path):
    body = NORM.replace("B, S", "B").replace("b, s", "b")
    text = kernel_op(body, "f(Tensor x, Tensor w) -> Tensor", "{T: f64}")
    [plan] = derived_ops(tmp_path, text).backward.plans.values()
    rows, _ = plan.launches[Target.CUDA].stages[0].versions
    fetched = [s.buffer for s in ir.walk(rows.body) if isinstance(s, ir.Prefetch)]
    assert len(set(fetched)) == len(fetched) == 2
    assert all(buffer.is_read_only and len(buffer.shape) == 2 for buffer in fetched)


def test_slow_arithmetic_waits_for_every_load_and_keeps_only_its_result(tmp_path):
    body = """
x: T[N]
y: T[N]
result: T[N]
for n in grid(N):
    a = exp(x[n])
    b = a / (1 + a)
    c = b * y[n] + a
    result[n] = c * c
"""
    text = kernel_op(body, "f(Tensor x, Tensor y) -> Tensor", "{T: f64}")
    plan = planned(tmp_path, text)[1]
    [stage] = plan.launches[Target.CUDA].stages
    *ahead, by_lane, _ = stage.versions[0].body.statements[-1].body.statements
    assert [load.buffer.name for load in loads(*ahead)] == ["x", "y"]
    assert [let.var.name for let in by_lane.body.statements] == ["a", "b", "c"]
    assert [var.name for var in by_lane.results] == ["c"]


class Counting(PlanMachine):
    copies = 0

    def _statement(self, statement):
        self.copies += isinstance(statement, ir.Routine)
        super()._statement(statement)


@pytest.fixture
def leading(tmp_path):
    return planned(tmp_path, kernel_op(LEADING, "f(Tensor x, Tensor picks) -> Tensor"))[
        1
    ]


@pytest.mark.parametrize(
    ("picks", "expected", "copies"),
    [([2, 0, 1], [30, 10, 20], 0), ([2, 0], [30, 10, 3], 1)],
)
def test_a_start_is_copied_only_if_some_of_it_stays(leading, picks, expected, copies):
    arguments = [Array.of([3], [1, 2, 3]), Array.of([len(picks)], picks)]
    machine = Counting(leading, arguments, random.Random(0), Target.SIMD)
    assert (machine.run()["result"].flat(), machine.copies) == (expected, copies)


@pytest.mark.parametrize("seed", range(4))
def test_a_fault_on_a_gpu_still_leaves_the_starting_value(leading, seed):
    arguments = [Array.of([3], [1, 2, 3]), Array.of([3], [2, 7, 0])]
    machine = PlanMachine(leading, arguments, random.Random(seed), Target.CUDA)
    with pytest.raises(CheckFailed):
        machine.run()
    assert machine.results()["result"].flat() == [30, 2, 10]


@pytest.mark.parametrize(
    "value",
    [
        "z + log1p(exp(-z)) if z > 0 else log1p(exp(z))",
        "exp(z) + 1 if -z <= 0 else exp(-z)",
        "exp(-z) if z < 0 else 1 / exp(z)",
        "exp(2 * z) if z > 0.5 else -exp(z)",
    ],
)
def test_both_sides_of_a_branch_share_a_costly_call(tmp_path, value):
    body = (
        f"x: T[N]\nresult: T[N]\nfor n in grid(N):\n  z = x[n]\n  result[n] = {value}"
    )
    program, plan, _ = planned(
        tmp_path, kernel_op(body, "f(Tensor x) -> Tensor", "{T: f64}")
    )
    every = ir.subexpressions(*ir.all_expressions(plan.launches[Target.SIMD].host))
    assert [e.builtin.name for e in every if isinstance(e, ir.Call)].count("exp") == 1
    points = Array.of([7], [-800.0, -1.5, -0.0, 0.0, 0.25, 2.0, 800.0])
    assert assert_agrees(program, plan, [points], random.Random(0))


def test_a_pointwise_op_shares_it_too(tmp_path):
    text = """
library: lib
ops:
- func: softplus(Tensor self) -> Tensor
  types: {T: f64}
  pointwise: |
    return self + log1p(exp(-self)) if self > 0 else log1p(exp(self))
"""
    with verifying() as snapshots:
        write_project(tmp_path, text)
        project.check(tmp_path)
    merged = next(s for s in snapshots if s.pass_name == "merge_tails")
    assert [to_text(b).count("exp(") for b in (merged.before, merged.code)] == [2, 1]
    function = replace(merged.source, body=merged.code)
    for x in (-800.0, -1.5, -0.0, 0.25, 800.0):
        expected = max(x, 0) + math.log1p(math.exp(-abs(x)))
        assert interpreter.run(function, [x]) == (expected,)


@pytest.mark.parametrize(
    ("value", "count"),
    [("x[n] if n % 3 else -x[n]", 1), ("x[n] if n % 3 else x[N - 1 - n]", 2)],
)
def test_both_sides_of_a_branch_share_a_load(tmp_path, value, count):
    body = f"x: T[N]\nresult: T[N]\nfor n in grid(N):\n  result[n] = {value}"
    program, plan, _ = planned(tmp_path, kernel_op(body, "f(Tensor x) -> Tensor"))
    assert len(loads(*plan.launches[Target.CUDA].host.statements)) == count
    points = Array.of([5], [3, 1, 4, 1, 5])
    assert assert_agrees(program, plan, [points], random.Random(0))
