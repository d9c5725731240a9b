"""What the passes of loops/ make of a small kernel, read from the printed IR."""

import re

import pytest

from support.kernels import around
from support.passes import matching


@pytest.mark.parametrize(
    ("first", "second", "loops"),
    [
        ("sum(m[i, j] for j in range(M))", "sum(m[i, j] ** 2 for j in range(M))", 1),
        ("max(m[i, j] for j in range(M))", "min(m[i, j] for j in range(M))", 1),
        ("sum(m[i, j] * y[j] for j in range(M))", "prod(y[j] for j in range(M))", 1),
        ("sum(m[i, j] for j in range(M))", "sum(m[i, j] - a for j in range(M))", 2),
        ("sum(m[i, j] for j in range(M))", "sum(m[j, 0] for j in range(N))", 2),
    ],
)
def test_independent_reductions_over_one_range_share_a_loop(
    tmp_path, first, second, loops
):
    body = f"result: T[N];for i in grid(N):;  a = {first};  b = {second};"
    body += "  result[i] = a * b"
    _, after = around(tmp_path, body, "fuse_reductions")
    totals = r"\w+: \w+ = "
    lines = [after[at] for at in matching(after, "reducing")]
    assert (len(lines), len(re.findall(totals, "".join(lines)))) == (loops, 2)


def test_rfactor_adds_an_axis_of_chunks_and_a_stage_that_merges_them(tmp_path):
    body = "result: T[N];for i in grid(N):;  result[i] = sum(m[i, j] for j in range(M))"
    before, after = around(tmp_path, body, "split_reductions", "cpu")
    assert len(matching(before, r"stage\(")) == 1
    partial, merge = matching(after, r"stage\(")
    assert "stage(chunk < " in after[partial]
    assert matching(after[merge:], r"for chunk\S* in grid\(0, chunks\) reducing\(\+")
