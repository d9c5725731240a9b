"""The indexed ops' derivatives of every kind, and how they trace."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck

import opforge_ops
from support.indexed_calls import NAMES, calls

TRUE_DERIVATIVES = [name for name in NAMES if not name.endswith(("padded", "scaled"))]
every_call = pytest.mark.parametrize("name", NAMES)


def tracked(call):
    return [tensor.requires_grad_() for tensor in call.floats]


@pytest.mark.parametrize("name", TRUE_DERIVATIVES)
def test_both_modes_agree_with_finite_differences(device, name):
    call = calls(device)[name]
    assert gradcheck(
        call.of_floats,
        tracked(call),
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )


@every_call
def test_second_derivatives_agree_with_finite_differences(device, name):
    call = calls(device)[name]
    floats = tracked(call)
    assert gradgradcheck(call.of_floats, floats, check_fwd_over_rev=True)


def test_third_derivatives_of_weighted_bags_agree_with_finite_differences(device):
    call = calls(device)["bag sum"]

    def gradients(*floats):
        loss = call.of_floats(*floats).square().sum()
        return torch.autograd.grad(loss, floats, create_graph=True)

    assert gradgradcheck(
        gradients, tracked(call), check_fwd_over_rev=True, fast_mode=True
    )


@pytest.mark.parametrize("name", TRUE_DERIVATIVES)
def test_torch_func_gives_the_same_jacobian_both_ways(device, name):
    call = calls(device)[name]
    expected = torch.autograd.functional.jacobian(call.of_floats, tuple(call.floats))
    positions = tuple(range(len(call.floats)))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        actual = transform(call.of_floats, positions)(*call.floats)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["index_add", "scatter_add"])
def test_an_in_place_sum_is_differentiable(device, name):
    call = calls(device)[name]
    _, dim, index, _ = call.arguments

    def function(x, source):
        return getattr(opforge_ops, f"{name}_")(
            x * 1, dim, index, source, **call.keywords
        )

    assert gradcheck(function, tracked(call), check_forward_ad=True)


@every_call
def test_opcheck_passes(device, name):
    call = calls(device)[name]
    tracked(call)
    overload = getattr(torch.ops.opforge_ops, call.op).default
    torch.library.opcheck(overload, call.arguments, call.keywords)


@every_call
def test_one_compiled_program_serves_every_size(device, name):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    first = calls(device)[name]

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def function(*arguments):
        return getattr(opforge_ops, first.op)(*arguments, **first.keywords)

    compiled = []
    for sizes in [(5, 57, 10), (9, 83, 13)]:
        call = calls(device, sizes=sizes)[name]
        expected = call.with_gradients()
        floats = tracked(call)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            result = function(*call.arguments)
        actual = result, *torch.autograd.grad(result, floats, result.detach())
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        compiled.append(counter.frame_count)
    assert compiled[0] == compiled[1]


def test_inductor_runs_a_model_of_them(device):
    def loss(table, factors, index, offsets):
        bags = opforge_ops.embedding_bag(table, index, offsets, "sum", factors)
        rows = opforge_ops.embedding(table, index)
        total = opforge_ops.index_add_(table * 2, 0, index, rows.sin())
        return bags.square().sum() + total.square().sum()

    table, index, offsets, _, factors = calls(device)["bag sum"].arguments
    floats = table.requires_grad_(), factors.requires_grad_()
    ours, eager = (
        torch.autograd.grad(function(*floats, index, offsets), floats)
        for function in (torch.compile(loss, fullgraph=True), loss)
    )
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "bincount"])
def test_meta_tensors_get_the_same_shapes(name):
    torch.manual_seed(0)
    real, meta = (calls(place)[name].with_gradients() for place in ("cpu", "meta"))
    assert [tensor.shape for tensor in meta] == [tensor.shape for tensor in real]


def test_only_an_op_that_waits_for_a_size_is_kept_out_of_cuda_graphs():
    names = ("bincount", "_bincount", "index_add", "gather", "embedding_bag")
    tags = {name: getattr(torch.ops.opforge_ops, name).default.tags for name in names}
    unsafe = [name for name in names if torch.Tag.cudagraph_unsafe in tags[name]]
    assert unsafe == ["bincount", "_bincount"]
