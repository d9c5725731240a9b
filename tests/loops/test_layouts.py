"""The schedules that a kernel gets for channels-last tensors."""

import pytest

from support.passes import matching, printed_after
from support.projects import write_project

OPS = """
library: lib
grad_order: 0
ops:
- func: f(Tensor x, Tensor y, int OH) -> Tensor
  types: {{T: f32}}
  layout: {{result: x}}
  kernel: |
    x: T[N, C, H, W]
    y: T[C, K, K]
    result: T[N, C, OH, W] = 0
    for n, c, h, w in grid(N, C, OH, W):
        rows, columns = range(h * H // OH, (h + 1) * H // OH), range(w // 2, w)
        {statement}
"""


def passed(folder, statement, *which):
    return printed_after(write_project(folder, OPS.format(statement=statement)), *which)


@pytest.mark.parametrize(
    ("terms", "is_copied"),
    [
        ("y[c, i, j] * x[n, c, h, w] for i in range(K) for j in range(K)", True),
        ("x[0, c, i, j] for i in rows for j in columns", False),
    ],
    ids=["weights", "windows"],
)
def test_only_an_operand_that_pixels_share_is_transposed(tmp_path, terms, is_copied):
    statement = f"result[n, c, h, w] = sum({terms})"
    _, after = passed(tmp_path, statement, "transpose_weights", "cpu")
    assert bool(matching(after, "_transposed")) == is_copied


def test_a_sum_over_windows_adds_whole_pixels_where_channels_are_last(tmp_path):
    statement = "for i in rows: result[n, c, i, w] += x[n, c, h, w]"
    _, after = passed(tmp_path, statement, "schedule_scatters_on_cpu", "cpu")
    assert matching(after, r"for c\S* in grid\(0, C\)")
    assert matching(after, r"for w\S* in grid\(")
    # The rows that collide run in order, in every version.
    assert len(matching(after, r"for h\S* in range")) == len(
        matching(after, "collides")
    )
