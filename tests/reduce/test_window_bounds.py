"""Sums into windows that slide take linear time, however the windows are written."""

import random

import pytest

from opforge import ir
from opforge.ir.builtins import Target
from opforge.ir.kernel_interpreter import Array
from support.kernels import (
    DECLARATIONS,
    FAILED,
    assert_agrees,
    kernel_op,
    meaning,
    planned,
    random_arguments,
)
from support.plan_machine import PlanMachine

# The loops, and the element. A semicolon ends a line.
WINDOWS = [
    ("for i in grid(N):;for t in range(max(i - k, 0), min(i + n, M)):", "t"),
    ("for i in grid(N):;for t in range(i * M // N, -(-(i + 1) * M // N)):", "t"),
    ("for i in grid(N):;for t in range(min(i + 1, k)):", "i - t"),
    (
        "for i in grid(N):;for t in range(max(-i * n, 0), min(k, M - i * n)):",
        "i * n + t",
    ),
    ("for i in grid(N):;for t in range(i // 2, i // 2 + k):", "2 * t - 1"),
    ("for i in grid(N):;for t in range(i * 7 % N, i * 7 % N + k):", "M - 1 - t"),
    ("for _ in grid(2):;for i in range(1, N):;for t in range(i - 1, i + k):", "t"),
    ("for t, i in grid(k, (M - k) // n + 1):", "i * n + t"),
    ("for i, t in grid((M - k) // n + 1, k):", "i * n + t"),
    ("for t in grid(k):;for i in range(M - k):", "i + t"),
]


def windowed(folder, loops, element, is_guarded=True):
    lines = loops.split(";") + [f"if 0 <= {element} < M:"] * is_guarded
    lines.append(f"result[{element}] += self[i % N] * (t + 1)")
    body = "\n".join("  " * depth + line for depth, line in enumerate(lines))
    return planned(folder, kernel_op(f"{DECLARATIONS}result: T[M] = 0\n{body}"))[:2]


@pytest.mark.parametrize("is_guarded", [True, False])
@pytest.mark.parametrize(("loops", "element"), WINDOWS)
def test_each_term_is_added_once(tmp_path, loops, element, is_guarded):
    program, plan = windowed(tmp_path, loops, element, is_guarded)
    draw = random.Random(0)
    calls = [[*random_arguments(draw)[:-1], draw.randint(-1, 4)] for _ in range(40)]
    outcomes = [assert_agrees(program, plan, call, draw) for call in calls]
    assert any(outcome not in (None, FAILED) for outcome in outcomes)


@pytest.mark.parametrize("target", [Target.SIMD, Target.CUDA])
@pytest.mark.parametrize(("loops", "element"), WINDOWS[:5] + WINDOWS[6:])
def test_the_work_is_linear(tmp_path, loops, element, target):
    program, plan = windowed(tmp_path, loops, element)
    size = 300
    x = Array.of([size], range(size))
    arguments = [x, x, Array((size, size)), 2, 3]
    # Trying every window would take size * size / 2 steps or more.
    machine = PlanMachine(plan, arguments, random.Random(0), target, steps=100 * size)
    assert machine.run() == meaning(program, arguments, 100 * size)


@pytest.mark.parametrize(("loops", "element"), WINDOWS)
def test_a_gpu_gathers_the_terms(tmp_path, loops, element):
    host = windowed(tmp_path, loops, element)[1].launches[Target.CUDA].host
    stores = [s for s in ir.walk(host) if isinstance(s, ir.Store)]
    assert not any(s.collides or "peaks" in s.buffer.name for s in stores)
