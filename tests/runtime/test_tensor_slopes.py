"""The built-ins on tensors, and formulas, at an infinite slope or a tie."""

import math

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close


def leaf(values, device, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, device=device, requires_grad=True)


def by_backward(function, *inputs):
    return torch.autograd.grad(function(*inputs).sum(), inputs, materialize_grads=True)


def by_tangents(function, *inputs):
    """For a function whose Jacobian is diagonal."""
    found = []
    for chosen in inputs:
        with forward_ad.dual_level():
            duals = [
                forward_ad.make_dual(t.detach(), torch.full_like(t, t is chosen))
                for t in inputs
            ]
            found.append(forward_ad.unpack_dual(function(*duals)).tangent)
    return found


def by_compiling(function, *inputs):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    return by_backward(compiled, *inputs)


def by_torch_func(function, *inputs):
    every = tuple(range(len(inputs)))
    return grad(lambda *xs: vmap(functionalize(function))(*xs).sum(), every)(*inputs)


WAYS = [by_backward, by_tangents, by_compiling, by_torch_func]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("which", "x", "y", "expected"),
    [
        ("root", [-1, 4], [0, 0], ([0, 0.25], [0, 0])),
        ("power", [-1, 1], [0.5, 0.5], ([0, 0.5], [0, 0])),
        ("normalized", [[0, 0]], [[0, 0]], ([[2, 2]], [[0, 0]])),
        ("cross entropy", [0], [0], ([0.5], [0])),
        ("log add exp", [1], [1], ([0.5], [0.5])),
        ("angle", [0, 1], [0, 1], ([0, 0.5], [0, -0.5])),
        ("masked", [0, -1], [0, 0], ([0, 0], [0, 0])),
        ("steep", [0, -1], [0, 0], ([math.inf, math.nan], [0, 0])),
    ],
)
def test_a_built_in_has_the_languages_slope(
    composites, device, way, which, x, y, expected
):
    inputs = leaf(x, device), leaf(y, device)
    found = way(lambda x, y: composites.sloped(x, y, which), *inputs)
    assert_close(list(found), [leaf(e, device) for e in expected], equal_nan=True)


@pytest.mark.parametrize("way", [by_backward, by_tangents])
@pytest.mark.parametrize(
    ("which", "slope"),
    [
        ("sigmoid", lambda x: 0.25 / math.cosh(x / 2) ** 2),
        ("tanh", lambda x: 1 / math.cosh(x) ** 2),
    ],
)
def test_a_small_slope_keeps_its_digits(composites, device, way, which, slope):
    points = [12, 20, -20, 0]
    x = leaf(points, device, torch.float32)
    [found] = way(lambda x: composites.sloped(x, x, which), x)
    assert found.tolist() == pytest.approx(list(map(slope, points)), rel=1e-5, abs=0)


def test_a_flat_stretch_has_no_curvature(composites, device):
    x = leaf([-1, 4], device)
    expected = leaf([[0, 0], [0, -1 / 32]], device)

    def total(x):
        return composites.sloped(x, x, "root").sum()

    for outer in (jacfwd, jacrev):
        for inner in (jacfwd, jacrev):
            assert_close(outer(inner(total))(x), expected)


def test_the_slopes_hold_at_every_order(composites, device):
    def ours(x, y):
        return composites.sloped(x, y, "smooth")

    inputs = leaf([[0.3], [0.9]], device), leaf([0.5, 0.2, 1.4], device)
    assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True)
    # At a zero seed, as in the double backward that gives a tangent.
    zeros = torch.zeros_like(ours(*inputs)).requires_grad_()
    assert gradgradcheck(ours, inputs, zeros)

    expected = by_backward(ours, *inputs)
    total = ours(*inputs).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        total.backward()
    assert_close(tuple(each.grad for each in inputs), expected)


@pytest.mark.parametrize("way", [by_backward, by_compiling])
@pytest.mark.parametrize("name", ["twice_and_root", "twice_and_rsqrt"])
def test_an_unused_result_adds_nothing(composites, device, name, way):
    op, x = getattr(composites, name), leaf([0, -1], device)
    assert way(lambda x: op(x)[0], x)[0].tolist() == [2, 2]
    # A compiled graph that returns both results is given zeros for the unused one.
    compiled = torch.compile(op, backend="aot_eager")
    assert by_backward(lambda x: compiled(x)[0], x)[0].tolist() == [2, 2]


def test_a_missing_tangent_adds_nothing(composites, device):
    x, y = leaf([3], device), leaf([0], device).detach()

    def by_x(x):
        return composites.square_by_root(x, y)

    with forward_ad.dual_level():
        dual = by_x(forward_ad.make_dual(x, torch.ones_like(x)))
        assert forward_ad.unpack_dual(dual).tangent.item() == 0
    assert hessian(by_x)(x).item() == 0


def test_a_formula_keeps_a_zero_gradient(composites, device):
    x, y = leaf([3, 3], device), leaf([0, 4], device)
    [found] = torch.autograd.grad(composites.square_by_root(x, y)[1], y)
    assert found.tolist() == [0, 2.25]


def test_a_number_is_not_squeezed_into_a_tensors_dtype(composites, device):
    x = torch.tensor([200, 3], device=device)
    for narrow, bound in ((x.half(), 1e5), (x.byte(), 300)):
        assert_close(list(composites.bounded(narrow, bound)), [narrow, narrow])
    with pytest.raises(RuntimeError, match="-1 does not fit in a tensor of uint8"):
        composites.bounded(x.byte(), -1)
    x = torch.tensor([512.0], device=device)
    assert composites.divided(x.bfloat16(), 257)[0].item() == 255
    assert_close(composites.divided(x.half(), 1e5)[1], (x / 1e5).atan().half())


@pytest.mark.parametrize("transform", [vmap, functionalize, lambda f: vmap(vmap(f))])
def test_several_views_keep_their_formula(composites, device, transform):
    function = transform(lambda x: sum(composites.reversed_rows(x)))
    x = torch.rand(2, 3, 4, device=device, requires_grad=True)
    assert_close(by_backward(function, x)[0], -torch.ones_like(x))
    assert_close(grad(lambda x: function(x).sum())(x), -torch.ones_like(x))


@pytest.mark.parametrize("transform", [vmap, functionalize])
def test_a_view_stays_one_under_a_differentiated_transform(
    composites, device, transform
):
    def written(view):
        def function(x):
            base = x + 0
            view(base).mul_(3)
            row = view(base)
            base.mul_(x)
            return base + row

        return transform(function)

    ours, theirs = written(composites.first_row), written(lambda x: x[0])
    x = torch.rand(2, 3, 4, device=device, requires_grad=True)
    assert_close(ours(x), theirs(x))
    assert_close(by_backward(ours, x), by_backward(theirs, x))
    assert_close(jacrev(ours)(x), jacrev(theirs)(x))
    assert_close(jvp(ours, (x,), (x,)), jvp(theirs, (x,), (x,)))
