"""Under `override()`, torch's own calls run the library's ops, and only then."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import opforge_ops
from support.profiling import ours_in


def index(x):
    return torch.tensor([2, 0, 2], device=x.device)


def wide(x):
    return index(x)[:, None].expand(3, 4)


CALLS = {
    "remainder": lambda x: (x % 2.5) + x.remainder(x[0] + 1),
    "remainder_": lambda x: x.clone().remainder_(2.5),
    "fmod": lambda x: x.fmod(2.5),
    "digamma": torch.digamma,
    "polygamma": lambda x: torch.polygamma(2, x),
    "polygamma_": lambda x: x.clone().polygamma_(2),
    "unbind": lambda x: x.unbind(1)[2],
    "stack": lambda x: torch.stack([x, 2 * x], 1),
    "upsample_nearest1d": lambda x: F.interpolate(x[None], scale_factor=2),
    "upsample_nearest2d": lambda x: F.interpolate(x[None, None], size=(6, 8)),
    "upsample_nearest3d": lambda x: F.interpolate(x[None, None, None], scale_factor=2),
    "index_select": lambda x: x.index_select(0, index(x)),
    "index_add": lambda x: x.index_add(0, index(x), x, alpha=2),
    "index_add_": lambda x: x.clone().index_add_(0, index(x), x),
    "gather": lambda x: x.gather(0, wide(x)),
    "scatter_add": lambda x: x.scatter_add(0, wide(x), x),
    "embedding": lambda x: F.embedding(index(x), x, padding_idx=0),
    "bincount": lambda x: x * torch.bincount(index(x))[:, None],
}


@pytest.fixture
def x(device):
    return torch.rand(3, 4, dtype=torch.float64, device=device).add(1).requires_grad_()


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_come_from_the_library(name, x):
    def run():
        result = CALLS[name](x)
        return result, torch.autograd.grad(result.sin().sum(), x)

    expected = run()
    with opforge_ops.override():
        torch.testing.assert_close(run(), expected)
        assert name in ours_in(run)
        with torch.inference_mode():
            assert name in ours_in(lambda: CALLS[name](x))
            torch.testing.assert_close(CALLS[name](x), expected[0])
    assert not ours_in(run)


@pytest.mark.parametrize(
    "gradient",
    [
        lambda f, x: torch.autograd.grad(f(x.requires_grad_()), x)[0],
        lambda f, x: torch.func.grad(f)(x),
        lambda f, x: torch.func.vmap(torch.func.grad(f))(x[None])[0],
    ],
    ids=["autograd", "grad", "vmap"],
)
def test_our_forward_never_meets_torchs_backward(device, gradient):
    # torch's own two disagree here on which input an output comes from.
    x = torch.arange(26.0, device=device).view(1, 1, -1)
    with opforge_ops.override():
        counts = F.interpolate(x, size=22).flatten().long().bincount(minlength=26)
        found = gradient(lambda x: F.interpolate(x, size=22).sum(), x)
    assert found.flatten().tolist() == counts.tolist()


def test_an_out_form_and_a_backward_of_torchs_are_routed(x):
    out, picked = torch.empty_like(x), x.index_select(0, index(x)).sum()
    with opforge_ops.override():
        assert "digamma" in ours_in(lambda: torch.digamma(x.detach(), out=out))
        assert "index_add_" in ours_in(picked.backward)
    torch.testing.assert_close(out, x.digamma())


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.uint8], ids=str)
@pytest.mark.parametrize("number", [3, 2.5, True])
def test_a_python_number_promotes_as_it_does_in_torch(device, dtype, number):
    x = torch.arange(1, 9, device=device).to(dtype)
    expected = x % number, number % x, x[0] % number
    with opforge_ops.override():
        torch.testing.assert_close((x % number, number % x, x[0] % number), expected)


def test_what_the_library_does_not_take_stays_with_torch(device):
    z = torch.randn(3, 4, dtype=torch.complex64, device=device, requires_grad=True)
    odd = torch.arange(3, device=device).to(torch.float8_e4m3fn)

    def run():
        result = z.clone().index_add_(0, index(z), z)
        return (
            torch.autograd.grad(result.abs().sum(), z),
            odd.index_select(0, index(z)).float(),
            z.detach().real.to_sparse().index_select(0, index(z)).to_dense(),
        )

    expected = run()
    with opforge_ops.override():
        torch.testing.assert_close(run(), expected)


def test_bad_data_gets_the_librarys_error():
    x = torch.zeros(3)
    with opforge_ops.override(), pytest.raises(RuntimeError, match="index 9 is out of"):
        x.index_add_(0, torch.tensor([0, 9]), torch.ones(2))
    assert x.tolist() == [0, 0, 0]


def test_a_check_of_a_size_that_was_read_from_data_is_no_refusal():
    with opforge_ops.override(), pytest.raises(RuntimeError, match="too many bins"):
        torch.bincount(torch.tensor([2**62]))


@pytest.mark.filterwarnings("error")
def test_it_nests_spans_threads_and_ends_with_an_exception(capfd):
    def is_ours():
        node = torch.ones(1, requires_grad=True).digamma().grad_fn
        return node.name() == opforge_ops.digamma(x).grad_fn.name()

    x = torch.ones(1, requires_grad=True)
    with contextlib.suppress(KeyError), opforge_ops.override():
        with opforge_ops.override():
            assert is_ours()
        with ThreadPoolExecutor() as pool:
            assert pool.submit(is_ours).result()
        raise KeyError
    assert not is_ours()
    assert capfd.readouterr().err == ""


def test_a_second_library_may_call_the_op_that_it_replaces(handwritten):
    with handwritten.override(), opforge_ops.override():
        assert torch.tanh(torch.zeros(1)).item() == 100
        assert torch.tanh(torch.zeros(1, dtype=torch.float64)).item() == 0
    assert torch.tanh(torch.zeros(1)).item() == 0
