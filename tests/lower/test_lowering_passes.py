"""What the passes of lower/ make of a small kernel, read from the printed IR."""

from support.kernels import around
from support.passes import depth, matching

EACH = "result: T[N];for i in grid(N):;  "


def test_a_check_precedes_the_load_that_may_stray(tmp_path):
    body = f"{EACH}result[i] = y[self[i]]"
    before, after = around(tmp_path, body, "insert_bounds_checks")
    assert not matching(before, "out of range")
    [index], [check] = matching(after, r"= self\[i\]"), matching(after, "out of range")
    [load] = matching(after, r"= y\[")
    assert index < check < load and "for y" in after[check]


def test_nested_grids_become_one_stage(tmp_path):
    body = (
        "result: T[N, M];for i in grid(N):;  for j in grid(M):;"
        "    result[i, j] = m[i, j]"
    )
    before, after = around(tmp_path, body, "partition")
    assert len(matching(before, "in grid")) == 2
    assert matching(after, r"^stage\(i < N, j < ") and not matching(after, "in grid")


def test_a_loop_around_a_grid_stays_on_the_host(tmp_path):
    body = "result: T[N] = 0;for t in range(n):;  for i in grid(N):;    result[i] += t"
    _, after = around(tmp_path, body, "partition")
    [loop], [fill, step] = matching(after, "^for t in range"), matching(after, "stage")
    assert fill < loop < step and depth(after[step]) == 1


def test_a_starting_value_is_folded_into_the_first_store(tmp_path):
    body = "result: T[N] = 7;for i in grid(N):;  result[i] += self[i]"
    before, after = around(tmp_path, body, "fuse_fills")
    assert [len(matching(code, "^stage")) for code in (before, after)] == [2, 1]
    assert matching(after, r"result\[i\] = 7 \+ ")


def test_a_branch_on_the_host_takes_the_fill_to_the_side_that_needs_it(tmp_path):
    body = (
        "result: T[N] = 7;if n > 0:;  for i in grid(N):;    result[i] += self[i];"
        "else:;  for i in grid(N // 2):;    result[i] += self[i]"
    )
    _, after = around(tmp_path, body, "fuse_fills")
    [folded], [fill] = matching(after, r"\] = 7 \+ "), matching(after, r"\] = 7$")
    assert folded < matching(after, "^else")[0] < fill
