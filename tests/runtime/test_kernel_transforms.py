"""Derivatives of kernel ops, and vmap."""

import itertools

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck

from support.shaped_cases import (
    ALONG,
    CASE_OF,
    CASES,
    F64,
    ORACLES,
    assert_matches,
    eighths,
    noise,
    on_tensors,
    oracle,
)

DIFFERENTIABLE = [case for case in CASES if case.dtype == F64]


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_derivatives_agree_with_finite_differences(shaped, device, case):
    op = getattr(shaped, case.op)
    arguments = on_tensors(
        torch.Tensor.requires_grad_, case.arguments(device, (2, 3, 2), noise)
    )
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(op, arguments, check_forward_ad=True, **options)
    assert gradgradcheck(op, arguments, check_fwd_over_rev=True, **options)


def network(ops):
    def function(x):
        y = ops["reflect_pad"](ops["center"](ops["matmul"](x, x.t())), 2)
        return ops["running_sum"](ops["softmax"](y, 0), -1).square().sum()

    return function


@pytest.mark.parametrize(
    "transform",
    [
        func.grad,
        func.jacfwd,
        func.hessian,
        lambda f: func.jacrev(func.jacrev(f)),
        lambda f: lambda x: func.vmap(func.grad(f))(torch.stack([x, 2 * x])),
    ],
    ids=["grad", "jacfwd", "hessian", "rev rev", "vmap grad"],
)
def test_transforms_agree_with_plain_torch(shaped, device, transform):
    x = noise(3, 2).to(device)
    torch.testing.assert_close(
        transform(network(vars(shaped)))(x), transform(network(ORACLES))(x)
    )


def test_a_gradient_with_a_stride_of_zero_is_read_whole(shaped, device):
    x = noise(3, 5).to(device).requires_grad_()
    shaped.reflect_pad(x, 2).sum().backward()
    assert x.grad.tolist() == [[1, 2, 3, 2, 1]] * 3


def test_in_place_forms_have_the_same_derivatives(shaped, device):
    def function(x):
        y = shaped.center_(x.clone())
        shaped.running_sum_(y[1:], 1)
        return shaped.softmax_(y, 0)

    x = noise(3, 4).to(device).requires_grad_()
    assert gradcheck(function, x, check_forward_ad=True, fast_mode=True)


def test_only_what_a_formula_names_is_saved(shaped):
    def saved_by(op, *arguments):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            result = op(*arguments)
        return [tensor.data_ptr() for tensor in saved], result

    x, other = noise(3, 3).requires_grad_(), noise(3, 3)
    assert saved_by(shaped.reflect_pad, x, 1)[0] == []
    assert saved_by(shaped.center, x)[0] == []
    assert saved_by(shaped.matmul, x, other)[0] == [other.data_ptr()]
    saved, result = saved_by(shaped.softmax, x)
    assert saved == [result.data_ptr()]


def stacked_oracle(op, calls):
    results = [oracle(op, *arguments) for arguments in calls]
    return [torch.stack(each) for each in zip(*results, strict=True)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_vmap_over_any_of_the_tensors_is_a_loop(shaped, device, case):
    draws = [case.arguments(device, (2, 5, 3)) for _ in range(3)]
    choices = [(None, 0, -1) if torch.is_tensor(a) else (None,) for a in draws[0]]
    for in_dims in itertools.product(*choices):
        if set(in_dims) == {None}:
            continue
        # For each argument, its value in each call of the loop.
        columns = [
            [values[0]] * 3 if dim is None else values
            for values, dim in zip(zip(*draws, strict=True), in_dims, strict=True)
        ]
        batched = [
            values[0] if dim is None else torch.stack(values, dim)
            for values, dim in zip(columns, in_dims, strict=True)
        ]
        results = func.vmap(getattr(shaped, case.op), in_dims)(*batched)
        expected = stacked_oracle(case.op, zip(*columns, strict=True))
        assert_matches(case.op, results, expected, batched[0], in_dims)


@pytest.mark.parametrize("op", ["softmax", "extremes", "running_sum", "reverse"])
def test_under_vmap_a_dim_counts_the_logical_axes(shaped, device, op):
    for shape, dim in (((), 0), ((), -1), ((4, 5), 0), ((4, 5), -1), ((4, 5), -2)):
        x, _ = ALONG[op](CASE_OF[op].maker(), (3, *shape), dim)
        x = x.to(device)
        results = func.vmap(getattr(shaped, op), (0, None))(x, dim)
        assert_matches(op, results, stacked_oracle(op, [(row, dim) for row in x]), x)


def test_under_vmap_a_dim_cannot_reach_the_batch(shaped):
    with pytest.raises((RuntimeError, IndexError), match="-2"):
        func.vmap(shaped.softmax, (0, None))(eighths(3, 4), -2)


def test_nested_vmaps_keep_their_levels_apart(shaped, device):
    a, b = (eighths(*shape).double().to(device) for shape in ((2, 3, 4), (5, 4, 6)))
    outer = func.vmap(func.vmap(shaped.matmul, (None, 0)), (0, None))
    assert torch.equal(outer(a, b), a[:, None] @ b)


def test_vmap_writes_in_place(shaped, device):
    x = eighths(4, 3, 5).to(device)
    expected = x.flip(0)
    func.vmap(shaped.reverse_, (1, None))(x, 0)
    assert torch.equal(x, expected)


def test_a_write_under_vmap_has_its_gradient(shaped, device):
    x, weights = noise(3, 4).to(device).requires_grad_(), noise(3, 4).to(device)
    written = func.vmap(lambda row: shaped.softmax_(row.clone(), 0))(x)
    ours, torchs = (torch.autograd.grad(y, x, weights) for y in (written, x.softmax(1)))
    torch.testing.assert_close(ours, torchs)
