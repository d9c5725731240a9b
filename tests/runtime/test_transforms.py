"""torch.func and autocast."""

import pytest
import torch
from torch import func

from support.projects import assert_identical


def blend(a, b):
    return a * b + b


def test_jvp_of_a_square_at_three_is_six(samples, device):
    three = torch.tensor(3.0, device=device)
    assert func.jvp(samples.square, (three,), (torch.ones_like(three),))[1].item() == 6


@pytest.mark.parametrize(
    "transform",
    [
        func.grad,
        func.hessian,
        lambda f: func.jacrev(func.jacfwd(f)),
        lambda f: func.jacfwd(func.jacfwd(f)),
        lambda f: lambda x: func.vmap(func.grad(f))(x[:, None]),
        lambda f: torch.no_grad()(func.jacfwd(func.jacrev(f))),
        lambda f: func.functionalize(f),
    ],
    ids=[
        "grad",
        "hessian",
        "rev fwd",
        "fwd fwd",
        "vmap grad",
        "no_grad",
        "functionalize",
    ],
)
def test_transforms_agree_with_plain_torch(samples, device, transform):
    def ours(x):
        return samples.square_(
            samples.blend(samples.mish(x), samples.iterated_root(x * x))
        ).sum()

    def plain(x):
        return blend(x * torch.tanh(torch.log1p(x.exp())), x.abs()).square().sum()

    x = torch.randn(5, dtype=torch.float64, device=device)
    torch.testing.assert_close(transform(ours)(x), transform(plain)(x))


@pytest.mark.parametrize("in_dims", [(0, 0), (1, None), (None, 0), (-1, 1)], ids=str)
@pytest.mark.parametrize("ranks", [(2, 2), (2, 3), (3, 2)], ids=str)
def test_vmap_broadcasts_the_logical_shapes(samples, device, ranks, in_dims):
    a, b = (torch.randint(9, [3] * rank, device=device).float() for rank in ranks)
    assert_identical(
        func.vmap(samples.blend, in_dims)(a, b), func.vmap(blend, in_dims)(a, b)
    )


def test_nested_vmaps_keep_their_levels_apart(samples, device):
    def outer(f):
        return func.vmap(func.vmap(lambda a, b: f(f(a, 2), b), (None, 0)), (0, None))

    a, b = torch.arange(3.0, device=device), torch.arange(4.0, device=device)
    assert_identical(outer(samples.blend)(a, b), outer(blend)(a, b))


def test_a_batched_number_promotes_as_a_number(samples, device):
    numbers, row = (
        torch.arange(3.0, device=device).double(),
        torch.ones(4, device=device).half(),
    )
    expected = torch.stack([blend(number, row) for number in numbers])
    assert_identical(func.vmap(samples.blend, (0, None))(numbers, row), expected)


def test_vmap_writes_in_place_only_to_a_batched_tensor(samples, device):
    a, b = torch.randint(9, (2, 3, 4), device=device).float()
    expected = blend(a, b)
    func.vmap(samples.blend_, 1)(a, b)
    assert_identical(a, expected)
    with pytest.raises(RuntimeError, match="not batched"):
        func.vmap(samples.blend_, (None, 0))(a[0], b)


def test_vmap_writes_to_a_batched_out(samples, device):
    a, out = torch.randint(9, (2, 3, 4), device=device).float()
    func.vmap(lambda x, y: samples.square(x, out=y))(a, out)
    assert_identical(out, a * a)


def test_autocast_follows_each_ops_policy(samples, device):
    single = torch.rand(4, device=device, requires_grad=True)
    half = single.bfloat16()
    with torch.autocast(device, torch.bfloat16):
        assert_identical(samples.grow(half), samples.grow(half.float()))
        lowered = samples.mish(single)
        assert samples.mish(single.double()).dtype == torch.float64
        assert samples.polar(half, single[0])[0].dtype == torch.float32
        assert samples.polar(half, half)[0].dtype == torch.bfloat16
        assert samples.square(single).dtype == torch.float32
    assert_identical(lowered, samples.mish(half))
    assert torch.autograd.grad(lowered.sum(), single)[0].dtype == torch.float32
