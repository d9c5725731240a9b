"""What a forward saves, and that the backward is right with it."""

import math
import os
import random

import pytest

from opforge import ir
from opforge.ir.builtins import Target
from opforge.ir.kernel_interpreter import Array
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
