"""Derivatives of reductions with several `for` clauses, or with bounds from data."""

import random

import pytest
import torch

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.ir import builtins
from opforge.ir.builtins import Target
from support.gradients import assert_differentiates, derived_ops
from support.kernels import as_arrays, kernel_op

WINDOWS = [
    "max(x[i + u, v] for u in range(k) for v in range(k))",
    "min(x[i + u, v] for u in range(k) for v in range(u, k))",
    "max(x[i + u, v] * x[u, w] for u in range(k) for v in range(u) for w in range(k))",
    "max(x[i + u, v] for u in range(k) for v in range(k) if u != v)",
    "max(x[i + u, v] for u in range(k) if u != 1 for v in range(k))",
    "max(min(x[u + w, v] for w in range(k)) for u in range(k) for v in range(k))",
    "max(sum(x[u + w, v] for w in range(k)) for u in range(k) for v in range(k))",
    "max(x[i + u, m] for u in range(k) for m in range(M))",
]
SPARSE = """
starts: i64[R + 1]
columns: i64[E]
values: T[E]
x: T[C, D]
result: T[R, D]
for r, d in grid(R, D):
    items = range(starts[r], starts[r + 1])
    result[r, d] = sum(values[e] * x[columns[e], d] for e in items)
"""


@pytest.mark.parametrize("extreme", WINDOWS)
def test_a_window_has_one_winner(tmp_path, extreme):
    body = f"x: T[N + 2, M]\nresult: T[N]\nfor i in grid(N):\n  result[i] = {extreme}"
    text = kernel_op(body, "f(Tensor x, int k) -> Tensor", "{T: f64}")
    arguments = as_arrays([torch.rand(5, 3).double(), 3])
    assert_differentiates(derived_ops(tmp_path, text), arguments, random.Random(0))


def test_a_gpu_sums_neither_gradient_of_a_sparse_product_in_fixed_point(tmp_path):
    schema = "f(Tensor starts, Tensor columns, Tensor values, Tensor x) -> Tensor"
    ops = derived_ops(tmp_path, kernel_op(SPARSE, schema, "{T: f64}"))
    indices = torch.tensor([1, 3, 3, 5]), torch.tensor([0, 2, 2, 1, 2, 0])
    arguments = as_arrays([*indices, torch.rand(6).double(), torch.rand(3, 2).double()])
    assert_differentiates(ops, arguments, random.Random(0))
    [plan] = ops.backward.plans.values()
    host = plan.launches[Target.CUDA].host
    assert any(isinstance(s, ir.Routine) for s in ir.walk(host))
    written = stores(*host.statements)
    assert not any(s.is_atomic and s.combine is builtins.ADD for s in written)
