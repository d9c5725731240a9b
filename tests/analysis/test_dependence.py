"""Only the pairs of accesses that might meet are compared."""

import pytest

from opforge.analysis import dependence
from opforge.spec.diagnostics import UserError
from support.kernels import kernel_op, planned

SCHEMA = "f(Tensor x) -> Tensor"


def stores(subscript, places, shape):
    lines = (f"  result[{subscript.format(k)}] = x[n] + {k}" for k in places)
    body = "\n".join(["x: T[N]", f"result: T[{shape}]", "for n in grid(N):", *lines])
    return kernel_op(body, SCHEMA, "{T: f32}")


@pytest.mark.parametrize(
    ("subscript", "shape"), [("n, {}", "N, 40"), ("40 * n + {}", "40 * N")]
)
def test_stores_at_constant_offsets_are_not_compared_with_one_another(
    tmp_path, monkeypatch, subscript, shape
):
    compared, solve = set(), dependence._Pair.solve

    def counting(pair, *arguments):
        compared.add(pair._a.access is pair._b.access)
        return solve(pair, *arguments)

    monkeypatch.setattr(dependence._Pair, "solve", counting)
    plan = planned(tmp_path, stores(subscript, range(40), shape))[1]
    assert False not in compared
    assert all(not launches.routines for launches in plan.launches.values())


@pytest.mark.parametrize(
    ("subscript", "places", "shape", "message"),
    [
        ("n, {}", [0, 1, 1, 3], "N, 4", "cannot show that every element"),
        ("4 * n + {}", [0, 1, 2, 4], "4 * N", "which is a race"),
        ("{}, 0", [0, 1], "2, 1", "which is a race"),
    ],
)
def test_those_that_do_meet_are_still_found(
    tmp_path, subscript, places, shape, message
):
    with pytest.raises(UserError, match=message):
        planned(tmp_path, stores(subscript, places, shape))
