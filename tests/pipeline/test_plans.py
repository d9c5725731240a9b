"""What a plan proves, what it checks, and which stages it makes."""

import random

import pytest

from opforge import ir
from opforge.ir import kernel_interpreter
from opforge.ir.builtins import Target
from opforge.ir.kernel_interpreter import Array
from opforge.ir.verifier import verify
from opforge.spec.diagnostics import UserError
from support.kernels import DECLARATIONS, FAILED, assert_agrees, kernel_op, planned

# A semicolon ends a line.
EACH = "result: T[N];for i in grid(N):;  "
ADDING = "result: T[N] = 0;for i, j in grid(N, M):;  "


def lowered(folder, body, extra=""):
    return planned(
        folder, kernel_op(DECLARATIONS + body.replace(";", "\n"), extra=extra)
    )


def plan_of(folder, body, extra=""):
    return lowered(folder, body, extra)[1]


def found(plan, kind):
    return [s for s in ir.walk(plan.launches[Target.SIMD].host) if isinstance(s, kind)]


@pytest.mark.parametrize(
    ("value", "is_checked"),
    [
        ("self[N - 1 - i]", False),
        ("self[(i + k) % N]", False),
        ("self[min(max(i * k, 0), N - 1)]", False),
        ("self[i - 1] if i > 0 else 0", False),
        ("y[self[i]] if 0 <= self[i] < M else 0", False),
        ("sum(m[i, j] for j in range(M))", False),
        ("self[i + 1]", True),
        ("y[i]", True),
        ("y[self[i]]", True),
        ("self[i + k] if k >= 0 and i + k < N else 0", True),
    ],
)
def test_only_a_subscript_that_may_stray_is_checked(tmp_path, value, is_checked):
    plan = plan_of(tmp_path, f"{EACH}result[i] = {value}")
    assert bool(found(plan, ir.Check)) == is_checked


@pytest.mark.parametrize(
    "body",
    [
        "result: T[N];for i in grid(N - 1):;  result[i] = 1",
        "result: T[N];for i in grid(N // 2):;  result[2 * i] = result[2 * i + 1] = 1",
        EACH + "if n > 0:;    result[i] = 1;  elif k > 0:;    result[i] = 2",
        EACH + "if i != 1:;    result[i] = 1",
        "result: T[N];for i in range(N):;  if self[i]:;    break;  result[i] = 1",
    ],
)
def test_a_gap_is_refused(tmp_path, body):
    with pytest.raises(UserError, match="cannot show that every element"):
        plan_of(tmp_path, body)


@pytest.mark.parametrize(
    "store",
    [
        "result[i + j] = i",
        "result[i * n + j] = i",
        "result[i % 2 + j * 2] = i",
        "if j <= i + 1:;    result[i * M + j] = 1;    result[j * M + i] = 2",
    ],
)
def test_a_race_is_refused(tmp_path, store):
    with pytest.raises(UserError, match="is a race"):
        plan_of(tmp_path, ADDING + store)


def test_two_negative_extents_leave_no_cell_without_a_value(tmp_path):
    body = "result: T[n * k];for i, j in grid(n, k):;  result[i * k + j] = 1"
    for launches in plan_of(tmp_path, body).launches.values():
        assert launches.routines == {"fill"}


@pytest.mark.parametrize(
    ("at", "inversions", "is_ordered"),
    [
        ("i + j", 0, False),
        ("j * 2 // 3", 1, False),
        ("i * j // 3", 0, True),
        ("m[i, j]", 0, True),
    ],
)
def test_on_the_cpu_colliding_sums_are_solved_tabulated_or_ordered(
    tmp_path, at, inversions, is_ordered
):
    plan = plan_of(tmp_path, f"{ADDING}result[{at}] += m[i, j]")
    in_stages = [s for stage in found(plan, ir.Stage) for s in ir.walk(stage.body)]
    orders = {s.order for s in in_stages if isinstance(s, ir.For)}
    assert len(found(plan, ir.Invert)) == inversions
    assert (ir.Order.SEQUENTIAL in orders) == is_ordered


@pytest.mark.parametrize(("at", "tables"), [("j * N // M", 1), ("j", 0)])
def test_only_a_costly_subscript_is_tabulated(tmp_path, at, tables):
    body = f"result: T[N, M];for i, j in grid(N, M):;  result[i, j] = m[i, {at}]"
    assert len(found(plan_of(tmp_path, body), ir.Allocate)) == tables


@pytest.mark.parametrize(
    ("value", "is_direct"),
    [
        ("self[i] + y[0]", True),
        ("self[N - 1 - i]", False),
        ("self[i] - self[0]", False),
    ],
)
def test_in_place_is_direct_unless_points_read_each_other(tmp_path, value, is_direct):
    plan = plan_of(tmp_path, f"{EACH}result[i] = {value}", "autogen: [inplace]")
    assert {each.can_overwrite for each in plan.launches.values()} == {is_direct}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("result: T[()] = 0;for i in grid(N):;  result[()] -= u8(self[i])", [-3]),
        ("result: bool[()] = False;for i in grid(N):;  result[()] |= i > 0", [True]),
        ("result: bool[()] = True;for i in grid(N):;  result[()] &= i > 0", [False]),
        ("result: bool[()] = all(y[j] > 0 for j in range(M))", [True]),
        ("result: bool[()] = any(self[i] > 1 for i in range(N))", [True]),
    ],
)
def test_accumulations_mean_what_they_do_in_python(tmp_path, body, expected):
    program, plan, _ = lowered(tmp_path, body)
    arguments = [Array.of([2], [1, 2]), Array((0,)), Array((2, 0)), 0, 0]
    assert kernel_interpreter.run(program, arguments)["result"].flat() == expected
    assert_agrees(program, plan, arguments, random.Random(0))


def test_a_loop_of_checks_waits_for_the_value_that_they_read(tmp_path):
    body = (
        "result: T[N] = 0;limit = self[0];for _ in range(2):;  for i in grid(N):;"
        "    check(self[i] <= limit, 'no')"
    )
    program, plan, _ = lowered(tmp_path, body)
    for given, fails in (([2, 1], False), ([1, 2], True)):
        arguments = [Array.of([2], given), Array((0,)), Array((2, 0)), 0, 0]
        outcome = assert_agrees(program, plan, arguments, random.Random(0))
        assert (outcome == FAILED) == fails


def test_a_check_ahead_of_an_empty_grid_is_still_made(tmp_path):
    body = (
        "result: T[N, M];for i in grid(N):;  check(self[i] > 0, 'no');"
        "  for j in grid(M):;    result[i, j] = 1"
    )
    program, plan, _ = lowered(tmp_path, body)
    arguments = [Array.of([2], [1, 0]), Array((0,)), Array((2, 0)), 0, 0]
    assert assert_agrees(program, plan, arguments, random.Random(0)) == FAILED


def test_a_table_for_too_many_passes_is_never_read(tmp_path):
    body = (
        "result: T[N] = 0;for i in grid(N):;  for j in range(n, M):;"
        "    result[i] = y[j * j % M] // self[i]"
    )
    program, plan, _ = lowered(tmp_path, body)
    arguments = [Array.of([1], [0]), Array.of([1], [1]), Array((1, 1)), -(2**63), 0]
    assert assert_agrees(program, plan, arguments, random.Random(0)) == FAILED


def test_hoisted_checks_may_have_a_loop_of_varying_length(tmp_path):
    body = f"{EACH}result[i] = sum(y[m[j, 0]] for j in range(i))"
    program, plan, _ = lowered(tmp_path, body, "autogen: [inplace]")
    verify(plan.launches[Target.SIMD].host, program.buffers)
