"""Plans keep their meaning where one pass meets what another has made."""

import random
from typing import NamedTuple

import pytest

from opforge.ir.kernel_interpreter import Array
from support.kernels import assert_agrees, kernel_op, planned

IN_PLACE, LIKE_X = "autogen: [inplace]", "layout: {result: x}"
# Each draw picks the versions, the chunks and the order of the points anew.
DRAWS = 24


class Case(NamedTuple):
    parameters: str
    body: str
    arguments: list
    extra: str = ""
    dtype: str = "f32"


def ramp(*shape):
    """No two elements are equal, so a wrong subscript shows."""
    return Array.of(shape, (1 + at / 4 for at in range(Array(shape).size)))


def counts(*shape):
    return Array.of(shape, range(Array(shape).size))


def vector(*values):
    return Array.of((len(values),), values)


CASES = {
    "a_contraction_over_an_image_reads_every_row": Case(
        "Tensor q, Tensor f",
        """
        q: T[B, D]
        f: T[H, W, D]
        result: T[B, H, W]
        for b, h, w in grid(B, H, W):
            result[b, h, w] = sum(q[b, d] * f[h, w, d] for d in range(D))
        """,
        [ramp(4, 2), ramp(2, 3, 2)],
    ),
    "weights_along_coalesced_axes_are_read_in_range": Case(
        "Tensor x, Tensor w",
        """
        x: T[N, C, D, H, W]
        w: T[C, D]
        result: T[N, C, D, H, W]
        for n, i, j, c, d in grid(N, H, W, C, D):
            result[n, c, d, i, j] = x[n, c, d, i, j] * w[c, d]
        """,
        [ramp(1, 2, 3, 1, 2), ramp(2, 3)],
        LIKE_X,
    ),
    "a_coalesced_nest_with_no_rows_loads_nothing": Case(
        "Tensor x, Tensor y",
        """
        x: T[B, H, W]
        y: T[B, H]
        result: T[B, H, W]
        for b in grid(B):
            s = sum(y[b, i] for i in range(H))
            for i in grid(H):
                v = y[b, 0]
                for j in grid(W):
                    result[b, i, j] = x[b, i, j] * v + s
        """,
        [ramp(2, 0, 3), ramp(2, 0)],
    ),
    "a_failed_point_reads_its_starting_value_in_range": Case(
        "Tensor x, Tensor y, Tensor at",
        """
        x: T[B, H, W]
        y: T[C, H, W]
        at: i64[B]
        result: T[B, H, W] = x
        check(H > 0 and W > 0, "empty")
        for b, i, j in grid(B, H, W):
            result[b, i, j] = y[at[b], i, j] * x[b, 0, 0]
        """,
        [counts(2, 2, 3), counts(2, 2, 3), vector(0, 7)],
        dtype="i64",
    ),
    "the_rows_of_a_tile_keep_their_own_nested_tests": Case(
        "Tensor x, Tensor w, Tensor lens, Tensor keep",
        """
        x: T[N, H, W]
        w: T[K]
        lens: i64[N]
        keep: T[N]
        result: T[N, H, W]
        for n, i, j in grid(N, H, W):
            v = 0
            if i >= 1:
                if keep[n] > 0 and lens[n] > 0:
                    v = sum(w[u] * x[n, i, j + u] for u in range(K) if j + u < W)
            result[n, i, j] = v
        """,
        [ramp(1, 4, 3), ramp(2), vector(2), vector(1.0)],
    ),
    "a_scan_in_place_starts_from_the_old_target": Case(
        "Tensor self, Tensor m",
        """
        self: T[N]
        m: T[N, M]
        result: T[N]
        for b in grid(N):
            v = self[b]
            s = sum(m[b, t] for t in range(M))
            result[b] = s
            h = v
            for t in scan(M):
                h = 0.5 * h + s * m[b, t]
            if h > 0:
                result[b] = h
        """,
        [ramp(2), ramp(2, 5)],
        IN_PLACE,
    ),
    "every_chunk_in_place_reads_the_old_target": Case(
        "Tensor self, Tensor m",
        """
        self: T[N]
        m: T[N, M]
        result: T[N]
        rows: T[N, M]
        for b in grid(N):
            v = self[b]
            s = sum(m[b, t] for t in range(M))
            for t in grid(M):
                rows[b, t] = v * m[b, t] + s
            result[b] = s
        for b in grid(N):
            result[b] += max((rows[b, t] for t in range(M)), default=0)
        """,
        [ramp(2), ramp(2, 7)],
        IN_PLACE,
    ),
    "a_grid_after_a_scan_divides_by_its_last_value": Case(
        "Tensor x",
        """
        x: T[B, L]
        result: T[B, L]
        check(L > 0, "empty")
        for b in grid(B):
            h = 0
            for t in scan(L):
                h += x[b, t]
                result[b, t] = h
            last = result[b, L - 1]
            for t in grid(L):
                result[b, t] = result[b, t] / last
        """,
        [ramp(2, 5)],
    ),
    "a_grid_before_a_scan_subtracts_the_old_first_value": Case(
        "Tensor(a!) x",
        """
        x: T[B, L]
        result: T[B, L]
        check(L > 0, "empty")
        for b in grid(B):
            first = x[b, 0]
            for t in grid(L):
                x[b, t] = x[b, t] - first
            h = 0
            for t in scan(L):
                h += x[b, t]
                result[b, t] = h
        """,
        [ramp(2, 5)],
    ),
    "a_flag_may_skip_the_peak_of_a_softmax": Case(
        "Tensor x, bool stable",
        """
        x: T[B, N]
        result: T[B]
        for b in grid(B):
            peak = max(x[b, n] for n in range(N)) if stable else 0
            result[b] = log(sum(exp(x[b, n] - peak) for n in range(N))) + peak
        """,
        [ramp(2, 5), False],
    ),
    "data_may_skip_the_peak_of_a_softmax": Case(
        "Tensor x, Tensor w",
        """
        x: T[B, N]
        w: T[B]
        result: T[B]
        for b in grid(B):
            peak = 0
            if w[b] > 0:
                peak = max((x[b, n] for n in range(N)), default=-inf)
            result[b] = sum(exp(x[b, n] - peak) for n in range(N))
        """,
        [ramp(2, 5), vector(1.0, -1.0)],
    ),
    "a_sweep_reads_a_scale_for_each_group": Case(
        "Tensor x, Tensor s",
        """
        x: T[B, L]
        s: T[G]
        result: T[B, L]
        for b in grid(B):
            h = 0
            for t in scan(L):
                h = 0.5 * h + x[b, t] * s[t // 32]
                result[b, t] = h
        """,
        [ramp(1, 37), ramp(2)],
    ),
    "a_grid_of_negative_extents_has_empty_tables": Case(
        "Tensor x, int n, int k",
        """
        x: T[B, N]
        result: T[B, B] = 0
        for i, j in grid(min(n, B), min(k, B)):
            result[i, j] = sum(x[i, t] * x[j, t] for t in range(N))
        """,
        [ramp(2, 3), -1, -2],
    ),
    "a_groups_channels_overwrite_its_earlier_store": Case(
        "Tensor x, int G",
        """
        x: T[N, C, H, W]
        result: T[N, C, H, W] = 0
        t: T[N, G, C] = 0
        check(G > 0, "no groups")
        D = C // G
        for n, g in grid(N, G):
            if C > 0:
                t[n, g, 0] = 7
            for d in grid(D):
                t[n, g, d] = sum(x[n, g * D + d, i, j] for i, j in grid(H, W))
        for n, c, i, j in grid(N, C, H, W):
            result[n, c, i, j] = t[n, 0, c]
        """,
        [ramp(1, 4, 2, 2), 2],
        LIKE_X,
    ),
    "a_diagonal_of_channels_is_no_group": Case(
        "Tensor x, int G",
        """
        x: T[N, C, W]
        result: T[N, G]
        for n, g in grid(N, G):
            result[n, g] = sum(x[n, g * G + g, i] for i in range(W))
        """,
        [ramp(2, 4, 3), 2],
        LIKE_X,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_plan_agrees_with_the_body(tmp_path, name):
    parameters, body, arguments, extra, dtype = CASES[name]
    ops = kernel_op(body, f"f({parameters}) -> Tensor", f"{{T: {dtype}}}", extra)
    program, plan, _ = planned(tmp_path, ops)
    for seed in range(DRAWS):
        assert assert_agrees(program, plan, arguments, random.Random(seed)) is not None
