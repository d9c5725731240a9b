"""What becomes of a colliding sum, read from the printed IR."""

from support.kernels import around
from support.passes import depth, matching

ADDING = "result: T[N] = 0;for i, j in grid(N, M):;  "


def test_a_sum_that_ignores_an_index_becomes_a_reduction(tmp_path):
    body = f"{ADDING}result[i] += m[i, j]"
    before, after = around(tmp_path, body, "resolve_collisions")
    assert not matching(before, "reducing")
    [loop], [store] = matching(after, r"reducing\(\+"), matching(after, r"result.*\+=")
    assert "in grid(0, M)" in after[loop] and depth(after[store]) == 1
    assert loop < store and not matching(after, "collides")


def test_integers_at_addresses_from_data_are_added_atomically_on_a_gpu(tmp_path):
    body = f"{ADDING}result[m[i, j]] += 1"
    before, after = around(tmp_path, body, "schedule_scatters_on_gpu", "cuda")
    assert matching(before, r"result\[.*# collides along i, j")
    assert matching(after, r"result\[.*# atomic$")
