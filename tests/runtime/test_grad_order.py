"""An op has derivatives up to its grad_order. Asking for a higher one raises."""

import pytest
import torch
from torch.autograd import forward_ad

from support.comparisons import (
    SECOND_DERIVATIVES,
    assert_alike,
    gradients,
    saved_by,
    tangents,
)
from support.projects import load_library

pytestmark = pytest.mark.xdist_group("orders")
KINDS = ["pointwise", "kernel", "composite"]


@pytest.fixture(scope="module")
def orders():
    return load_library("orders")


@pytest.fixture
def inputs():
    return [torch.rand(3, dtype=torch.float64) + 0.5 for _ in "xy"]


def formula(x, y):
    return x.sin() * y


def refused(name, order):
    return pytest.raises(RuntimeError, match=f"{name}.* its grad_order is {order}")


def jacobians(call, inputs):
    return torch.func.jacrev(call)(*inputs), torch.func.jacfwd(call)(*inputs)


@pytest.mark.parametrize("name", [f"{kind}0" for kind in KINDS])
def test_at_0_the_call_works_and_a_derivative_raises(orders, inputs, name):
    op, (x, y) = getattr(orders, name), inputs
    for measure in tangents, jacobians:
        with refused(name, 0):
            assert_alike(measure, op, formula, inputs)
    result = op(x, y.requires_grad_())
    torch.testing.assert_close(result, formula(x, y))
    assert not saved_by(op, x, y)
    with refused(name, 0):
        result.sum().backward()


def test_at_0_an_in_place_form_does_not_keep_the_old_history(orders, inputs):
    x, y = inputs
    result = orders.pointwise0_(x.requires_grad_().clone(), y)
    with refused("pointwise0", 0):
        result.sum().backward()


def test_at_0_a_gradient_that_does_not_pass_through_the_op_works(orders, inputs):
    x, y = (each.requires_grad_() for each in inputs)
    [found] = torch.autograd.grad((orders.kernel0(x, x) * y).sum(), y)
    torch.testing.assert_close(found, formula(x, x))
    assert not orders.scale_by_constant0(x.detach(), y).requires_grad


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("measure", [gradients, tangents, jacobians])
def test_at_1_first_derivatives_work(orders, inputs, kind, measure):
    assert_alike(measure, getattr(orders, f"{kind}1"), formula, inputs)


@pytest.mark.parametrize("name", [f"{kind}1" for kind in KINDS])
@pytest.mark.parametrize("modes", SECOND_DERIVATIVES)
def test_at_1_second_derivatives_raise(orders, inputs, name, modes):
    with refused(name, 1):
        assert_alike(SECOND_DERIVATIVES[modes], getattr(orders, name), formula, inputs)


@pytest.mark.parametrize("name", [f"{kind}1" for kind in KINDS])
def test_at_1_a_recorded_derivative_raises_only_if_differentiated(orders, inputs, name):
    op, x, y = getattr(orders, name), inputs[0].requires_grad_(), inputs[1]
    [gradient] = torch.autograd.grad(op(x, y).sum(), x, create_graph=True)
    with forward_ad.dual_level():
        result = op(forward_ad.make_dual(x, torch.ones_like(x)), y)
        tangent = forward_ad.unpack_dual(result).tangent
    for found in gradient, tangent:
        torch.testing.assert_close(found, x.cos() * y)
        with refused(name, 1):
            found.sum().backward()
    with refused(name, 1):
        torch.func.grad(lambda a: torch.func.grad(lambda b: op(b, y).sum())(a).sum())(x)


@pytest.mark.parametrize("modes", SECOND_DERIVATIVES)
def test_a_kernel_that_inlines_an_op_has_its_own_order(orders, inputs, modes):
    assert_alike(SECOND_DERIVATIVES[modes], orders.inlining2, formula, inputs)


def test_a_pointwise_caller_needs_the_callee_from_the_second_order(orders, inputs):
    for measure in gradients, tangents, jacobians:
        assert_alike(measure, orders.calling2, formula, inputs)
    with refused("pointwise0", 0):
        twice = SECOND_DERIVATIVES["reverse over reverse"]
        assert_alike(twice, orders.calling2, formula, inputs)
