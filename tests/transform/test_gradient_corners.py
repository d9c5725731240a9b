"""Gradients of kernels in which several of the backward's passes meet."""

import math
import random
import textwrap

import pytest

from opforge.ir.kernel_interpreter import Array
from support.gradients import assert_differentiates, derived_ops, run

OP = """\
library: corners
grad_order: 1
ops:
- func: f(Tensor x, Tensor ids, int k) -> Tensor
  types: {T: f64}
  kernel: |
    x: T[B, N]
    ids: i64[M]
    result: T[B, N] = 0
"""
SEGMENTS = """
    for s in grid(M - 1):
        h = 0
        for t in range(ids[s], ids[s + 1]):
            h = sin(h + x[s, t])
            result[{}, t] = h * h
    """

# Each has a body, the shape of `x`, and `ids`. `k` is 2.
CASES = {
    "a while loop reads a table of peaks": (
        """
        peak: T[B]
        for b in grid(B):
            peak[b] = max(x[b, n] for n in range(N))
        for b in grid(B):
            j = 0
            while j < N:
                result[b, j] = x[b, j] - peak[b]
                j += 1
        """,
        (1, 2),
        [],
    ),
    "the point computes a bound of a gain's grid": (
        """
        for b in grid(B):
            size = N // k
            s = sum(x[b, n] for n in range(N))
            for i, j in grid(size, k):
                result[b, k * i + j] += s * x[0, i]
        """,
        (1, 4),
        [],
    ),
    "an empty row adds to no element of a gain": (
        """
        for b in grid(B):
            s = sum(x[b, n] for n in range(N))
            for n in grid(N):
                result[b, n] = s * x[0, N - 1]
        """,
        (1, 0),
        [],
    ),
    "a stored state and a saved sum share a name": (
        """
        total: T[B, N] = 0
        for b in grid(B):
            h = 0
            for t in range(N):
                h = sin(h + x[b, t] + total[b, t])
                total[b, t] = h
        for b, n in grid(B, N):
            result[b, n] = total[b, n] + sin(sum(x[b, c] * n for c in range(N)))
        """,
        (1, 2),
        [],
    ),
    "segments with rows of their own may overlap": (
        SEGMENTS.format("s"),
        (3, 2),
        [0, 2, 0, 2],
    ),
    "segments with computed rows may overlap": (
        SEGMENTS.format("s + 1"),
        (4, 2),
        [0, 2, 0, 2],
    ),
    "the argmax of an empty window is its default": (
        """
        for b, n in grid(B, N):
            peak = max((x[b, n + j] for j in range(k) if ids[n + j]), default=0)
            at = argmax((x[b, n + j] for j in range(k) if ids[n + j]), default=7)
            result[b, n] = peak + x[b, n] * at
        """,
        (1, 2),
        [1, 0, 0],
    ),
}


def ops_of(folder, body):
    return derived_ops(folder, OP + textwrap.indent(textwrap.dedent(body), "    "))


@pytest.mark.parametrize(("body", "shape", "ids"), CASES.values(), ids=CASES)
def test_derivatives_match_finite_differences(tmp_path, body, shape, ids):
    draw = random.Random(0)
    x = Array.of(shape, (draw.uniform(-1, 1) for _ in range(math.prod(shape))))
    arguments = [x, Array.of([len(ids)], ids), 2]
    assert_differentiates(ops_of(tmp_path, body), arguments, draw)


def test_a_skipped_row_of_a_window_wins_no_tie(tmp_path):
    body = """
        for n in grid(N - 1):
            result[0, n] = max(
                x[b, n + j] for b in range(2) for j in range(k) if ids[2 * b + j]
            )
        """
    x, seed = (Array.of((2, 2), [value] * 4) for value in (-math.inf, 1.0))
    arguments = [x, Array.of([4], [0, 0, 1, 1]), 2, seed]
    [gradient] = run(ops_of(tmp_path, body).backward, arguments, random.Random(0))
    assert gradient.flat() == [0, 0, 1, 0]
