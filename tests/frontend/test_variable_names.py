"""The front end's variables take the author's names, where there are any."""

import pytest

from opforge import ir
from support.kernels import kernel_op, planned


@pytest.mark.parametrize(
    ("lines", "names"),
    [
        ("v = x[i]", {"v"}),
        ("u, v = x[i], 2 * x[0]", {"u", "v", "x_value"}),
        ("v = sum(x[j] for j in range(N))", {"v", "x_value"}),
        ("v = 2 * sum(x[j] for j in range(N))", {"v", "total", "x_value"}),
        ("v = 2 * any(x[j] > i for j in range(N))", {"v", "any_holds", "x_value"}),
    ],
)
def test_a_load_or_a_reduction_is_named_as_it_is_assigned(tmp_path, lines, names):
    body = f"x: T[N]\nresult: T[N]\nfor i in grid(N):\n  {lines}\n  result[i] = v"
    program, _, _ = planned(tmp_path, kernel_op(body, "f(Tensor x) -> Tensor"))
    grid = program.body.statements[-1]
    assert {var.name for s in ir.walk(grid.body) for var in ir.defined(s)} == names
