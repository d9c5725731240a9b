"""Compiled derivatives at ties, poles and infinite slopes, in every mode and order."""

import math

import mpmath
import pytest
import torch
from torch import func

# Long enough for whole vectors and a tail.
LENGTH = 67


@pytest.fixture(params=["elementwise", "looped"])
def picked(request, singular):
    return getattr(singular, request.param)


def full(value, device, dtype=torch.float64):
    return torch.full((LENGTH,), value, dtype=dtype, device=device)


def gradient(f, x, seed=None, create_graph=False):
    x = x if x.requires_grad else x.clone().requires_grad_()
    y = f(x)
    seed = torch.ones_like(y) if seed is None else seed
    return torch.autograd.grad(y, x, seed, create_graph=create_graph)[0]


def tangent(f, x):
    return func.jvp(f, (x,), (torch.ones_like(x),))[1]


def dual(f, x):
    with torch.autograd.forward_ad.dual_level():
        y = f(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
        return torch.autograd.forward_ad.unpack_dual(y).tangent


def recorded(f, x):
    return gradient(f, x, create_graph=True)


def transformed(f, x):
    return func.grad(lambda x: f(x).sum())(x)


def firsts(f, x):
    """The derivative of an elementwise function, by every route."""
    return [way(f, x) for way in (gradient, recorded, transformed, tangent, dual)]


def seconds(f, x):
    ways = (transformed, tangent)
    found = [outer(lambda x, i=i: i(f, x), x) for outer in ways for i in ways]
    return [*found, gradient(lambda x: recorded(f, x), x)]


def assert_all(found, expected, rtol=1e-12):
    for each in found:
        wanted = torch.as_tensor(expected, dtype=each.dtype).expand(each.shape)
        torch.testing.assert_close(each.detach().cpu(), wanted, rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("which", "x", "y", "by_x", "by_y"),
    [
        ("root_of_positive", -1, 0.5, 0, 0),
        ("cross_entropy", 0, 0, 0.5, 0),
        ("log_add_exp", 3, 3, 0.5, 0.5),
        ("square_times_root", 3, 0, 0, math.inf),
        ("square_times_root", 0, 0, 0, 0),
        ("logistic", -1000, 2, 0, 0),
        ("angle", 0, 0, 0, 0),
        ("angle", 1e-200, 0, 0, -1e200),
        ("angle", 0, 1e200, 1e-200, 0),
    ],
)
def test_a_first_derivative(picked, device, which, x, y, by_x, by_y):
    x, y = full(x, device), full(y, device)
    assert_all(firsts(lambda x: picked(x, y, which), x), by_x)
    assert_all(firsts(lambda y: picked(x, y, which), y), by_y)


@pytest.mark.parametrize(
    ("which", "x", "y"),
    [
        ("root_of_positive", -1, 0.5),
        ("square_times_root", 3, 0),
        ("logistic", -1000, 2),
    ],
)
def test_a_second_derivative_that_is_zero(picked, device, which, x, y):
    x, y = full(x, device), full(y, device)
    assert_all(seconds(lambda x: picked(x, y, which), x), 0)


def test_a_zero_direction_in_a_hessian_meets_an_infinite_slope(picked, device):
    x, y = full(3, device), full(0, device)
    by_x = func.grad(lambda x, y: picked(x, y, "square_times_root").sum())
    assert_all([func.jvp(by_x, (x, y), (torch.ones_like(x), y))[1]], 0)


def test_a_pointwise_op_keeps_zeros_at_the_third_order(singular, device):
    def first(x):
        return transformed(lambda x: singular.elementwise(x, 2 + 0 * x, "logistic"), x)

    assert_all(seconds(first, full(-1000, device)), 0)


@pytest.mark.parametrize("x", [-20, -12, -0.25, 0.25, 3, 12, 20])
@pytest.mark.parametrize("which", ["sigmoid", "tanh"])
def test_a_saturated_slope_keeps_its_digits(picked, device, which, x):
    given = full(x, device, torch.float32)
    with mpmath.workdps(60):
        exact = [float(mpmath.diff(getattr(mpmath, which), x, n)) for n in (1, 2)]
    assert_all(firsts(lambda x: picked(x, given, which), given), exact[0], 2e-6)
    assert_all(seconds(lambda x: picked(x, given, which), given), exact[1], 1e-5)


def test_a_row_of_zeros_is_normalized_by_its_floor(singular, device):
    x = torch.zeros(3, LENGTH, dtype=torch.float64, device=device)
    assert_all(firsts(singular.normalize, x), 2)
    assert_all(seconds(singular.normalize, x), 0)


@pytest.mark.parametrize("padding", [0, math.inf, math.nan])
def test_a_padding_row_with_no_gradient_gets_none(singular, device, padding):
    x = torch.stack([full(padding, device), full(0, device)])
    seed = torch.stack([full(0, device), full(1, device)])
    assert_all([gradient(singular.normalize, x, seed)], [[0], [2]])


@pytest.mark.parametrize("width", [5, LENGTH, 4096])
def test_padding_rows_leave_a_weights_gradient_alone(singular, device, width):
    x, seed = torch.randn(2, 300, width, device=device)
    weight = torch.randn(width, device=device)
    for row, padding in ((0, 0), (77, math.nan), (299, math.inf)):
        x[row], seed[row] = padding, 0
    is_real = seed.any(1)

    def gradients(f, x, weight, seed):
        return func.vjp(f, x, weight)[1](seed)

    by_x, by_weight = gradients(singular.rms_norm, x, weight, seed)
    expected = gradients(
        lambda x, w: torch.nn.functional.rms_norm(x, [width], w, 0),
        *(each.double() for each in (x[is_real], weight, seed[is_real])),
    )
    assert not by_x[~is_real].any()
    for found, wanted in zip((by_x[is_real], by_weight), expected, strict=True):
        torch.testing.assert_close(found, wanted.float(), rtol=1e-4, atol=1e-4)


def test_an_unused_result_adds_nothing(singular, device):
    x = torch.tensor([0, -1], dtype=torch.float64, device=device)
    assert_all(firsts(lambda x: singular.twice_and_root(x)[0], x), 2)
    assert_all(seconds(lambda x: singular.twice_and_root(x)[0] ** 2, x), 8)
    ones = torch.ones(1, 2, dtype=torch.float64, device=device)
    ways = (gradient, recorded, transformed)
    assert_all([way(lambda x: singular.moments(x)[0], ones) for way in ways], 0.5)


def test_a_formula_gives_zero_for_a_zero_gradient_at_a_pole(device):
    import opforge_ops

    poles = torch.tensor([0.0, -1.0], device=device)
    for create_graph in (False, True):
        found = gradient(opforge_ops.digamma, poles, 0 * poles, create_graph)
        assert_all([found], 0)


def test_an_op_called_in_a_branch_sees_only_its_elements(singular, device):
    x = torch.tensor([-1, 0, 0.25, 2], dtype=torch.float64, device=device)
    slopes = [0, 0, math.log(0.25) + 1 + 4, math.log(2) + 1 + 1]
    assert_all(firsts(singular.guarded_calls, x), slopes)
    assert_all(seconds(singular.guarded_calls, x), [0, 0, 4, 0.5])
    assert_all([func.vmap(func.grad(singular.guarded_calls))(x)], slopes)
    singular.synchronize()


def test_a_check_still_fails_in_the_branch_that_is_taken(singular):
    x = torch.tensor([1.0, -1.0], dtype=torch.float64)
    masked = torch.ops.singular._opforge_masked_strict_log
    assert masked(x, torch.tensor([1.0, 0.0], dtype=torch.float64)).tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="x must be positive"):
        masked(x, torch.ones_like(x))


def broadcast_gradients(op, x, scale, shift):
    """Plain, recorded, and of the second order."""
    inputs = scale.requires_grad_(), shift.requires_grad_()
    found = [*torch.autograd.grad(op(x, *inputs), inputs, x)]
    found += torch.autograd.grad(op(x, *inputs), inputs, x, create_graph=True)
    return [*found, *torch.autograd.grad(found[2], scale, torch.ones_like(scale))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("whole", "part"),
    [
        ((1 << 20,), ()),
        ((50_001, 7), (7,)),
        ((3, 70_001), (3, 1)),
        ((9, 9001), (9001,)),
    ],
)
def test_a_broadcast_gradient_is_the_same_on_any_threads(
    singular, set_threads, dtype, whole, part
):
    given = [torch.rand(shape).to(dtype) for shape in (whole, part, part)]
    runs = []
    for count in (1, 2, 3, 4):
        set_threads(count)
        runs.append(broadcast_gradients(singular.scaled, *given))
        assert torch.get_num_threads() == count
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))
    exact = broadcast_gradients(
        lambda x, a, b: x * a * a + b + x * (a + b),
        *(each.detach().double() for each in given),
    )
    for found, wanted in zip(runs[0], exact, strict=True):
        torch.testing.assert_close(found, wanted.to(dtype), rtol=2e-2, atol=0)


def test_a_compiled_broadcast_gradient_has_the_eager_bits(singular, set_threads):
    x, scale, shift = torch.rand(1 << 18), torch.rand(()), torch.rand(())
    compiled = torch.compile(singular.scaled, fullgraph=True, dynamic=True)

    def by_scale(op):
        return gradient(lambda scale: op(x, scale, shift), scale, x)

    set_threads(1)
    expected = by_scale(singular.scaled)
    set_threads(3)
    assert torch.equal(by_scale(compiled), expected)
