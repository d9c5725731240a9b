"""`argmax` and `argmin`, and `sum` with a start."""

import math
import random

import pytest

from opforge import ir
from opforge.ir.kernel_interpreter import Array
from support.diagnostics import diagnostics
from support.gradients import assert_differentiates, derived_ops
from support.kernels import assert_agrees, kernel_op, planned
from support.scan_kernels import arguments_from, compare_with_python, in_rows, op_of

SPECIAL = (-math.inf, -math.inf, -math.inf, math.inf, math.nan, 1.0)
FIRST = "result[i, 0] = "
BOTH = "result[i, 0], result[i, 1] = "

SEARCHES = [
    FIRST + "argmax(m[i, j] for j in range(M))",
    FIRST + "argmin(-m[i, j] for j in grid(M) if j > n)",
    FIRST + "argmax((m[i, j] for j in range(M - 1, n, -k) if j != 4), default=-1)",
    FIRST + "argmax(m[i, j] > 0 for j in reversed(range(0, M, k)))",
    FIRST + "argmax((m[i, j] for j in range(5) if n < j < M), default=-1)",
    FIRST + "argmax((m[i, j] for j in (4, 0, 2) if j < M), default=-1)",
    FIRST + "argmin([self[i], self[0], inf])",
    BOTH + "argmax(m[a, j] for a, j in grid(N, M) if a + j > n)",
    BOTH + "argmax(m[i, c] for j in range(M) for c in range(j))",
    BOTH + "argmax(m[i, j] for s in (2, 1) for j in range(s, M, s))",
    BOTH
    + "argmax((m[i, j] for j in range(M) for c in range(3) if c > n), default=(7, 8))",
]


@pytest.mark.parametrize("body", SEARCHES)
def test_the_first_winner_is_found_among_ties_infinities_and_nans(tmp_path, body):
    assert compare_with_python(tmp_path, in_rows(body), SPECIAL, calls=10) >= 3


def test_a_skipped_term_loses_to_the_lowest_integer(tmp_path):
    body = in_rows(FIRST + "argmax((m[i, j] for j in range(M) if j > n), default=-1)")
    assert compare_with_python(tmp_path, body, (-(2**63),)) == 6


def test_a_winner_is_a_subscript(tmp_path):
    body = in_rows(FIRST + "y[argmin(m[i, j] for j in range(M))]")
    assert compare_with_python(tmp_path, body) >= 3


@pytest.mark.parametrize(
    "total",
    [
        "sum((m[i, j] for j in range(M)), self[i])",
        "sum([m[i, j] for j in range(M) if j], start=0.5)",
        "prod((y[j] for j in range(M)), start=3)",
        "sum((self[i], 2), 4) + sum((), start=8) + sum((j for j in ()), 16)",
    ],
)
def test_a_sum_takes_a_start(tmp_path, total):
    assert compare_with_python(tmp_path, in_rows(FIRST + total)) == 6


def searches(program):
    loops = ir.find(ir.For, *program.body.statements)
    return [loop for loop in loops if loop.combine and loop.combine[0].name == "max"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("over", ["range(M)", "range(i64(self[i]) % 2, M, k)"])
def test_an_extreme_and_its_winner_take_one_search(tmp_path, order, over):
    lines = [
        f"{f} = {f}(m[i, {j}] * 2 for {j} in {over})"
        for f, j in (("max", "j"), ("argmax", "c"))
    ]
    lines = [f"the_{line}" for line in lines[::order]]
    body = in_rows(
        ";".join([*lines, "result[i, 0] = the_max * the_max * y[the_argmax]"])
    )
    ops = derived_ops(tmp_path, op_of(body))
    for each in ops.primal, ops.tangent:
        assert len(searches(each.kernel.variants[0].program)) == 1
    for loop in searches(ops.backward.kernel.variants[0].program):
        assert ir.WINNER in loop.combine


@pytest.mark.parametrize(
    "loops",
    ["a, j in grid(N, M)", "a in range(N) for j in range(M - 1, a, -1) if j != 2"],
)
def test_a_shared_search_has_the_derivatives_of_its_extreme(tmp_path, loops):
    terms = f"(m[a, j] for {loops})"
    body = f"p = max{terms};u, v = argmax{terms};result[i, 0] = p * p * y[v] + self[u]"
    draw = random.Random(0)
    arguments = arguments_from(draw, draw.random, [4])
    assert_differentiates(derived_ops(tmp_path, op_of(in_rows(body))), arguments, draw)


def test_a_store_between_two_searches_keeps_them_apart(tmp_path):
    terms = "(result[i, c] for c in range(n + 1))"
    body = f"result[i, 1] = 1;p = max{terms};result[i, 0] = 2;w = argmax{terms};"
    body = in_rows(body + "result[i, 2], result[i, 3] = p, w")
    assert compare_with_python(tmp_path, body) == 6


def test_an_op_may_have_the_name_of_the_built_in_that_it_calls(tmp_path):
    body = "x: T[scan]\nresult: i64[()]\nresult[()] = argmax(x[j] for j in range(scan))"
    program, _, _ = planned(tmp_path, kernel_op(body, "argmax(Tensor x) -> Tensor"))
    assert len(searches(program)) == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("argmax(j for j in ())", "give it 'default='"),
        ("argmin(())", "give it 'default='"),
        ("argmax(y)", "loop over those"),
        ("argmax(1, 2)", "expected argmax(term for"),
        ("argmax((y[j] for j in range(M)), key=1)", "no keyword but 'default'"),
        ("argmax(y[j] for j in (n, k))", "range(len(items))"),
        ("sum((y[j] for j in range(M)), default=1)", "no keyword but 'start'"),
        ("sum((y[j] for j in range(M)), y)", "subscript it"),
    ],
)
def test_a_mistake_is_located(tmp_path, call, cause):
    [(_, _, underlined, message)] = diagnostics(tmp_path, op_of(in_rows(FIRST + call)))
    assert underlined == call and cause in message


def test_a_condition_that_every_term_shares_takes_no_loop_on_the_host(tmp_path):
    body = """
        x: T[N]
        result: T[()]
        result[()] = max((x[n] for n in range(N) if k > 0), default=-7)
    """
    ops = kernel_op(body, "f(Tensor x, int k) -> Tensor")
    program, plan, _ = planned(tmp_path, ops)
    for launches in plan.launches.values():
        loops = (s for s in launches.host.statements if isinstance(s, ir.For))
        assert all(ir.contains(ir.Stage, loop) for loop in loops)
    for terms, k, expected in ([3, 5], 1, 5), ([3, 5], 0, -7), ([], 1, -7):
        arguments = [Array.of((len(terms),), terms), k]
        found = assert_agrees(program, plan, arguments, random.Random(0))
        assert found["result"].flat() == [expected]
