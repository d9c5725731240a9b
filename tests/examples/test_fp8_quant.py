"""examples/fp8_quant gives the bits that torch's own conversion does."""

import pytest
import torch

from benchmarks.recipes import quantized
from support.examples import marks
from support.projects import assert_identical, load_library

pytestmark = marks("fp8_quant")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("limit", [None, 1.5])
@pytest.mark.parametrize("shape", [(2, 9, 131), (3, 70_000)])
def test_codes_and_scales(device, dtype, limit, shape):
    x = torch.randn(shape).to(dtype)
    x[0] = 0  # Its scale must not be zero.
    limits = [torch.tensor(limit)] if limit else []
    q, scale = load_library("fp8_quant").per_token(
        *(t.to(device) for t in (x, *limits))
    )
    expected_q, expected_scale = quantized(x, *limits)
    assert_identical(scale.cpu(), expected_scale)
    assert torch.equal(q.cpu().view(torch.uint8), expected_q.view(torch.uint8))
