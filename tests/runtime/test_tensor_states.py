"""Every kind of op, on tensors in the odd states that torch can leave them in."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.graph import allow_mutation_on_saved_tensors, saved_tensors_hooks
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opforge_ops


def rows(x):
    return torch.tensor([2, 0, 2], device=x.device)


def cells(x):
    return rows(x)[:, None].repeat(1, 4)


# Each takes the library or torch, and two tensors of shape (3, 4).
CALLS = {
    "pointwise": lambda ops, x, y: ops.remainder(x, y),
    "kernel": lambda ops, x, y: ops.index_add(x, 0, rows(x), y),
    "corner": lambda ops, x, y: ops.scatter_add(x, 0, cells(x)[:2, :3], y[:2, :3]),
    "composite": lambda ops, x, y: ops.gather(x, 0, cells(x)) + y,
    "list": lambda ops, x, y: ops.stack([x, y], 1),
    "views": lambda ops, x, y: ops.unbind(x, 0)[1] + y,
}
WRITES = {
    "pointwise": lambda ops, x, y: ops.remainder_(x, y),
    "kernel": lambda ops, x, y: ops.index_add_(x, 0, rows(x), y),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@pytest.fixture
def pair(device):
    """Eighths, whose sums are exact in any order."""
    return [torch.randint(1, 64, (3, 4), device=device) / 8 for _ in range(2)]


def gradients(function, pair):
    leaves = [each.clone().requires_grad_() for each in pair]
    return torch.autograd.grad(function(*leaves).square().sum(), leaves)


@every_call
def test_a_negated_view_is_read_by_its_value(call, pair):
    x, y = pair
    assert_close(call(opforge_ops, x._neg_view(), y._neg_view()), call(torch, -x, -y))


@every_write
def test_a_negated_view_is_written_by_its_value(write, pair):
    x, y = pair
    expected = -write(torch.Tensor, -x, y)
    write(opforge_ops, x._neg_view(), y)
    assert_close(x, expected)


@every_call
def test_a_zero_tensor_reads_as_zeros(call, pair):
    x, y = pair
    zeros = torch._efficientzerotensor(x.shape, device=x.device)
    assert_close(call(opforge_ops, zeros, y), call(torch, x * 0, y))


@every_write
def test_a_write_to_a_lazy_clone_spares_the_original(write, pair):
    x, y = pair
    before, clone = x.clone(), x._lazy_clone()
    write(opforge_ops, clone, y)
    assert_close(x, before)
    assert_close(clone, write(torch.Tensor, before, y))


@pytest.mark.parametrize("name", ["pointwise", "kernel"])
@pytest.mark.parametrize("offset", [0, 1])
def test_a_freed_storage_is_refused(name, offset, pair):
    x, y = pair
    freed = torch.stack([y, y])[offset]
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"(other|source) .* storage has been freed"):
        CALLS[name](opforge_ops, x, freed)


@every_call
def test_inference_tensors_serve_in_and_after_inference_mode(call, pair):
    expected = call(torch, *pair)
    with torch.inference_mode():
        x, y = (each.clone() for each in pair)
        inside = call(opforge_ops, x, y)
    assert inside.is_inference()
    assert_close(inside, expected)
    assert_close(call(opforge_ops, x, y), expected)


@every_write
def test_a_write_in_inference_mode_bumps_a_normal_tensors_version(write, pair):
    x, y = pair
    version = x._version
    with torch.inference_mode():
        write(opforge_ops, x, y)
    assert x._version == version + 1


@every_call
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_give_torchs_gradients(call, pair, reentrant):
    leaves = [each.clone().requires_grad_() for each in pair]
    result = checkpoint(call, opforge_ops, *leaves, use_reentrant=reentrant)
    result.square().sum().backward()
    expected = gradients(lambda x, y: call(torch, x, y), pair)
    assert_close([leaf.grad for leaf in leaves], expected)


@every_call
def test_a_hook_may_unpack_another_layout(call, pair):
    def unpack(saved):
        return torch.stack([saved, saved], -1)[..., 1]

    with saved_tensors_hooks(torch.Tensor.detach, unpack):
        actual = gradients(lambda x, y: call(opforge_ops, x, y), pair)
    assert_close(actual, gradients(lambda x, y: call(torch, x, y), pair))


@every_write
def test_saved_tensors_may_be_overwritten_where_torch_allows_it(write, pair):
    def function(ops, x, y):
        x = x * 1
        product = x * y
        return product + write(ops, x, y)

    with allow_mutation_on_saved_tensors():
        actual = gradients(lambda x, y: function(opforge_ops, x, y), pair)
        expected = gradients(lambda x, y: function(torch.Tensor, x, y), pair)
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["pointwise", "kernel", "composite"])
def test_a_retained_graph_runs_again_and_a_freed_one_says_so(name, pair):
    leaves = [each.clone().requires_grad_() for each in pair]
    result, theirs = (CALLS[name](ops, *leaves) for ops in (opforge_ops, torch))
    expected = torch.autograd.grad(theirs, leaves, pair[0])
    for retains in (True, False):
        actual = torch.autograd.grad(result, leaves, pair[0], retain_graph=retains)
        assert_close(actual, expected)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        torch.autograd.grad(result, leaves, pair[0])


def test_a_tangent_found_by_transposing_survives_a_checkpoint(composites):
    x, rate, tangent = (torch.rand(3, requires_grad=True) for _ in range(3))

    def function(x):
        with_tangent = composites.grown(rate, forward_ad.make_dual(x, tangent))
        return forward_ad.unpack_dual(with_tangent).tangent

    with forward_ad.dual_level():
        result = checkpoint(function, x, use_reentrant=False)
        assert_close(result, tangent * rate.exp())
        assert_close(torch.autograd.grad(result.sum(), tangent)[0], rate.exp())


def test_deterministic_mode_adds_no_pass_over_a_result(pair):
    index = rows(pair[0])
    torch.use_deterministic_algorithms(True)
    try:
        with profile(activities=[ProfilerActivity.CPU]) as recorded:
            result = opforge_ops.index_select(pair[0], 0, index)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "aten::fill_" not in {event.name for event in recorded.events()}
    assert_close(result, pair[0][index])
