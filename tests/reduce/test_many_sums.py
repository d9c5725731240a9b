"""Many sums across a grid take work in proportion to their number."""

import random

from opforge.ir.kernel_interpreter import Array
from opforge.opt import dce
from support.kernels import assert_agrees, kernel_op, planned


def test_each_sum_is_sliced_from_its_own_statements(tmp_path, monkeypatch):
    visited, is_live = [], dce._Liveness._is_live

    def counting(liveness, statement):
        visited[-1] += 1
        return is_live(liveness, statement)

    monkeypatch.setattr(dce._Liveness, "_is_live", counting)
    for count in (30, 60):
        sums = (f"  result[0, {k}] += x[n, {k}] * {k + 2}" for k in range(count))
        head = f"x: T[N, {count}]", f"result: T[1, {count}] = 0", "for n in grid(N):"
        ops = kernel_op("\n".join([*head, *sums]), "f(Tensor x) -> Tensor")
        visited.append(0)
        program, plan, _ = planned(tmp_path / str(count), ops)
    assert visited[1] < 2.1 * visited[0]
    x = Array.of((2, count), range(2 * count))
    expected = [(2 * k + count) * (k + 2) for k in range(count)]
    found = assert_agrees(program, plan, [x], random.Random(0))
    assert found["result"].flat() == expected
