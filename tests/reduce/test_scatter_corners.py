"""Scatters and gathers keep their errors and their bits in the corners of a plan."""

import random

import pytest

from opforge import ir
from opforge.ir import intrinsics
from opforge.ir.builtins import Target
from opforge.ir.kernel_interpreter import Array
from support.kernels import FAILED, assert_agrees, kernel_op, planned

# Each draw takes its own strategy and version of a stage.
DRAWS = 12


def counting(*shape):
    return Array.of(shape, map(float, range(Array(shape).size)))


def kernel(folder, func, body):
    program, plan, _ = planned(folder, kernel_op(body, func, "{T: f32}"))
    return program, plan


def outcome(program, plan, *arguments):
    """What the meaning gives, and the plan in every draw."""
    for seed in range(DRAWS):
        found = assert_agrees(program, plan, list(arguments), random.Random(seed))
    assert found is not None
    return found


def chooses(plan, target, words):
    return any(words in each.choice for each in plan.launches[target].remarks)


def test_a_tabulated_subscript_into_an_empty_axis_is_an_error(tmp_path):
    body = """
        x: T[C, I]
        result: T[C, n]
        for c, j in grid(C, n):
            result[c, j] = x[c, i64(j * 0.4)]
    """
    program, plan = kernel(tmp_path, "f(Tensor x, int n) -> Tensor", body)
    assert chooses(plan, Target.CUDA, "in tables along j")
    assert outcome(program, plan, counting(1, 0), 7) == FAILED
    assert outcome(program, plan, counting(1, 0), 0) != FAILED
    assert outcome(program, plan, counting(0, 0), 7) != FAILED


def test_no_position_is_sampled_without_a_channel(tmp_path):
    body = """
        x: T[N, C, W]
        shift: T[N, C, P]
        place: T[N, P]
        result: T[N, C, P]
        for n, c, p in grid(N, C, P):
            at = i64(floor(place[n, p] + shift[n, 0, p]))
            result[n, c, p] = x[n, c, at] if 0 <= at < W else 0
    """
    func = "f(Tensor x, Tensor shift, Tensor place) -> Tensor"
    program, plan = kernel(tmp_path, func, body)
    assert chooses(plan, Target.SIMD, "each sampled position once")
    empty = counting(2, 0, 3)
    assert outcome(program, plan, empty, empty, counting(2, 3)) != FAILED


def test_a_sum_checks_the_keys_that_an_earlier_sum_skips(tmp_path):
    body = """
        x: T[E, D]
        index: i64[E]
        a: T[E, D] = 0
        b: T[E, D] = 0
        for e, d in grid(E, D):
            if index[e] != 1:
                a[index[e], d] += x[e, d]
        for e, d in grid(E, D):
            check(index[e] != 1, "no")
            b[index[e], d] += x[e, d]
    """
    func = "f(Tensor x, Tensor index) -> (Tensor a, Tensor b)"
    program, plan = kernel(tmp_path, func, body)
    assert chooses(plan, Target.CUDA, "sorts the terms")
    x = counting(3, 2)
    assert outcome(program, plan, x, Array.of([3], [2, 1, 0])) == FAILED
    assert outcome(program, plan, x, Array.of([3], [2, 0, 2])) != FAILED


@pytest.mark.parametrize(
    ("term", "has_lists"),
    [("x[e, 0]", True), ("sum(x[e, d] for d in range(D))", False)],
)
def test_the_thread_count_cannot_reorder_a_float_reduction(tmp_path, term, has_lists):
    """Lists serve only many threads, and would sum the term in another order."""
    body = f"""
        x: T[E, D]
        index: i64[E]
        result: T[n] = 0
        for e in grid(E):
            result[index[e]] += {term}
    """
    program, plan = kernel(tmp_path, "f(Tensor x, Tensor index, int n) -> Tensor", body)
    every = ir.subexpressions(*ir.all_expressions(plan.launches[Target.SIMD].host))
    calls = {each.builtin for each in every if isinstance(each, ir.Call)}
    assert (intrinsics.OWNER_LISTS in calls) == has_lists
    assert outcome(program, plan, counting(3, 2), Array.of([3], [2, 0, 2]), 3) != FAILED


def test_a_window_with_no_terms_may_lie_outside_its_tensor(tmp_path):
    body = """
        x: T[O, I]
        w: T[O, K]
        result: T[n] = 0
        for o, i, u in grid(O, I, K):
            result[2 * i + u] += x[o, i] * w[o, u]
    """
    program, plan = kernel(tmp_path, "f(Tensor x, Tensor w, int n) -> Tensor", body)
    assert chooses(plan, Target.SIMD, "sums the taps")
    assert outcome(program, plan, counting(0, 3), counting(0, 3), 3) != FAILED
    assert outcome(program, plan, counting(1, 3), counting(1, 3), 3) == FAILED


def test_a_guard_reads_its_operands_where_the_window_lies_outside(tmp_path):
    body = """
        x: T[C, I]
        w: T[O, K]
        result: T[C, n] = 0
        for c, i, u in grid(C, I, K):
            at = 2 * i + u
            if w[0, i] > 0 and at < n:
                result[c, at] += x[c, i]
    """
    program, plan = kernel(tmp_path, "f(Tensor x, Tensor w, int n) -> Tensor", body)
    assert outcome(program, plan, counting(1, 4), counting(1, 3), 5) == FAILED


@pytest.mark.parametrize(("rows", "guard"), [(2, "if n <= I else 0"), (0, "")])
def test_a_loop_that_is_never_reached_gets_no_table(tmp_path, rows, guard):
    body = f"""
        x: T[C, I]
        result: T[C]
        for c in grid(C):
            result[c] = sum(x[c, i64(k * 0.4)] for k in range(n)) {guard}
    """
    program, plan = kernel(tmp_path, "f(Tensor x, int n) -> Tensor", body)
    assert outcome(program, plan, counting(rows, 3), 2**40) != FAILED
    assert outcome(program, plan, counting(2, 3), 3) != FAILED
