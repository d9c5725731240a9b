"""examples/real_ops agrees with plain torch, with no derivatives.yaml."""

from functools import partial

import pytest
import torch

from benchmarks import formulas
from support.comparisons import (
    SECOND_DERIVATIVES,
    assert_alike,
    gradients,
    of_floats,
    placed,
    saved_by,
    tangents,
)
from support.projects import assert_identical, load_library
from support.real_cases import CALLS, case, rand

pytestmark = pytest.mark.xdist_group("real_ops")


@pytest.fixture(scope="module")
def real_ops():
    return load_library("real_ops")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("measure", [gradients, tangents])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_first_derivatives(real_ops, device, name, measure, dtype):
    assert_alike(measure, *case(real_ops, name, device, dtype))


@pytest.mark.parametrize("modes", SECOND_DERIVATIVES)
@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives(real_ops, device, name, modes):
    assert_alike(SECOND_DERIVATIVES[modes], *case(real_ops, name, device))


@pytest.mark.parametrize("name", CALLS)
def test_each_gradient_can_be_asked_for_alone(real_ops, device, name):
    op, formula, arguments = case(real_ops, name, device)
    for at in range(len(of_floats(op, arguments)[1])):
        assert_alike(partial(gradients, wanted=[at]), op, formula, arguments)


@pytest.mark.parametrize("name", CALLS)
def test_gradients_have_the_same_bits_on_any_threads(
    real_ops, device, set_threads, name
):
    op, _, arguments = case(real_ops, name, device, torch.float32)
    runs = []
    for threads in (1, 3):
        set_threads(threads)
        runs.append(gradients(*of_floats(op, arguments))[1])
    for first, second in zip(*runs, strict=True):
        assert_identical(first, second)


def test_halves_may_meet_float32_weights(real_ops, device):
    x, weight = rand(300, 37).to(device, torch.bfloat16), rand(37).float().to(device)
    assert_alike(gradients, real_ops.rms_norm, formulas.rms_norm, [x, weight])


def test_a_weight_gradient_in_halves_is_rounded_once(real_ops, device):
    x = torch.ones(4096, 8, dtype=torch.bfloat16, device=device)
    weight = x[0].clone().requires_grad_()
    real_ops.rms_norm(x, weight, 0.0).sum().backward()
    assert weight.grad.tolist() == [4096] * 8


@pytest.mark.parametrize("shape", [(0, 5), (4, 0)])
def test_an_empty_input_gives_zero_gradients(real_ops, device, shape):
    inputs = placed([rand(*shape), rand(shape[1])], torch.float32, device)
    found = gradients(*of_floats(real_ops.rms_norm, inputs))[1]
    torch.testing.assert_close(found, tuple(map(torch.zeros_like, inputs)))


def test_the_in_place_form_has_the_same_gradients(real_ops, device):
    _, formula, arguments = case(real_ops, "rotary in part", device)

    def op(x, *others):
        return real_ops.rotary_(x.clone(), *others)

    assert_alike(gradients, op, formula, arguments)


def test_a_third_derivative_is_an_error(real_ops, device):
    x = rand(2, 4).to(device).requires_grad_()
    y = real_ops.silu_and_mul(x)
    for _ in range(2):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    message = "'silu_and_mul' has derivatives up to the second order"
    with pytest.raises(RuntimeError, match=message):
        torch.autograd.grad(y.sum(), x)
    with pytest.raises(RuntimeError, match=message):
        jacobian = torch.func.jacfwd
        jacobian(jacobian(jacobian(real_ops.silu_and_mul)))(x.detach())


@pytest.mark.parametrize("name", ["rms_norm", "causal_conv1d", "lif"])
def test_only_arguments_and_row_statistics_are_saved(real_ops, name):
    op, _, arguments = case(real_ops, name, "cpu")
    call, inputs = of_floats(op, arguments)
    saved = saved_by(call, *(x.requires_grad_() for x in inputs))
    given = {x.data_ptr() for x in inputs}
    assert given <= {x.data_ptr() for x in saved}
    others = [x.shape for x in saved if x.data_ptr() not in given]
    assert others == ([inputs[0].shape[:-1]] if name == "rms_norm" else [])


@pytest.mark.parametrize("name", ["rotary", "roi_align"])
def test_an_input_is_not_saved_for_a_gradient_that_is_linear(real_ops, name):
    op, _, (x, *others) = case(real_ops, name, "cpu")
    saved = saved_by(op, x.requires_grad_(), *others)
    assert saved and x.data_ptr() not in [tensor.data_ptr() for tensor in saved]


def test_roi_align_spreads_infinities_and_nans(real_ops, device):
    x = torch.zeros(1, 4, 4, 4, device=device, requires_grad=True)
    rois = torch.tensor([[0, 1.0, 1, 2, 2]] * 2, device=device)
    seeds = [[torch.inf, torch.inf, torch.nan, 4], [1, -torch.inf, 1, 8]]
    y = real_ops.roi_align(x, rois, 1.0, 1, 1, 1, False)
    y.backward(torch.tensor(seeds, device=device).view_as(y))
    expected = torch.zeros_like(x)
    sums = torch.tensor([torch.inf, torch.nan, torch.nan, 3], device=device)
    expected[0, :, 1:3, 1:3] = sums.view(4, 1, 1)
    torch.testing.assert_close(x.grad, expected, equal_nan=True)


@pytest.mark.parametrize("name", ["roi_align", "roi_align adaptive"])
def test_roi_align_agrees_with_torchvision(real_ops, device, name):
    theirs = pytest.importorskip("torchvision.ops").roi_align
    op, _, arguments = case(real_ops, name, device)

    def formula(x, rois, scale, ph, pw, ratio, aligned):
        return theirs(x, rois, (ph, pw), scale, ratio, aligned)

    assert_alike(partial(gradients, wanted=[0]), op, formula, arguments)


@pytest.mark.parametrize("name", ["rms_norm", "rotary", "causal_conv1d", "lif"])
def test_gradients_survive_tracing(real_ops, device, name):
    op, formula, arguments = case(real_ops, name, device)
    torch.compiler.reset()
    traced = torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=True)
    for wanted in (None, [0]):
        assert_alike(partial(gradients, wanted=wanted), traced, formula, arguments)


def test_each_sample_of_a_batch_gets_its_own_gradient(real_ops, device):
    def by_sample(call, inputs):
        gradient = torch.func.grad(lambda x, w: call(x, w)[0].square().sum(), (0, 1))
        return torch.vmap(gradient, (0, None))(*inputs)

    assert_alike(by_sample, *case(real_ops, "rms_norm", device))
