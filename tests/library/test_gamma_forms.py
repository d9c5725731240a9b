"""The gamma functions' promotion, in-place and out= forms, and derivatives."""

import functools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import opforge_ops
from support.gamma_oracle import FLOATS, exact

POINTS = [-6.3, -1.75, -0.4, 0.3, 1.0, 1.46, 4.5, 11.9, 12.1, 80.0]

# An order, the op, and its in-place form.
every_op = pytest.mark.parametrize(
    ("n", "op", "op_"),
    [
        (0, opforge_ops.digamma, opforge_ops.digamma_),
        (1, opforge_ops.trigamma, opforge_ops.trigamma_),
        *(
            (
                n,
                functools.partial(opforge_ops.polygamma, n),
                functools.partial(opforge_ops.polygamma_, n=n),
            )
            for n in (0, 1, 2, 3)
        ),
    ],
    ids=["digamma", "trigamma", *(f"polygamma{n}" for n in range(4))],
)


def assert_is_polygamma(got, n, x, factor=1):
    values = [factor * float(exact(n, point)[0]) for point in x.tolist()]
    expected = torch.tensor(values, dtype=torch.float64).to(x.dtype)
    rtol = max(4 * torch.finfo(x.dtype).eps, 1e-12)
    atol = torch.finfo(x.dtype).smallest_normal
    torch.testing.assert_close(got.cpu(), expected, rtol=rtol, atol=atol)


@every_op
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64], ids=str
)
def test_integers_give_the_default_float_dtype(n, op, op_, dtype, device):
    x = torch.tensor([1, 2, 7, 100], device=device).to(dtype)
    assert_is_polygamma(op(x), n, x.to(torch.get_default_dtype()))
    with pytest.raises(RuntimeError, match="cast"):
        op_(x)


@every_op
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_in_place_and_out_forms_give_the_same_values(n, op, op_, dtype, device):
    x = torch.tensor(POINTS, dtype=dtype, device=device)
    expected, out = op(x), torch.empty_like(x)
    assert op(x, out=out) is out
    assert op_(x) is x
    assert torch.equal(out, expected)
    assert torch.equal(x, expected)


@every_op
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradient_is_the_next_order(n, op, op_, dtype, device):
    x = torch.tensor(POINTS, dtype=dtype, device=device, requires_grad=True)
    op(x).backward(torch.full_like(x, -2))
    assert_is_polygamma(x.grad, n + 1, x, factor=-2)


@every_op
def test_in_place_gradient_uses_the_original_input(n, op, op_, device):
    x = torch.tensor(POINTS, dtype=torch.float64, device=device, requires_grad=True)
    op_(x.clone()).sum().backward()
    assert_is_polygamma(x.grad, n + 1, x)


@every_op
def test_tangent_is_the_next_order(n, op, op_, device):
    x = torch.tensor(POINTS, dtype=torch.float64, device=device)
    _, tangent = torch.func.jvp(op, (x,), (torch.full_like(x, 3),))
    assert_is_polygamma(tangent, n + 1, x, factor=3)


@every_op
def test_repeated_gradients_climb_the_orders(n, op, op_, device):
    x = torch.tensor(POINTS, dtype=torch.float64, device=device, requires_grad=True)
    y = op(x)
    for order in range(n + 1, n + 5):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert_is_polygamma(y, order, x)


@every_op
def test_derivatives_match_finite_differences(n, op, op_, device):
    x = torch.tensor(POINTS, dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(op, x, check_forward_ad=True)
    assert gradgradcheck(op, x, check_fwd_over_rev=True)
