"""What a forward saves, and that the backward is right with it."""

import math
import os
import random

import pytest

from opforge import ir
from opforge.ir import builtins
from opforge.ir.builtins import Target
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array
from opforge.ir.programs import IS_SAVING
from opforge.spec.dtypes import DType
from support.gradients import Kink, assert_differentiates, derived_ops, run
from support.search_kernels import random_search, search_op

COUNT = int(os.environ.get("OPFORGE_TEST_GRADIENTS", "8"))
ROWS = "for b in grid(B):"
FILL = "  for n in grid(N): result[b, n] = {}".format


def arguments(draw, rows=2, columns=4):
    def floats(*shape):
        return Array.of(shape, (draw.uniform(-1, 1) for _ in range(math.prod(shape))))

    ids = Array.of([columns], (draw.randrange(columns) for _ in range(columns)))
    return [floats(rows, columns), floats(columns), ids, draw.randint(1, 3)]


def assert_right(ops, seed=0):
    draw = random.Random(seed)
    for _ in range(6):
        try:
            return assert_differentiates(ops, arguments(draw), draw)
        except Kink:
            continue
    pytest.fail("no smooth point was found")


def first_order(folder, ops):
    return derived_ops(folder, ops.replace("ops:", "grad_order: 1\nops:", 1))


def saved(ops):
    """The names of the residuals, each with its number of axes."""
    buffers = ops.backward.kernel.variants[0].program.buffers
    return {
        b.name.removeprefix("saved_"): len(b.shape) for b in buffers if b.is_residual
    }


def loops(ops):
    """The indices of the loops that the CPU's backward has within its stages."""
    [plan] = ops.backward.plans.values()
    found = ir.find(ir.For, *plan.launches[Target.SIMD].stages)
    return {loop.index.name for loop in found}


# Each body, and what it saves.
CASES = {
    "row statistics": (
        [
            ROWS,
            "  total = sum(x[b, c] ** 2 for c in range(N))",
            FILL("w[n] * sqrt(total)"),
        ],
        {"total": 1},
    ),
    "a sum that no gradient reads": (
        [ROWS, "  total = sum(x[b, c] * w[c] for c in range(N))", FILL("total")],
        {},
    ),
    "a short loop": (
        [
            ROWS,
            "  total = 0.0",
            "  for c in range(3): total += x[b, c]",
            FILL("sin(total)"),
        ],
        {},
    ),
    "a value of the whole call": (
        ["total = sum(w[c] for c in range(N))", ROWS, FILL("x[b, n] * total")],
        {"total": 0},
    ),
    "a value of some rows only": (
        [
            ROWS,
            "  total = 1.0",
            "  if b != 1: total = sum(x[b, c] for c in range(N))",
            FILL("sin(total)"),
        ],
        {"total": 1},
    ),
    "no value for each pair": (
        [
            ROWS,
            FILL("0"),
            "for b, n, m in grid(B, N, N):",
            "  result[b, n] += sin(sum(x[b, c] * w[m] for c in range(N)) * w[n])",
        ],
        {},
    ),
    "a table": (
        [
            "mass: T[N] = 0",
            "for n in grid(N): mass[ids[n]] += exp(w[n])",
            ROWS,
            FILL("x[b, n] / mass[ids[n]]"),
        ],
        {"mass": 1},
    ),
    "a lattice": (
        [
            "cell: T[B, N] = 1",
            ROWS,
            "  for n in range(1, N): cell[b, n] = sin(cell[b, n - 1] + x[b, n])",
            ROWS,
            FILL("cell[b, n]"),
        ],
        {"cell": 2},
    ),
    "a result that is read": (
        [
            ROWS,
            "  for n in range(N):",
            "    result[b, n] = x[b, n] + (sin(result[b, n - 1]) if n > 0 else 0)",
        ],
        {"result": 2},
    ),
    "a result that is what a loop carries": (
        [
            ROWS,
            "  h = 0.5",
            "  for n in range(N):",
            "    h = h * w[n] + x[b, n]",
            "    result[b, n] = h",
        ],
        {"result": 2},
    ),
    "no table that is overwritten": (
        [
            "cell: T[N] = w",
            "for t in range(k):",
            "  for n in grid(N): cell[n] = sin(cell[n])",
            ROWS,
            FILL("cell[n] + x[b, n]"),
        ],
        {},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_only_what_is_dear_and_needed_is_saved(tmp_path, name):
    lines, expected = CASES[name]
    ops = first_order(tmp_path, search_op(*lines))
    assert saved(ops) == expected
    assert_right(ops)


SEARCHES = {
    "max": ["best = max(x[b, c] * w[j] for c in range(N))"],
    "argmax": ["best = x[b, argmax(x[b, c] * w[j] for c in range(N))]"],
    "a window": ["best = max(x[b, (j + c) % N] for c in range(k))"],
    "by hand": [
        "best = -inf",
        "for c in range(N):",
        "  if x[b, c] * w[j] > best: best = x[b, c] * w[j]",
    ],
}


@pytest.mark.parametrize("name", SEARCHES)
def test_the_backward_goes_straight_to_a_saved_winner(tmp_path, name):
    lines = (f"  {line}" for line in (*SEARCHES[name], "result[b, j] = best"))
    ops = first_order(tmp_path, search_op("for b, j in grid(B, N):", *lines))
    assert list(saved(ops).values()) == [2]
    assert "c" not in loops(ops)


WINDOW = (
    "for b, j in grid(B, N):",
    "  result[b, j] = max(x[b, (j + c) % N] for c in range(k))",
)


def test_a_window_s_winner_is_saved_in_32_bits(tmp_path):
    ops = first_order(tmp_path, search_op(*WINDOW))
    [program] = ops.backward.plans
    assert [b.type for b in program.buffers if b.is_residual] == [DType.i32]
    assert_right(ops)
    x, w, ids, _ = arguments(random.Random(0))
    winners = Array.of(x.shape, [0] * x.size)
    with pytest.raises(
        CheckFailed, match="a window of 2147483648 elements is too long"
    ):
        run(ops.backward, [x, w, ids, 2**31, x, True, False, winners])


def carried_integers(ops, target, side):
    """The dtypes in the vector versions of a stage that saves (0), or does not (1)."""
    [plan] = ops.primal.plans.values()
    branches = ir.find(ir.If, *plan.launches[target].host.statements)
    [branch] = (each for each in branches if each.condition is IS_SAVING)
    stage = ir.find(ir.Stage, *ir.blocks(branch)[side].statements)[0]
    vectorized = (s for each in stage.versions[:-1] for s in each.body.statements)
    found = {var.type for loop in ir.find(ir.For, *vectorized) for var in loop.carried}
    return {dtype for dtype in found if dtype.is_int}


@pytest.mark.parametrize("name", ["max", "a window", "by hand"])
def test_winners_are_narrow_and_found_only_to_be_saved(tmp_path, name):
    lines = (f"  {line}" for line in (*SEARCHES[name], "result[b, j] = best"))
    ops = first_order(tmp_path, search_op("for b, j in grid(B, N):", *lines))
    for target in Target.SIMD, Target.CUDA:
        assert DType.i32 in carried_integers(ops, target, 0)
        assert not carried_integers(ops, target, 1)
    assert_right(ops)


def test_a_row_s_gradient_is_not_scattered_with_that_of_its_winners(tmp_path):
    lines = (
        ROWS,
        "  total = sum(x[b, c] ** 2 for c in range(N))",
        FILL("x[b, argmax(x[b, c] * (n - 1.5) for c in range(N))] / total"),
    )
    ops = first_order(tmp_path, search_op(*lines))
    [plan] = ops.backward.plans.values()
    assert "fills grad_x" not in [r.choice for r in plan.launches[Target.CUDA].remarks]
    assert_right(ops)


LARGEST = "for b, n in grid(B, N): top[b, ids[n]] = max(top[b, ids[n]], {})".format
ACCUMULATED = {
    "from a constant": (["top: T[B, N] = 0", LARGEST("x[b, n]")], True),
    "from a tensor": (["top: T[B, N] = x", LARGEST("w[n]")], True),
    "twice": (["top: T[B, N] = 0", LARGEST("x[b, n]"), LARGEST("w[n]")], True),
    "of terms that may round": (["top: T[B, N] = 0", LARGEST("x[b, n] * w[n]")], False),
    "after a product": (
        [
            "top: T[B, N] = x",
            "for b, n in grid(B, N): top[b, ids[n]] *= w[n]",
            LARGEST("x[b, n]"),
        ],
        False,
    ),
}


@pytest.mark.parametrize("name", ACCUMULATED)
def test_an_accumulated_extreme_is_not_sought_again(tmp_path, name):
    lines, is_exact = ACCUMULATED[name]
    derive = derived_ops if name == "from a tensor" else first_order
    ops = derive(tmp_path, search_op(*lines, ROWS, FILL("sin(top[b, n])")))
    [program] = ops.backward.plans
    ways = [store.combine for store in ir.find(ir.Store, *program.body.statements)]
    assert ways.count(builtins.MAX) == "".join(lines).count("max(") - is_exact
    assert_right(ops)


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_search_has_the_derivatives_of_its_values(tmp_path, seed):
    assert_right(derived_ops(tmp_path, random_search(seed)), seed)


@pytest.mark.parametrize(
    "clauses",
    [
        "for c in range(N) if c > 1",
        "for c in range(4) if ids[c] > 1",
        "for r in range(k) for c in range(N) if c > 1 and r > 0",
        "for r in range(2) for c in range(N) if c > 1 and r >= ids[1]",
        "for r in range(k) if r > 0 for c in range(4) if ids[c] > r",
    ],
)
def test_a_skipped_term_does_not_win_among_infinities(tmp_path, clauses):
    lines = ROWS, f"  best = max(x[b, c] {clauses})", FILL("best")
    ops = first_order(tmp_path, search_op(*lines))
    x, ids = Array.of([1, 4], [1.0, 2.0, -math.inf, -math.inf]), Array.of([4], range(4))
    given, ones = [x, Array.of([4], [0.0] * 4), ids, 2], Array.of([1, 4], [1.0] * 4)
    assert run(ops.backward, [*given, ones, True, False])[0].flat() == [0, 0, 4, 0]
    along = Array.of([1, 4], [1.0, 2.0, 3.0, 4.0])
    assert run(ops.tangent, [*given, along, given[1]])[0].flat() == [3] * 4


PEAKS = [
    "peak: T[B, N] = -inf",
    "mass: T[B, N] = 0",
    "for b, n in grid(B, N): peak[b, ids[n]] = max(peak[b, ids[n]], x[b, n])",
    "for b, n in grid(B, N): mass[b, ids[n]] += exp(x[b, n] - peak[b, ids[n]])",
]


@pytest.mark.parametrize(
    ("element", "cancels"),
    [
        ("exp(x[b, n] - peak[b, ids[n]]) / mass[b, ids[n]]", True),
        ("peak[b, ids[n]] + log(mass[b, ids[n]])", True),
        ("exp(x[b, n] - peak[b, ids[n]]) / (mass[b, ids[n]] + 1)", False),
        ("exp(x[b, n] - peak[b, ids[n]]) / mass[b, ids[0]]", False),
        ("sum(peak[b, ids[c]] for c in range(N)) + log(mass[b, ids[n]])", False),
        ("mass[b, n]", False),
    ],
)
def test_a_table_of_peaks_that_cancel_needs_no_winners(tmp_path, element, cancels):
    ops = first_order(tmp_path, search_op(*PEAKS, ROWS, FILL(element)))
    buffers = ops.backward.kernel.variants[0].program.buffers
    assert any("winner" in buffer.name for buffer in buffers) != cancels
    assert_right(ops)


@pytest.mark.parametrize(("size", "expected"), [(64, 2), (2, 0)])
def test_the_variants_of_a_static_size_save_alike_or_not_at_all(
    tmp_path, size, expected
):
    lines, _ = CASES["row statistics"]
    ops = first_order(tmp_path, search_op(*lines) + f"  static: {{N: [{size}, any]}}\n")
    programs = [variant.program for variant in ops.backward.kernel.variants]
    assert sum(b.is_residual for each in programs for b in each.buffers) == expected


def test_a_gradient_is_laid_out_as_the_seed_where_its_input_may_not_be_saved(tmp_path):
    text = search_op(ROWS, FILL("x[b, n] * w[n]")) + "  layout: {result: x}\n"
    assert first_order(tmp_path, text).backward.op.layouts == {"grad_x": "grad_result"}


def test_a_sum_at_a_winner_that_a_loop_carries_may_use_the_runner_up(tmp_path):
    lines = (
        ROWS,
        FILL("0"),
        "for b, j in grid(B, N):",
        "  first, second = 0, 0",
        "  for c in range(N):",
        "    if x[b, c] * w[j] > x[b, first] * w[j]: first, second = c, first",
        "  result[b, first] += x[b, second]",
    )
    text = search_op(*lines).replace("ops:", "grad_order: 0\nops:", 1)
    ops, draw = derived_ops(tmp_path, text), random.Random(0)
    for _ in range(6):
        run(ops.primal, arguments(draw), draw)


def test_every_derivative_shares_a_row_among_lanes_and_cuts_a_long_one(tmp_path):
    ops = derived_ops(tmp_path, search_op(*CASES["row statistics"][0]))
    for derived in ops.tangent, ops.hessian, ops.curvature:
        [plan] = derived.plans.values()
        for target in Target.SIMD, Target.CUDA:
            stages = ir.find(ir.Stage, *plan.launches[target].host.statements)
            assert ir.VersionKind.ROWS in [each.kind for each in stages[0].versions]
            assert any(stage.schedule.is_split for stage in stages)
    assert_right(ops)
