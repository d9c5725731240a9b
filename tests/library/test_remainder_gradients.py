"""The derivatives of remainder and fmod."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import opforge_ops
from support.remainder_oracle import FLOATS, quotient

both_ops = pytest.mark.parametrize("name", ["remainder", "fmod"])
fused_and_not = pytest.mark.parametrize("create_graph", [False, True])


def leaf(values, device, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, device=device, requires_grad=True)


def near_multiples(dtype, device):
    """Pairs of every sign whose rounded quotient is often past the exact one."""
    pairs = [
        (sign_a * k * b, sign_b * b)
        for k in (0, 1, 3, 10, 49, 100)
        for b in (0.1, 0.3, 0.7, 1.1, 2.0)
        for sign_a in (-1, 1)
        for sign_b in (-1, 1)
    ]
    return [leaf(column, device, dtype) for column in zip(*pairs, strict=True)]


def quotients(name, a, b):
    return [quotient(name, *pair) for pair in zip(a.tolist(), b.tolist(), strict=True)]


@both_ops
@fused_and_not
def test_a_tenth_fits_into_one_nine_times(name, create_graph, device):
    b = leaf(0.1, device)
    y = getattr(opforge_ops, name)(torch.ones_like(b), b)
    assert torch.autograd.grad(y, b, create_graph=create_graph)[0].item() == -9


@both_ops
@fused_and_not
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradient_uses_the_exact_quotient(name, dtype, create_graph, device):
    a, b = near_multiples(dtype, device)
    y = getattr(opforge_ops, name)(a, b)
    grad_a, grad_b = torch.autograd.grad(
        y, (a, b), torch.full_like(y, 2), create_graph=create_graph
    )
    assert grad_a.tolist() == [2] * len(a)
    assert grad_b.tolist() == [-2 * q for q in quotients(name, a, b)]


@both_ops
@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**1000], ids=["tiny", "huge"])
def test_gradient_keeps_its_sign_at_extreme_sizes(name, scale, device):
    a = leaf([7 * scale, -7 * scale, 7 * scale, -7 * scale], device)
    b = leaf([2 * scale, 2 * scale, -2 * scale, -2 * scale], device)
    getattr(opforge_ops, name)(a, b).sum().backward()
    assert b.grad.tolist() == [-q for q in quotients(name, a, b)]


@both_ops
def test_tangent_uses_the_exact_quotient(name, device):
    a, b = (x.detach() for x in near_multiples(torch.float64, device))
    tangents = torch.full_like(a, 5), torch.ones_like(b)
    _, tangent = torch.func.jvp(getattr(opforge_ops, name), (a, b), tangents)
    assert tangent.tolist() == [5 - q for q in quotients(name, a, b)]


@both_ops
def test_in_place_gradient_uses_the_original_dividend(name, device):
    a, b = near_multiples(torch.float64, device)
    getattr(opforge_ops, f"{name}_")(a.clone(), b).sum().backward()
    assert b.grad.tolist() == [-q for q in quotients(name, a, b)]


@both_ops
def test_derivatives_match_finite_differences(name, device):
    op = getattr(opforge_ops, name)
    inputs = leaf([[5.3], [-7.9], [0.4]], device), leaf([1.7, -2.3], device)
    assert gradcheck(op, inputs, check_forward_ad=True)
    assert gradgradcheck(op, inputs, check_fwd_over_rev=True)


@both_ops
def test_derivatives_with_a_number_on_either_side(name, device):
    op = getattr(opforge_ops, name)
    x = leaf([5.3, -7.9, 0.4], device)
    assert gradcheck(lambda a: op(a, 1.7), x, check_forward_ad=True)
    assert gradcheck(lambda b: op(-9.1, b), x, check_forward_ad=True)
