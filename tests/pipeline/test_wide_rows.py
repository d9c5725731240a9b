"""Rows stay on the chip, and softmaxes take one pass, with the body's own meaning."""

import math
import random
from functools import cache

import pytest

from opforge import ir
from opforge.analysis.accesses import loads
from opforge.compiled import ShapedOp
from opforge.ir.builtins import Target
from opforge.ir.kernel_interpreter import Array
from support import row_cases as cases
from support.kernels import FAILED, assert_agrees, kernel_op, meaning, planned
from support.passes import verified
from support.plan_machine import PlanMachine
from support.projects import FIXTURES


@cache
def checked_ops():
    found = (op for op in verified(FIXTURES / "rows") if isinstance(op, ShapedOp))
    return {op.kernel.op.schema.name: op for op in found}


def stages_of(name, target=Target.CUDA):
    [plan] = checked_ops()[name].plans.values()
    return plan.launches[target].stages


def kept_versions(stages):
    return [v for stage in stages for v in stage.versions if v.kept_rows]


def has_one_pass(stages):
    return any(ir.MASS in loop.combine for loop in ir.find(ir.For, *stages))


def calls(block, name):
    every = ir.subexpressions(*ir.all_expressions(block))
    return [e for e in every if isinstance(e, ir.Call) and e.builtin.name == name]


def plan_of(folder, body, start=""):
    head = f"x: T[B, N]\nresult: T[B, N]{start}\nfor b in grid(B):\n"
    lines = "".join(f"  {line}\n" for line in body.split(";"))
    return planned(folder, kernel_op(head + lines, "f(Tensor x) -> Tensor", "{T: f32}"))


def test_random_softmaxes_keep_their_meaning(tmp_path):
    computed = with_one_pass = with_kept_rows = 0
    for seed in range(16):
        program, plan, _ = planned(tmp_path / str(seed), cases.random_kernel(seed))
        stages, draw = plan.launches[Target.CUDA].stages, random.Random(seed)
        with_one_pass += has_one_pass(stages)
        with_kept_rows += bool(kept_versions(stages))
        for _ in range(8):
            given = cases.random_arguments(draw)
            computed += assert_agrees(program, plan, given, draw) not in (None, FAILED)
    assert computed >= 110 and with_one_pass >= 12 and with_kept_rows >= 15


@pytest.mark.parametrize("target", [Target.SIMD, Target.CUDA])
@pytest.mark.parametrize("name", ["softmax", "tempered", "_softmax_derived_backward"])
def test_a_kept_row_takes_one_exponential_for_each_element(name, target):
    [version] = kept_versions(stages_of(name, target))
    assert len(calls(version.body, "exp")) == 1


@pytest.mark.parametrize(
    "name", ["softmax", "tempered", "standardized", "_softmax_derived_backward"]
)
def test_a_gpu_loads_a_kept_row_once(name):
    [version] = kept_versions(stages_of(name))
    read = [load.buffer.name for load in loads(*version.body.statements)]
    own = [name for name in read if not name.startswith("kept_")]
    assert "x" in own and len(own) == len(set(own))


@pytest.mark.parametrize("target", [Target.SIMD, Target.CUDA])
@pytest.mark.parametrize("name", ["softmax", "smoothed_loss", "standardized"])
def test_rows_that_share_nothing_get_no_tile(name, target):
    assert not any(v.is_tile for s in stages_of(name, target) for v in s.versions)


def test_a_cpu_has_no_further_version_for_a_row_that_is_cheap():
    assert not kept_versions(stages_of("standardized", Target.SIMD))


@pytest.mark.parametrize("name", ["softmax", "tempered", "smoothed_loss"])
def test_a_long_row_has_one_phase_for_all_its_statistics(name):
    stages = stages_of(name)
    assert has_one_pass(stages) and len(stages) == 2


def test_two_softmaxes_share_one_pass(tmp_path):
    body = (
        "p = max(x[b, n] for n in range(N));"
        "q = max(-x[b, n] for n in range(N));"
        "u = sum(exp(x[b, n] - p) for n in range(N));"
        "v = sum(exp((-x[b, n] - q) / 2) for n in range(N));"
        "for n in grid(N): result[b, n] = u + 3 * v"
    )
    program, plan, _ = plan_of(tmp_path, body)
    _, merging = plan.launches[Target.CUDA].stages
    assert merging.body.statements[0].combine.count(ir.MASS) == 2
    for seed in range(4):
        given = [Array.of((1, 7), [0.5, -3.0, 2.0, 2.5, -1.0, 4.0, -2.0])]
        assert assert_agrees(program, plan, given, random.Random(seed))


def test_a_mass_stays_in_a_loop_that_is_needed_anyway(tmp_path):
    body = (
        "m = max(x[b, n] for n in range(N));"
        "mass = sum(exp(x[b, n] - m) for n in range(N));"
        "mean = sum(exp(x[b, n] - m) * n for n in range(N)) / mass;"
        "for n in grid(N): result[b, n] = mean"
    )
    assert not has_one_pass(plan_of(tmp_path, body)[1].launches[Target.CUDA].stages)


@pytest.mark.parametrize(
    ("row", "is_filled_first"),
    [
        ("for n in grid(N): result[b, n] += x[b, n]", False),
        ("if b != 1:;  for n in grid(N): result[b, n] = x[b, n]", False),
        ("for n in range(1, N): result[b, n] += x[b, n]", True),
        ("for n in grid(N):;  if n != b: result[b, n] += x[b, n]", True),
    ],
)
def test_a_point_that_skips_its_row_fills_it(tmp_path, row, is_filled_first):
    body = f"if b == 2: continue;{row}"
    program, plan, _ = plan_of(tmp_path, body, start=" = 3")
    host = plan.launches[Target.CUDA].host
    assert ir.contains(ir.Routine, *host.statements) == is_filled_first
    given = [Array.of((4, 3), map(float, range(12)))]
    found = assert_agrees(program, plan, given, random.Random(0))
    assert found["result"].flat()[6:9] == [3, 3, 3]


def test_a_norms_backward_has_one_loop_of_sums():
    [version] = kept_versions(stages_of("_standardized_derived_backward"))
    assert len(calls(version.body, "Sum")) == 3
    assert sum(bool(s.carried) for s in ir.find(ir.For, *version.body.statements)) == 1


@pytest.mark.parametrize("target", [Target.SIMD, Target.CUDA])
def test_a_row_that_is_not_kept_is_fetched_ahead(target):
    """A CPU asks for the next point's, and a GPU's team for its own."""
    *_, rows, _ = stages_of("standardized", target)[0].versions
    [request] = ir.find(ir.Prefetch, *rows.body.statements)
    assert request.buffer.name == "x"
    assert request.index is (rows.indices[-1] if target is Target.SIMD else None)


@pytest.mark.parametrize("total", [1e-44, 1e-39, 3.0, 3e38, 0.0, math.inf])
def test_a_reciprocal_stays_in_range(tmp_path, total):
    body = (
        "total = sum(x[b, n] for n in range(N));"
        "for n in grid(N): result[b, n] = expm1(min(x[b, n], 80)) / total"
    )
    program, plan, _ = plan_of(tmp_path, body)
    [stage, *_] = plan.launches[Target.SIMD].stages
    [row] = (loop for loop in ir.find(ir.For, stage) if loop.is_grid)
    assert not calls(row.body, "/")
    given = [
        Array.of(
            (1, 2), [ir.constant(total, row.body.statements[0].var.type).value, 0.0]
        )
    ]
    found = PlanMachine(plan, given, random.Random(0)).run()["result"].flat()
    expected = meaning(program, given)["result"].flat()
    assert found == pytest.approx(expected, rel=3e-7, abs=0, nan_ok=True)


def test_an_exact_quotient_stays_a_division(tmp_path):
    body = (
        "total = sum(x[b, n] for n in range(N));"
        "for n in grid(N): result[b, n] = x[b, n] / total"
    )
    [stage, *_] = plan_of(tmp_path, body)[1].launches[Target.SIMD].stages
    [row] = (loop for loop in ir.find(ir.For, stage) if loop.is_grid)
    assert calls(row.body, "/")
