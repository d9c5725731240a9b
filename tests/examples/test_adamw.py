"""examples/adamw agrees with torch.optim.AdamW."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from support.examples import marks
from support.projects import load_library

pytestmark = marks("adamw")

SHAPES = [(33, 17), (17,), (), (0,), (8, 3, 5, 5), (5000,)] * 10
SETTINGS = {"lr": 0.02, "betas": (0.8, 0.99), "eps": 1e-6, "weight_decay": 0.1}


def train(update, device, dtypes, shapes=SHAPES):
    """torch keeps float32 copies, which are rounded as ours are after each step."""
    params = [
        torch.randn(shape).to(device, dtypes[at % len(dtypes)])
        for at, shape in enumerate(shapes)
    ]
    m, v = ([torch.zeros_like(p, dtype=torch.float32) for p in params] for _ in "mv")
    theirs = [p.to(torch.float32, copy=True) for p in params]
    optimizer = torch.optim.AdamW(theirs, **SETTINGS)
    for step in range(1, 6):
        grads = [torch.randn_like(p) for p in params]
        for copy, p, grad in zip(theirs, params, grads, strict=True):
            copy.copy_(p).grad = grad.float()
        optimizer.step()
        update(params, m, v, grads, step, 0.02, 0.8, 0.99, 1e-6, 0.1)
        assert_close(
            params, [t.to(p.dtype) for t, p in zip(theirs, params, strict=True)]
        )
    assert_close(m, [optimizer.state[p]["exp_avg"] for p in theirs])
    assert_close(v, [optimizer.state[p]["exp_avg_sq"] for p in theirs])


@pytest.mark.parametrize(
    "dtypes", [[torch.float32], [torch.bfloat16], [torch.bfloat16, torch.float32] * 2]
)
def test_steps_follow_torch(device, dtypes):
    train(load_library("adamw").foreach_update, device, dtypes)


def test_a_compiled_step_is_not_compiled_again_for_each_count():
    counter = CompileCounterWithBackend("aot_eager")
    update = torch.compile(
        load_library("adamw").foreach_update, backend=counter, fullgraph=True
    )
    train(update, "cpu", [torch.float32], SHAPES[:2])
    assert counter.frame_count <= 2


def test_a_step_of_zero_changes_nothing():
    p, m, v, g = ([torch.ones(3), torch.ones(2)] for _ in range(4))
    with pytest.raises(RuntimeError, match="steps count from 1"):
        load_library("adamw").foreach_update(p, m, v, g, 0)
    assert torch.cat(p + m + v).eq(1).all()
