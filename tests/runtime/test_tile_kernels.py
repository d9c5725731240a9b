"""Compiled tiles agree with plain torch, and have the bits of the plain versions."""

import pytest
import torch

from support import tile_cases as cases
from support.comparisons import assert_alike, gradients
from support.projects import assert_identical, load_library
from support.simulator import load_simulated


@pytest.fixture(scope="module")
def tiles():
    return load_library("tiles")


@pytest.fixture
def simulated(monkeypatch):
    """With one block, a few hundred threads fill the device, so that tiles run."""
    monkeypatch.setenv("OPFORGE_CUDA_MAX_BLOCKS", "1")
    return load_simulated("tiles")


def values(call, inputs):
    return call(*inputs)


def assert_agrees(library, name, given, device="cpu"):
    given = [x.to(device) if torch.is_tensor(x) else x for x in given]
    measure = gradients if name in ("stencil", "products") else values
    assert_alike(measure, getattr(library, name), getattr(cases, name), given)


def check_stencils(library, channels_last, device="cpu"):
    for shape, size, stride, padding in [
        ((2, 16, 19, 37), 3, 1, 1),
        ((1, 40, 9, 14), 5, 1, 3),
        ((1, 5, 13, 70), 4, 2, 1),
    ]:
        x = cases.image(*shape, channels_last=channels_last)
        given = x, torch.randn(shape[1], size, size), stride, padding
        assert_agrees(library, "stencil", given, device)


def check_contractions(library, device="cpu"):
    for n, m, d in (
        (70, 75, 5),
        (130, 136, 8),
        (3, 40, 32),
        (37, 33, 130),
        (1, 1, 9),
        (6, 5, 0),
    ):
        given = torch.randn(n, d), torch.randn(m, d)
        if d:
            assert_agrees(library, "products", given, device)
        else:
            assert not library.products(*(x.to(device) for x in given)).any()
    for sizes in (1, 9, 256, 64), (7, 90, 100, 12), (2, 40, 20, 1):
        assert_agrees(library, "unpacked_products", cases.packed(*sizes), device)


def check_searches(library, device="cpu"):
    x = torch.randint(9, (150, 2)).float()  # With many ties.
    assert torch.equal(library.nearest(x.to(device)).cpu(), cases.nearest(x))
    x[70, 1] = torch.nan
    assert torch.equal(library.nearest(x.to(device)).cpu(), cases.nearest(x))


def check_bits(library, device="cpu"):
    """One row is too few for a tile, or for a transposed copy."""
    for d in 7, 32, 33, 200:
        x, y = torch.randn(67, d, device=device), torch.randn(88, d, device=device)
        assert_identical(library.products(x, y)[66:], library.products(x[66:], y))
    x, *rest = (torch.as_tensor(a).to(device) for a in cases.packed(7, 90, 300, 32)[:3])
    whole, last = (library.unpacked_products(rows, *rest, 32) for rows in (x, x[6:]))
    assert_identical(whole[6:], last)


@pytest.mark.parametrize("channels_last", [False, True])
def test_stencils(tiles, device, channels_last):
    check_stencils(tiles, channels_last, device)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_stencil_that_is_written_out(tiles, device, dtype):
    x = torch.randn(9, 150).to(dtype)
    for view in x, x[:, :3], x[:1, :1], x[2:, 5::2], x.T:
        assert_agrees(tiles, "laplacian", [view], device)


@pytest.mark.parametrize("check", [check_contractions, check_searches, check_bits])
def test_on_each_device(tiles, device, check):
    check(tiles, device)


@pytest.mark.parametrize("check", [check_contractions, check_searches, check_bits])
def test_on_the_simulator(simulated, check):
    check(simulated)


@pytest.mark.parametrize("channels_last", [False, True])
def test_stencils_on_the_simulator(simulated, channels_last):
    check_stencils(simulated, channels_last)


def test_a_stencil_that_is_written_out_on_the_simulator(simulated):
    x = torch.randn(9, 150, dtype=torch.float64)
    for view in x, x[:3, 1:4], x.T:
        assert_agrees(simulated, "laplacian", [view])


def test_what_a_border_leaves_out_does_not_reach_a_sum(tiles, device):
    x, weight = torch.ones(1, 1, 8, 40), torch.ones(1, 3, 3)
    weight[0, 0, 0] = torch.inf
    result = tiles.stencil(x.to(device), weight.to(device), 1, 1)[0, 0]
    assert result[0].isfinite().all() and result[:, 0].isfinite().all()
    assert result[1:, 1:].isinf().all()


def test_a_zero_gradient_stays_zero_beside_an_infinity(tiles, device):
    x, y = torch.randn(9, 40, device=device), torch.randn(7, 40, device=device)
    seed = torch.randn(9, 7, device=device)
    seed[:, 3] = 0
    expected = seed @ y
    y[3, 5] = torch.inf
    [found] = torch.autograd.grad(tiles.products(x.requires_grad_(), y), x, seed)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("length", "group"), [(65, 64), (64, 16), (64, -64)])
def test_too_few_words_or_scales_are_an_error(tiles, device, length, group):
    _, words, scales, _ = cases.packed(1, 3, 64, 32)
    given = (each.to(device) for each in (torch.randn(2, length), words, scales))
    with pytest.raises((IndexError, RuntimeError), match="out of range for"):
        tiles.unpacked_products(*given, group)
