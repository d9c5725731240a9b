"""Drawn calls have torch's results and gradients, or are refused by both."""

import os

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import opforge_ops
from support.drawn_calls import FAMILIES, Draw

CALLS = int(os.environ.get("OPFORGE_TEST_KERNELS", 120))

pytestmark = pytest.mark.filterwarnings("ignore:.*is in beta")


def is_differentiable(name, arguments):
    """Less what torch refuses or gets wrong, which test_differences.py has."""
    if name in ("put", "index_put"):
        return arguments[-1]
    if name == "scatter_reduce":
        return arguments[2].shape == arguments[3].shape
    return name != "histc" and arguments[0].dtype == torch.float64


def outcome(name, arguments, device):
    """The results and the gradients, or None for a refusal."""
    moved = tree_map_only(torch.Tensor, lambda x: x.detach().to(device), arguments)
    # Only the first tensor has a gradient where a later one is a weight or a sample.
    count = 1 if name.startswith(("nll", "fractional")) else None
    leaves = [x for x in moved if torch.is_tensor(x) and x.is_floating_point()][:count]
    leaves = leaves if is_differentiable(name, arguments) else []
    for leaf in leaves:
        leaf.requires_grad_()
    try:
        results = tree_leaves(getattr(torch.ops.aten, name)(*moved))
    except (RuntimeError, IndexError, ValueError):
        return None
    if leaves:
        y = results[0]
        seed = torch.arange(y.numel()).view(y.shape).cos().to(y)
        results += torch.autograd.grad(y, leaves, seed, materialize_grads=True)
    return [each.detach().cpu() for each in results]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_drawn_call_is_as_in_torch(device, family, set_threads):
    set_threads(1)  # Where torch's stores collide, the last then wins.
    taken = 0
    for seed in range(CALLS):
        torch.manual_seed(seed)
        name, *arguments = family(Draw(seed))
        theirs = outcome(name, arguments, "cpu")
        if theirs is None and device == "cuda":
            continue  # Bad data is reported later there.
        with opforge_ops.override(strict=True):
            ours = outcome(name, arguments, device)
        shown = [getattr(each, "shape", each) for each in arguments]
        assert (ours is None) == (theirs is None), (seed, name, shown)
        taken += theirs is not None
        torch.testing.assert_close(
            ours,
            theirs,
            equal_nan=True,
            msg=lambda details: f"{seed} {name} {shown}: {details}",  # noqa: B023
        )
    assert taken > CALLS // 4
