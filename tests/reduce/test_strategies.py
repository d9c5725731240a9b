"""Each schedule of a colliding accumulation is right, and is chosen when due."""

import random
import re

import pytest

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.ir.builtins import Target
from opforge.ir.kernel_interpreter import Array
from support.kernels import (
    FAILED,
    as_arrays,
    assert_agrees,
    kernel_op,
    planned,
    printed,
    random_arguments,
)
from support.projects import ops_of
from support.scatter_cases import CASES, SPREADS, TYPED, case
from support.scatter_kernels import random_scatter

OPS = ops_of("scatters")


def plan_of(folder, name, dtype="float32"):
    op, arguments, _ = case(name, dtype, (3, 4, 2), "even")
    return planned(folder, OPS[op], arguments)[:2]


@pytest.mark.parametrize(("name", "dtype"), TYPED)
def test_a_plan_gives_the_sequential_values(tmp_path, name, dtype):
    (program, plan), draw = plan_of(tmp_path, name, dtype), random.Random(0)
    for sizes in [(3, 70, 2), (9, 5, 3), (2, 0, 1), (2, 3, 0), (2, 2, 70)]:
        for spread in draw.sample(SPREADS, 2):
            arguments = as_arrays(case(name, dtype, sizes, spread)[1])
            assert assert_agrees(program, plan, arguments, draw) not in (None, FAILED)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_scatter_keeps_its_meaning(tmp_path, seed):
    program, plan, op = planned(tmp_path, random_scatter(seed))
    assert all(printed(plan, op))
    draw = random.Random(seed)
    for _ in range(8):
        assert_agrees(program, plan, random_arguments(draw), draw)


@pytest.mark.parametrize("seed", range(3))
def test_a_run_may_span_two_levels_of_blocks(tmp_path, seed):
    program, plan = plan_of(tmp_path, "cells")
    arguments = as_arrays(case("cells", "float32", (2, 2400, 1), "skewed")[1])
    assert assert_agrees(program, plan, arguments, random.Random(seed), steps=10**5)


@pytest.mark.parametrize("name", CASES)
def test_a_plan_fails_when_the_program_does(tmp_path, name):
    (program, plan), draw = plan_of(
        tmp_path, name, CASES[name][1].split()[0]
    ), random.Random(0)
    outcomes = []
    for _ in range(8):
        given = case(name, CASES[name][1].split()[0], (3, 6, 2), "even")[1]
        arguments = as_arrays(given)
        for tensor, array in zip(given, arguments, strict=True):
            if "int" in str(getattr(tensor, "dtype", "")) and draw.random() < 0.7:
                array.elements[draw.choice(list(array.elements))] = draw.choice(
                    [-2, 3, 7]
                )
        outcomes.append(assert_agrees(program, plan, arguments, draw))
    assert (FAILED in outcomes) == (name != "strokes")


@pytest.mark.parametrize(
    ("name", "dtype", "sorts", "clears", "is_widened", "can_vary"),
    [
        ("rows", "bfloat16", 1, 2, False, False),
        ("rows", "int64", 0, 0, False, False),
        ("quick_rows", "bfloat16", 1, 0, True, True),
        ("extremes", "float16", 0, 0, True, False),
        ("product", "float32", 1, 0, False, False),
        ("edges", "float32", 2, 0, True, False),
        ("bags", "float32", 1, 0, False, False),
        ("strokes", "bfloat16", 0, 2, False, False),
        ("strokes", "float64", 0, 3, False, False),
    ],
)
def test_the_schedule_on_a_gpu(
    tmp_path, name, dtype, sorts, clears, is_widened, can_vary
):
    launches = plan_of(tmp_path, name, dtype)[1].launches
    gpu = launches[Target.CUDA]
    called = [s.name for s in ir.walk(gpu.host) if isinstance(s, ir.Routine)]
    assert (called.count("sort_runs"), called.count("clear")) == (sorts, clears)
    assert not any(s.collides and not s.is_atomic for s in stores(*gpu.host.statements))
    assert any(b.name != "spread" for b in gpu.widened) == is_widened
    assert (gpu.can_vary, launches[Target.SIMD].can_vary) == (can_vary, False)


def test_only_the_cpu_checks_before_it_writes_in_place(tmp_path):
    launches = plan_of(tmp_path, "rows")[1].launches
    assert not launches[Target.SIMD].can_fail
    assert launches[Target.CUDA].can_fail


def test_a_cpu_thread_fetches_its_own_rows_and_their_terms_ahead(tmp_path):
    op, arguments, _ = case("rows", "float32", (3, 4, 2), "even")
    _, plan, op = planned(tmp_path, OPS[op], arguments)
    _, cpu, cuda = printed(plan, op)
    assert "of::if_own(of::later(index, e), index_value," in cpu
    assert re.findall(r"of::load\((\w+),[^;]*of::cursor\((\w+)\)", cpu) == [
        ("source", "e")
    ]
    assert "of::cursor" not in cuda


SPLAT = """
x: T[C, E]
at: T[E]
result: T[C, 4] = 0
for c, e in grid(C, E):
    for k in range(i64(at[e])):
        result[c, i64(at[e] - k)] += x[c, e]
"""


@pytest.mark.parametrize("seed", range(4))
def test_fixed_point_tables_have_the_channels_last(tmp_path, seed):
    text = kernel_op(SPLAT, "f(Tensor x, Tensor at) -> Tensor", "{T: f64}")
    program, plan, _ = planned(tmp_path, text)
    written = stores(*plan.launches[Target.CUDA].host.statements)
    assert {s.subscripts[-1].name for s in written if s.is_atomic} == {"c"}
    x = Array.of([2, 3], [1.0, -2.0, 0.5, 8.0, 0.25, 3.0])
    arguments = [x, Array.of([3], [3.5, 2.0, 1.25])]
    outcome = assert_agrees(program, plan, arguments, random.Random(seed))
    assert outcome not in (None, FAILED)
