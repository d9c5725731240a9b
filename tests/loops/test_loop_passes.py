"""What the passes of loops/ make of a small kernel, read from the printed IR."""

from support.kernels import around
from support.passes import matching


def test_fusion_leaves_one_loop_with_two_carried_values(tmp_path):
    body = (
        "result: T[M] = 0;rows: T[N, M];for i in grid(N):;"
        "  a = sum(m[i, j] for j in range(M));"
        "  b = sum(m[i, j] * y[j] for j in range(M));"
        "  for j in grid(M):;    rows[i, j] = a * b;    result[j] += a * m[i, j]"
    )
    before, after = around(tmp_path, body, "fuse_row_loops", "cpu")
    assert len(matching(after, "in lanes")) == len(matching(before, "in lanes")) - 1
    pair = r"in lanes.* carrying\([^,]+, [^,]+\)"
    assert len(matching(after, pair)) == 1 and not matching(before, pair)


def test_rfactor_adds_an_axis_of_chunks_and_a_stage_that_merges_them(tmp_path):
    body = "result: T[N];for i in grid(N):;  result[i] = sum(m[i, j] for j in range(M))"
    before, after = around(tmp_path, body, "split_reductions", "cpu")
    assert len(matching(before, r"stage\(")) == 1
    partial, merge = matching(after, r"stage\(")
    assert "stage(chunk < " in after[partial]
    assert matching(after[merge:], r"for chunk\S* in grid\(0, chunks\) reducing\(\+")
