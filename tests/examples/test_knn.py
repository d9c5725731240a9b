"""examples/knn agrees with all the distances, sorted."""

import pytest
import torch

from benchmarks.recipes import nearest
from opforge.bench.timing import CpuMeter
from support.examples import marks
from support.projects import load_library

pytestmark = marks("knn")


@pytest.mark.parametrize("k", [1, 8, 40])
def test_distances_indices_and_gradients(device, k):
    # Whole numbers make exact ties, of which the first point must come first.
    clouds = [torch.randint(-4, 5, (2, n, 3), device=device).float() for n in (37, 100)]
    clouds = [cloud.requires_grad_() for cloud in clouds]
    ours, expected = load_library("knn").knn(*clouds, k), nearest(*clouds, k)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    seed = torch.randint_like(ours[0], 5)
    gradients = (
        torch.autograd.grad(each[0], clouds, seed) for each in (ours, expected)
    )
    torch.testing.assert_close(*gradients)


def test_nothing_is_allocated_for_each_pair():
    clouds = [torch.randn(1, 1000, 3, requires_grad=True) for _ in range(2)]
    knn = load_library("knn").knn
    assert CpuMeter().peak_bytes(lambda: knn(*clouds, 8)[0].sum().backward()) < 1000**2
