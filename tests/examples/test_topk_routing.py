"""examples/topk_routing agrees with a softmax and a stable sort."""

import pytest
import torch

from benchmarks.recipes import routed
from support.examples import marks
from support.projects import load_library

pytestmark = marks("topk_routing")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "k"), [(8, 2), (67, 8), (5, 5)])
def test_weights_experts_and_gradients(device, dtype, renormalize, experts, k):
    logits = torch.randn(37, experts).to(device, dtype)
    logits[0] = 1  # Ties go to the first.
    logits[1, 1:] = -torch.inf  # No expert is taken twice, even with a weight of zero.
    logits.requires_grad_()
    ours = load_library("topk_routing").route(logits, k, renormalize)
    expected = routed(logits, k, renormalize)
    torch.testing.assert_close(ours, expected)
    seed = torch.randn_like(ours[0])
    gradients = (
        torch.autograd.grad(each[0], logits, seed) for each in (ours, expected)
    )
    torch.testing.assert_close(*gradients)


def test_more_experts_than_there_are(device):
    with pytest.raises(RuntimeError, match="k must be from 1 to the number of experts"):
        load_library("topk_routing").route(torch.ones(2, 3, device=device), 4)
