"""How kernels that write to their arguments are planned, and what they refuse."""

import random
import re

import pytest

from opforge import ir
from opforge.ir.builtins import Target
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array
from opforge.spec.diagnostics import UserError
from support.diagnostics import diagnostics
from support.kernels import (
    DECLARATIONS,
    FAILED,
    assert_agrees,
    kernel_op,
    planned,
    printed,
    random_arguments,
)
from support.plan_machine import PlanMachine
from support.written_kernels import random_kernel

SCHEMA = "f(Tensor(a!) self, Tensor y, Tensor(b!) m, int n, int k) -> ()"
ROWS = "for i in grid(N):;  "


def plan_of(folder, body):
    """A semicolon ends a line."""
    return planned(folder, kernel_op(DECLARATIONS + body.replace(";", "\n"), SCHEMA))[1]


def after_failure(plan, arguments, draw, target):
    machine = PlanMachine(plan, arguments, draw, target)
    with pytest.raises(CheckFailed):
        machine.run()
    return machine._arguments


def test_random_kernels_keep_their_meaning_and_lose_nothing(tmp_path):
    computed = kept = 0
    for seed in (seed for seed in range(60) if len(random_kernel(seed)) < 500):
        try:
            program, plan, op = planned(tmp_path / str(seed), random_kernel(seed))
        except UserError as error:
            assert re.match(r"ops.yaml:\d+:\d+: error: points", str(error))
            continue
        assert all(printed(plan, op))
        draw = random.Random(seed)
        for arguments in (random_arguments(draw) for _ in range(5)):
            outcome = assert_agrees(program, plan, arguments, draw)
            computed += outcome not in (None, FAILED)
            if outcome == FAILED and plan.launches[Target.SIMD].can_overwrite:
                assert after_failure(plan, arguments, draw, Target.SIMD) == arguments
                kept += 1
    assert computed >= 40 and kept >= 10


@pytest.mark.parametrize(
    ("body", "on_cpu", "on_cuda"),
    [
        (ROWS + "self[i] = y[i]", True, True),
        (ROWS + "m[i, self[i]] = k;  self[i] += 1", True, True),
        (
            "check(max(y[j] for j in range(M)) < k, 'no');" + ROWS + "self[i] = 1",
            True,
            False,
        ),
        (ROWS + "self[i] = sum(y[m[i, j]] for j in range(M))", True, False),
        (ROWS + "self[i] += 1;" + ROWS + "m[i, self[i]] = k", False, True),
        (ROWS + "for t in range(k):;    self[i] = y[self[i]]", False, False),
    ],
)
def test_arguments_are_copied_only_if_bad_data_could_change_them(
    tmp_path, body, on_cpu, on_cuda
):
    launches = plan_of(tmp_path, body).launches
    assert launches[Target.SIMD].can_overwrite == on_cpu
    assert launches[Target.CUDA].can_overwrite == on_cuda
    stages = launches[Target.CUDA].stages
    assert on_cuda or any(stage.launch.raises_alarm for stage in stages)


def test_a_faulty_point_on_a_gpu_leaves_its_element_alone(tmp_path):
    ops = kernel_op(
        "x: T[N]\nids: i64[N]\nt: T[M]\nfor i in grid(N):\n  x[i] = t[ids[i]]",
        "f(Tensor! x, Tensor ids, Tensor t) -> ()",
        "{T: f32}",
    )
    arguments = [Array.of([len(a)], a) for a in ([1.0, 2.0, 3.0], [0, 5, 0], [9.0])]
    for seed in range(4):
        plan, draw = planned(tmp_path, ops)[1], random.Random(seed)
        assert after_failure(plan, arguments, draw, Target.CUDA)[0].flat() == [9, 2, 9]


@pytest.mark.parametrize(
    ("way", "expected"), [("=", [7, 1, 8, 1]), ("+=", [13, 1, 9, 1])]
)
def test_a_gpu_scatters_only_the_sound_terms(tmp_path, way, expected):
    ops = kernel_op(
        "x: T[S]\nids: i64[N]\nt: T[N]\n" f"for i in grid(N):\n  x[ids[i]] {way} t[i]",
        "f(Tensor! x, Tensor ids, Tensor t) -> ()",
        "{T: f32}",
    )
    given = [1.0] * 4, [0, 9, 0, 2], [5.0, 6.0, 7.0, 8.0]
    arguments, plan = [Array.of([4], a) for a in given], planned(tmp_path, ops)[1]
    assert all(launches.can_overwrite for launches in plan.launches.values())
    for draw in map(random.Random, range(12)):
        assert after_failure(plan, arguments, draw, Target.CUDA)[0].flat() == expected


@pytest.mark.parametrize(
    ("read", "waits"),
    [("m[i, j]", False), ("m[i, M - 1 - j]", True), ("m[i, j] + m[i, 0]", True)],
)
def test_a_shared_row_has_a_barrier_unless_each_thread_keeps_to_its_elements(
    tmp_path, read, waits
):
    total = f"s = sum({read} for j in range(M));  "
    plan = plan_of(tmp_path, ROWS + total + "for j in grid(M):;    m[i, j] += s")
    versions = plan.launches[Target.CUDA].stages[-1].versions
    shared = [v for v in versions if v.kind is ir.VersionKind.ROWS]
    assert {ir.contains(ir.Barrier, *v.body.statements) for v in shared} == {waits}


@pytest.mark.parametrize(
    ("func", "extra", "underlined", "message"),
    [
        ("f(Tensor(a!) x) -> Tensor(b!)", "", "Tensor(b!)", "a mark of their own"),
        ("f(Tensor! x) -> Tensor!", "", "Tensor!", "a mark of their own"),
        ("f(Tensor(a!)? x) -> Tensor(a!)", "", "Tensor(a!)", "a plain Tensor"),
        ("f(Tensor(a!)[] x) -> ()", "", "Tensor(a!)[] x", "no lists"),
        ("f(Tensor x) -> ()", "", "f", "returns or writes"),
        ("f(Tensor! x) -> ()", "autogen: [out]", "out", "does not apply"),
        ("f(Tensor! x) -> ()", "grad_order: 1", "1", "no derivative"),
    ],
)
def test_a_misuse_is_located(tmp_path, func, extra, underlined, message):
    ops = kernel_op("x: T[()]\nx[()] = 1", func, extra=extra)
    [(_, _, text, found)] = diagnostics(tmp_path, ops)
    assert text == underlined and message in found
