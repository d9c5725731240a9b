"""Nests are cut into chunks, and shared by teams, without changing what they mean."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch

from opforge import ir
from opforge.compiled import ShapedOp
from opforge.ir.builtins import Target
from opforge.ir.interpreter import CheckFailed
from opforge.spec.dtypes import DType
from support import nest_cases as cases
from support.gradients import assert_differentiates, derived_ops, residuals
from support.kernels import FAILED, as_arrays, assert_agrees, kernel_op, planned
from support.passes import verified
from support.plan_machine import PlanMachine
from support.projects import FIXTURES, ops_of

NAMES = list(ops_of("nests"))


@cache
def checked_ops():
    found = (op for op in verified(FIXTURES / "nests") if isinstance(op, ShapedOp))
    return {op.kernel.op.schema.name: op for op in found}


def plan_of(name):
    [plan] = checked_ops()[name].plans.values()
    return plan


def stages_of(name, target=Target.CUDA):
    return plan_of(name).launches[target].stages


def barriers(stage):
    bodies = (version.body.statements for version in stage.versions)
    return [each for body in bodies for each in ir.find(ir.Barrier, *body)]


def test_random_nests_keep_their_meaning(tmp_path):
    computed = with_barriers = with_chunks = 0
    for seed in range(16):
        program, plan, _ = planned(tmp_path / str(seed), cases.random_kernel(seed))
        stages, draw = plan.launches[Target.CUDA].stages, random.Random(seed)
        with_barriers += any(map(barriers, stages))
        with_chunks += any(stage.schedule.is_split for stage in stages)
        for _ in range(4):
            outcome = assert_agrees(program, plan, cases.random_arguments(draw), draw)
            computed += outcome not in (None, FAILED)
    assert computed >= 55 and with_barriers >= 5 and with_chunks >= 8


@pytest.mark.parametrize("name", NAMES)
def test_every_plan_gives_torchs_values(name):
    given, draw = cases.arguments(name, 4), random.Random(0)
    expected = getattr(cases, name)(*given).flatten().tolist()
    [(program, plan)] = checked_ops()[name].plans.items()
    for _ in range(3):
        found = assert_agrees(program, plan, as_arrays(given), draw)["result"]
        assert found.flat() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "name", ["group_norm", "instance_norm", "depthwise", "align", "chain"]
)
def test_every_plan_gives_torchs_gradients(name):
    given, draw = cases.arguments(name, 3), random.Random(0)
    is_float = [torch.is_tensor(x) and x.is_floating_point() for x in given]
    inputs = [x.requires_grad_() for x, one in zip(given, is_float, strict=True) if one]
    result = getattr(cases, name)(*given)
    seed, flags = torch.randn_like(result), [True] * len(inputs) * (len(inputs) > 1)
    expected = torch.autograd.grad(result, inputs, seed)
    backward = checked_ops()[f"_{name}_derived_backward"]
    [(program, plan)] = backward.plans.items()
    arrays = as_arrays([*given, seed, *flags])
    if forward := backward.kernel.forward:
        # The interpreter's floats are doubles.
        wide = (replace(v, types={"T": DType.f64}) for v in forward.variants)
        arrays += residuals(replace(forward, variants=tuple(wide)), arrays)
    for _ in range(3):
        found = assert_agrees(program, plan, arrays, draw, steps=40_000).values()
        assert sorted(x for array in found for x in array.flat()) == pytest.approx(
            sorted(x for each in expected for x in each.flatten().tolist()), abs=1e-4
        )


@pytest.mark.parametrize("name", ["align", "chain"])
def test_the_machine_catches_a_missing_barrier(name):
    def without_barriers(version):
        return replace(
            version, body=ir.Block(ir.without(ir.Barrier, *version.body.statements))
        )

    plan, given = plan_of(name), as_arrays(cases.arguments(name, 5))
    launches = plan.launches[Target.CUDA]
    host = ir.map_versions(launches.host, without_barriers, tuple(ir.VersionKind))
    broken = replace(plan, launches={Target.CUDA: replace(launches, host=host)})
    with pytest.raises(AssertionError, match="lacks a barrier"):
        for seed in range(8):
            PlanMachine(broken, given, random.Random(seed), Target.CUDA).run()


@pytest.mark.parametrize("name", ["align", "chain"])
def test_a_fault_ends_a_loop_whose_length_is_bad_data(name):
    given = cases.arguments(name, 3)
    given[-1][1] = 2**60
    for seed in range(4):
        machine = PlanMachine(
            plan_of(name), as_arrays(given), random.Random(seed), Target.CUDA
        )
        with pytest.raises(CheckFailed, match="out of range"):
            machine.run()


@pytest.mark.parametrize("name", ["align", "chain"])
def test_the_backward_of_a_lattice_keeps_its_batch_and_its_rows(name):
    stages = [s for s in stages_of(f"_{name}_derived_backward") if barriers(s)]
    assert stages and all(len(stage.indices) == 1 for stage in stages)


@pytest.mark.parametrize(
    ("left", "right", "is_shared"),
    [
        ("max(j - 1, 0)", "min(j + 1, W - 1)", True),
        ("(j - 1) % W", "(j + 1) % W", True),
        ("max(j - 2, 0)", "j", False),
    ],
)
def test_a_border_keeps_the_backward_parallel(tmp_path, left, right, is_shared):
    body = f"""\
x: T[B, H, W]
result: T[B, H, W] = 1
for b in grid(B):
    for i in range(1, H):
        for j in grid(W):
            near = result[b, i - 1, {left}] * result[b, i - 1, {right}]
            result[b, i, j] = sin(near + result[b, i - 1, j]) * x[b, i, j]
"""
    text = kernel_op(body, "f(Tensor x) -> Tensor", "{T: f64}", "grad_order: 1")
    ops = derived_ops(tmp_path, text)
    [plan] = ops.backward.plans.values()
    assert any(map(barriers, plan.launches[Target.CUDA].stages)) == is_shared
    for width in 1, 2, 5:
        given = as_arrays([torch.randn(2, 3, width)])
        assert_differentiates(ops, given, random.Random(width))


def test_the_backward_of_a_strided_window_needs_no_table():
    for launches in plan_of("_depthwise_derived_backward").launches.values():
        assert any("sums the taps" in each.choice for each in launches.remarks)


def test_the_weights_of_an_unrolled_stencil_share_one_nest(tmp_path):
    body = """\
x: T[C, H, W]
w: T[C, 2, 2]
result: T[C, H - 1, W - 1]
for c, i, j in grid(C, H - 1, W - 1):
    result[c, i, j] = sum(
        w[c, u, v] * x[c, i + u, j + v] for u in range(2) for v in range(2)
    )
"""
    schema = "f(Tensor x, Tensor w) -> Tensor"
    ops = derived_ops(tmp_path, kernel_op(body, schema, "{T: f64}", "grad_order: 1"))
    [plan] = ops.backward.plans.values()
    loops = ir.find(ir.For, *plan.launches[Target.CUDA].stages)
    assert {len(loop.combine) for loop in loops if loop.combine} == {4}
    given = as_arrays([torch.randn(2, 3, 4), torch.randn(2, 2, 2)])
    assert_differentiates(ops, given, random.Random(0))


def test_an_unrolled_window_is_gathered_over_its_taps(tmp_path):
    body = """\
x: T[H, W]
w: T[2, 3]
result: T[2, 3]
for i, j in grid(2, 3):
    top, left = i * step - pad, j * step - pad
    result[i, j] = sum(
        w[u, v] * x[top + u, left + v] for u in range(2) for v in range(3)
        if 0 <= top + u < H and 0 <= left + v < W
    )
"""
    schema = "f(Tensor x, Tensor w, int step, int pad) -> Tensor"
    ops = derived_ops(tmp_path, kernel_op(body, schema, "{T: f64}", "grad_order: 1"))
    [plan] = ops.backward.plans.values()
    for launches in plan.launches.values():
        assert any("sums the taps" in each.choice for each in launches.remarks)
    for step, pad in (1, 1), (2, 0), (3, 2), (0, 0), (-1, -2):
        given = [*as_arrays([torch.randn(3, 4), torch.randn(2, 3)]), step, pad]
        assert_differentiates(ops, given, random.Random(step))


def test_the_index_that_spans_an_axis_does_not_count_its_taps(tmp_path):
    body = """\
x: T[H, W]
result: T[D, D, H, W]
for u, v, i, j in grid(D, D, H, W):
    y, z = i + u - 1, j + v - 1
    result[u, v, i, j] = sin(x[y, z]) if 0 <= y < H and 0 <= z < W else 0
"""
    schema = "f(Tensor x, int D) -> Tensor"
    ops = derived_ops(tmp_path, kernel_op(body, schema, "{T: f64}", "grad_order: 1"))
    [plan] = ops.backward.plans.values()
    axes = {i.name for s in plan.launches[Target.CUDA].stages for i in s.indices}
    assert {"i_place", "j_place"} <= axes
    given = [*as_arrays([torch.randn(2, 3)]), 3]
    assert_differentiates(ops, given, random.Random(0))


def test_a_guard_still_keeps_a_window_in_range(tmp_path):
    body = """\
x: T[C, N]
result: T[C - 1, 2 * N + 1] = 0
for c, i, u in grid(C, N, 3):
    if c < C - 1:
        result[c, 2 * i + u] += x[c, i]
"""
    program, plan, _ = planned(tmp_path, kernel_op(body, "f(Tensor x) -> Tensor"))
    given = as_arrays([torch.tensor([[1, 2], [3, 4]])])
    found = assert_agrees(program, plan, given, random.Random(0))
    assert found["result"].flat() == [1, 1, 3, 2, 2]


def test_a_group_norm_has_no_check_and_no_fallback():
    for name in "group_norm", "_group_norm_derived_backward":
        host = plan_of(name).launches[Target.CUDA].host.statements
        assert not ir.contains(ir.Check | ir.Invert, *host)


def test_a_gain_is_summed_without_a_pass_of_its_own():
    def reads_images(stage):
        return any(load.buffer.name == "x" for load in ir.find(ir.Load, stage))

    assert sum(map(reads_images, stages_of("_instance_norm_derived_backward"))) == 1


def test_one_strided_operand_does_not_cost_a_lattice_its_cpu_rows(tmp_path):
    """The backward's rows run along `p`, down a column of `move`."""
    ops = derived_ops(tmp_path, ops_of("nests")["chain"])
    [plan] = ops.backward.plans.values()
    schedules = (stage.schedule for stage in plan.launches[Target.SIMD].stages)
    [stride] = (each.row_stride for each in schedules if each.has_barriers)
    reads = (e for e in ir.subexpressions(stride) if isinstance(e, ir.Read))
    assert "move_stride" in {read.name for read in reads}
    assert stride.builtin.name == "min"
