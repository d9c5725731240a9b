"""Gradients of every order, in both modes."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from support.projects import assert_identical

CASES = {
    "square": lambda s, a, b: s.square(a),
    "broadcast": lambda s, a, b: s.blend(a, b, alpha=0.5),
    "number second": lambda s, a, b: s.blend(a, 1.5),
    "number first": lambda s, a, b: s.blend(1.5, b),
    "saved result": lambda s, a, b: s.grow(a),
    "helper with a branch": lambda s, a, b: s.mish(a - 1),
    "untaken NaN": lambda s, a, b: s.safe_root(a - 1),
    "loop and check": lambda s, a, b: s.iterated_root(a),
    "two results": lambda s, a, b: s.polar(a, b),
    "one of two results": lambda s, a, b: s.polar(a, b)[1],
    "constant result": lambda s, a, b: s.split(a)[1],
    "optional absent": lambda s, a, b: s.affine(a, shift=1),
    "optional present": lambda s, a, b: s.affine(a, b),
    "static": lambda s, a, b: s.penalty(a - 1, "l1", negate=True),
    "calls itself": lambda s, a, b: s.penalty(a, power=4),
    "list and string": lambda s, a, b: s.clip([0.8, 1.2], a),
    "in place": lambda s, a, b: s.blend_(a + 0, b),
    "in place, saved result": lambda s, a, b: s.grow_(a + 0),
    "in place on itself": lambda s, a, b: s.blend_(y := a + 0, y),
    "in place, reordered": lambda s, a, b: s.clip_(a + 0, [0.8, 1.2]),
    "in place on a view": lambda s, a, b: (y := a + 0, s.grow_(y[1]))[0],
    "in place on a constant": lambda s, a, b: s.blend_(torch.ones_like(a), b),
    "in place, ending a history": lambda s, a, b: s.gated_(a + 0, b) + a,
}


@pytest.fixture
def inputs(device):
    options = {"dtype": torch.float64, "device": device}
    return tuple(
        (torch.rand(shape, **options) + 0.5).requires_grad_()
        for shape in ((2, 3), (3,))
    )


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(func.name())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", CASES)
def test_derivatives_match_finite_differences(samples, inputs, case):
    def function(a, b):
        return CASES[case](samples, a, b)

    batched = case != "loop and check"  # gradcheck's own batching cannot test a tensor.
    assert gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=batched
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_the_fifth_derivative_is_right(samples, inputs):
    x = inputs[0]
    ours, torchs = samples.mish(x), x * torch.tanh(torch.log1p(x.exp()))
    for _ in range(5):
        ours, torchs = (
            torch.autograd.grad(y.sum(), x, create_graph=True)[0]
            for y in (ours, torchs)
        )
    torch.testing.assert_close(ours, torchs)


def test_the_backward_is_one_node_and_one_kernel(samples, device):
    a, b = (torch.rand(9, device=device, requires_grad=True) for _ in range(2))
    x, y = samples.polar(a, b)
    assert x.grad_fn is y.grad_fn and x.grad_fn.name() == "PolarBackward"
    assert [
        node.variable is leaf
        for (node, _), leaf in zip(x.grad_fn.next_functions, (a, b), strict=True)
    ] == [True] * 2
    seed = torch.ones_like(a)
    with Recorder() as recorder:
        torch.autograd.grad((x, y), (a, b), (seed, seed))
    assert [name for name in recorder.calls if "detach" not in name] == [
        "samples::_polar_fused_backward"
    ]


def test_a_gradient_that_passes_through_runs_no_kernel(samples, inputs):
    fraction = samples.split(inputs[0])[1]
    seed = torch.rand_like(fraction)
    assert (
        torch.autograd.grad(fraction, inputs[0], seed)[0].data_ptr() == seed.data_ptr()
    )


def test_only_what_wanted_formulas_name_is_saved(samples, inputs):
    a, b = inputs
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t) or t, lambda t: t
    ):
        samples.blend(a, b.detach())
    assert [t.data_ptr() for t in saved] == [b.data_ptr()]


def test_saved_tensors_go_through_hooks_and_checkpoints(samples, inputs):
    def function(a, b):
        return samples.grow(samples.blend(a, b)).sum()

    expected = torch.autograd.grad(
        (inputs[0] * inputs[1] + inputs[1]).exp().sum(), inputs
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda t: -t.detach(), lambda t: -t):
        hooked = function(*inputs)
    for loss in (hooked, checkpoint(function, *inputs, use_reentrant=False)):
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)


def test_saved_tensors_are_freed(samples, inputs):
    y = samples.grow(inputs[0])
    y.sum().backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        y.sum().backward()
    gc.disable()
    try:
        result = weakref.ref(samples.grow(inputs[0]))
        assert result() is None
    finally:
        gc.enable()


def test_a_long_graph_is_freed_without_overflowing_the_stack(samples):
    y = torch.ones(1, requires_grad=True)
    for _ in range(200_000):
        y = samples.square(y)
    assert y.item() == 1
    del y


def test_a_gradient_with_stride_zero_gives_the_values_of_its_copy(samples, device):
    x = torch.randn(33, 17, device=device).t().requires_grad_()
    [expanded] = torch.autograd.grad(samples.mish(x).sum(), x)
    assert_identical(
        expanded, torch.autograd.grad(samples.mish(x), x, torch.ones_like(x))[0]
    )


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_return_to_each_inputs_dtype_shape_and_device(
    samples, device, create_graph
):
    a = torch.randint(9, (4, 3), device=device).bfloat16().requires_grad_()
    b = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    actual = torch.autograd.grad(
        samples.blend(a, b).sum(), (a, b), create_graph=create_graph
    )
    assert_identical(actual[0], torch.full_like(a, 2))
    assert_identical(actual[1], (a + 1).sum().double().cpu())


def test_results_without_a_derivative_need_no_gradient(samples, inputs):
    assert [y.requires_grad for y in samples.split(inputs[0])] == [False, True]
    assert not samples.exceeds(inputs[0].float(), 1).requires_grad
    assert not samples.gated(inputs[0], inputs[1].detach()).requires_grad


def test_a_forward_formula_is_used_where_there_is_one(samples, inputs):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(inputs[0], torch.ones_like(inputs[0]))
        assert (forward_ad.unpack_dual(samples.twice(dual)).tangent == 3).all()


def test_a_results_tangent_is_its_own(samples, inputs):
    with forward_ad.dual_level():
        tangent = torch.ones_like(inputs[0])
        samples.split(forward_ad.make_dual(inputs[0].detach(), tangent))[1].mul_(5)
        assert (tangent == 1).all()
