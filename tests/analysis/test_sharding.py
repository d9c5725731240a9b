"""A kernel is cut only along sizes whose parts cannot affect each other."""

import textwrap

import pytest

from opforge import project
from opforge.analysis.sharding import Uncut, cuts
from support.projects import write_project

OPS = """
library: lib
ops:
- func: f(Tensor x) -> Tensor
  types: {{T: i32}}
  kernel: |
    x: T[N, D]
{}
"""
SAME = "result: T[N, D]\nfor n, d in grid(N, D):\n  result[n, d] = "
SUMS = "\nfor n, d in grid(N, D):\n  result[d] "


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (SAME + "2 * x[n, d]", [(0, 0), (1, 1)]),
        (SAME + "x[n, d] + T(n)", [(1, 1)]),
        (SAME + "x[n, d] * T(D)", [(0, 0)]),
        (SAME + "x[n, d] - x[0, d]", [(1, 1)]),
        (SAME + "sum(x[n, k] for k in range(D))", [(0, 0)]),
        ("check(N > 0, 'empty')\n" + SAME + "x[n, d]", [(1, 1)]),
        ("result: T[D] = 0" + SUMS + "+= x[n, d]", [(0, Uncut.SUMMED), (1, 0)]),
        ("result: T[D] = 1" + SUMS + "+= x[n, d]", [(1, 0)]),
        ("result: T[D] = 0" + SUMS + "= max(result[d], x[n, d])", [(1, 0)]),
        ("result: T[N, N]\nfor i, j in grid(N, N):\n  result[i, j] = x[j, 0]", []),
    ],
)
def test_the_cuts(tmp_path, body, expected):
    folder = write_project(tmp_path, OPS.format(textwrap.indent(body, "    ")))
    [checked] = project.check(folder)[1]
    assert [tuple(cut.values()) for cut in cuts(checked.kernel)] == expected
