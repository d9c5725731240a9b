"""A table's float32 copy is cut down only where the rest of it is never needed."""

import pytest

from opforge.ir.builtins import Target
from support.kernels import planned

OPS = """
library: reach
ops:
- func: add(Tensor self, Tensor index, Tensor source) -> Tensor
  types: {{T: {dtypes}}}
  kernel: |
    self: T[N, N]
    index: i64[E]
    source: T[E, N]
    result: T[N, N] = {start}
    for e, z in grid(E, N):
        {body}
"""
PLAIN = "result[index[e], z] += source[e, z]"


@pytest.mark.parametrize(
    ("dtypes", "start", "body", "expected"),
    [
        ("bf16", "self", PLAIN, (0, True)),
        ("[f32, f16]", "0", "result[z, index[e]] += source[e, z]", (1, True)),
        ("bf16", "self", f"if index[e] != 3: {PLAIN}", (0, False)),
        ("bf16", "self", "result[index[e], z] += self[index[e], z]", (0, False)),
        ("bf16", "self", "result[index[e], index[e]] += 1", (0, False)),
        ("bf16", "self", "result[index[e] + 1, z] += source[e, z]", None),
        ("bf16", "self", f"{PLAIN}; result[z, z] += 1", None),
        ("bf16", "0.1", PLAIN, None),
        ("f32", "self", PLAIN, None),
    ],
)
def test_the_axis_and_whether_keys_may_change(tmp_path, dtypes, start, body, expected):
    ops = OPS.format(dtypes=dtypes, start=start, body=body)
    found = planned(tmp_path, ops)[1].launches[Target.SIMD].partial_upcast
    assert (found and (found.axis, found.may_renumber)) == expected
