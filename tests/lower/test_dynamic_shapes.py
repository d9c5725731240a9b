"""A plan whose sizes depend on data keeps its program's meaning."""

import random

import pytest

from opforge import ir
from opforge.ir.builtins import Target
from support.diagnostics import diagnostics
from support.kernels import (
    DECLARATIONS,
    assert_agrees,
    kernel_op,
    planned,
    printed,
    random_arguments,
)

TOP = "top = max((self[i] for i in range(N)), default=-1);"
# A semicolon ends a line.
BODIES = {
    "bins": TOP
    + "result: T[max(top + 1, n)] = 0;for i in grid(N):;  result[self[i]] += 1",
    "filled": TOP + "result: T[2 * top];for i in grid(top):;"
    "  result[i] = i;  result[top + i] = -i",
    "two lengths": "a, b = self[0], y[0];check(a <= b + n, 'no');result: T[a + 1, b];"
    "for i, j in grid(a + 1, b):;  result[i, j] = i - j + a",
    "one after another": TOP + "t: T[top + 1] = 0;for i in grid(N):;  t[self[i]] += 1;"
    "used = sum(1 for i in range(top + 1) if t[i] > 0);result: T[used] = top",
    "only a temporary": TOP + "result: T[N] = self;t: T[top + 1] = 0;"
    "for i in grid(N):;  t[self[i]] += i;for i in grid(N):;  result[i] += t[self[i]]",
    "a check in a grid": TOP + "result: T[top + 1] = 1;for i in grid(M):;"
    "  check(top != k, 'no');  result[top] += y[i]",
    "a check in a branch": TOP
    + "result: T[top + 1] = 1;if top >= -1:;  check(k > 0, 'no')",
    "a chosen length": "length = self[0] if n > 0 else M;result: T[length] = k",
    "launches in a loop": TOP + "result: T[top + 1] = 0;for s in range(top):;"
    "  for i in grid(top + 1):;    result[i] += s * i",
}


def ops_of(body, extra=""):
    return kernel_op(DECLARATIONS + body.replace(";", "\n"), extra=extra)


@pytest.mark.parametrize("name", BODIES)
def test_a_plan_keeps_its_meaning(tmp_path, name):
    extra = "autogen: [inplace]" if name == "only a temporary" else ""
    program, plan, op = planned(tmp_path, ops_of(BODIES[name], extra))
    assert all(printed(plan, op))
    draw = random.Random(0)
    found = [
        assert_agrees(program, plan, random_arguments(draw), draw) for _ in range(50)
    ]
    assert any(isinstance(each, dict) for each in found)


def test_the_host_waits_once_and_bounds_a_grid_by_what_it_fetched(tmp_path):
    _, plan, _ = planned(tmp_path, ops_of(BODIES["filled"]))
    host = plan.launches[Target.SIMD].host
    assert sum(isinstance(s, ir.Load) for s in host.statements) == 1
    assert len([s for s in ir.walk(host) if isinstance(s, ir.Stage)][-1].extents) == 1


def test_a_result_of_such_a_size_cannot_be_written_in_place(tmp_path):
    ops = ops_of(BODIES["bins"], "autogen: [inplace]")
    [(_, _, underlined, message)] = diagnostics(tmp_path, ops)
    assert underlined == "result"
    assert "no in-place form" in message
