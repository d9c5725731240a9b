"""i32 and i64 indices share a program exactly when their width cannot matter."""

import pytest

from opforge import project
from support.projects import write_project

OPS = """
library: lib
ops:
- func: f(Tensor x, Tensor index) -> Tensor
  types: {{I: [i32, i64]}}
  kernel: |
    x: i64[N]
    index: I[E]
    result: i64[E]
    for e in grid(E):
        result[e] = {value}
"""


@pytest.mark.parametrize(
    ("value", "programs"),
    [
        ("x[index[e]]", 1),
        ("index[e] + x[e]", 1),
        ("x[index[e]] if index[e] < N else 0", 1),
        ("x[index[e] * 2]", 2),
        ("index[e] >> 31", 2),
        ("x[index[e]] + (1 if I == i32 else 2)", 2),
        ("I(x[index[e]])", 2),
    ],
)
def test_only_widening_is_shared(tmp_path, value, programs):
    [checked] = project.check(write_project(tmp_path, OPS.format(value=value)))[1]
    assert len(checked.plans) == programs
